"""An ONNX file for runtimes that know fewer operators: one float image with the channels first, and no NMS.

Its batch size is fixed because OpenCV can't resize a feature map to a shape that the graph computes.
"""

import importlib
from pathlib import Path
from typing import Any

import torch

from ssd.export.base import Exporter, ExportOptions, describe_input, example_batch, exported_spec, metadata
from ssd.export.onnx import PRECISIONS, check_libraries, load, network_dtype, save, traced
from ssd.export.quantisation import quantised
from ssd.model.deployable import PlainDeployable
from ssd.model.network import SSD
from ssd.predict.exported_model import channels_first


def _hard_sigmoid(values: Any) -> Any:
    """Build ONNX's HardSigmoid, followed by a ReLU that changes no value.

    Without the ReLU, OpenCV mistakes a squeeze-and-excitation gate for a HardSwish.
    """
    onnx: Any = importlib.import_module("onnxscript").opset18
    return onnx.Relu(onnx.HardSigmoid(values, alpha=1 / 6, beta=0.5))


def _write(network: SSD, options: ExportOptions, path: Path) -> None:
    example = torch.from_numpy(channels_first(example_batch(network.spec)[0][:1].numpy()))
    model = PlainDeployable(network, None, network_dtype(options))
    graph = traced(model, (example,), {torch.ops.aten.hardsigmoid.default: _hard_sigmoid})
    if options.calibration is not None:
        graph = quantised(graph, (channels_first(picture[None]) for picture in options.calibration))
    save(graph, _describe(network, options, path), path)


def _describe(network: SSD, options: ExportOptions, path: Path) -> dict[str, object]:
    """Return the usual metadata, with this format's input in place of the uint8 one."""
    width, height = network.spec.size
    resizing = describe_input(exported_spec(network.spec, options))
    return metadata(network.spec, options) | {
        "input": f"float32 RGB from 0 to 255, (1, 3, {height}, {width}), {resizing}"
    }


EXPORTER = Exporter(
    "model.onnx", _write, load, check_libraries, can_hold_nms=False, precisions=PRECISIONS, describe=_describe
)
