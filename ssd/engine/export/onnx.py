"""The ONNX file, with ONNX's own NMS operator inside. The plain format shares its tracing and saving."""

import importlib
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from ssd.choices import ExportPrecision
from ssd.detection.exported_model import LoadedModel, OnnxSession
from ssd.detection.onnx_file import CHECKSUM_KEY, require_onnx_libraries, weights_checksum
from ssd.engine.export.base import Exporter, ExportOptions, example_batch, metadata
from ssd.engine.export.quantisation import quantised
from ssd.model.deployable import Deployable, suppress_in_torch
from ssd.model.network import SSD
from ssd.spec import ModelSpec

PRECISIONS: tuple[ExportPrecision, ...] = get_args(ExportPrecision)


def check_libraries(spec: ModelSpec) -> None:
    require_onnx_libraries("An ONNX export", ("onnx", "onnxscript", "onnxruntime"))


def network_dtype(options: ExportOptions) -> torch.dtype:
    """int8 is made from the fp32 graph."""
    return torch.float16 if options.precision == "fp16" else torch.float32


def traced(model: Deployable, example: tuple[torch.Tensor], translations: dict[Callable, Any]) -> Any:
    """The model as an ONNX `ModelProto`. It takes a batch of any size, unless the example is a batch of one."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(
        model.eval(),
        example,
        dynamic_shapes=({0: torch.export.Dim("batch")},) if len(example[0]) > 1 else None,
        input_names=["images"],
        output_names=["boxes", "scores", "labels"] if model.suppress else ["boxes", "scores"],
        custom_translation_table=translations,
        opset_version=18,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    return program.model_proto


def save(graph: Any, metadata: Mapping[str, object], path: Path) -> None:
    del graph.metadata_props[:]  # the quantiser's notes, which are not JSON
    for key, value in {**metadata, CHECKSUM_KEY: weights_checksum(graph.SerializeToString())}.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    path.write_bytes(graph.SerializeToString())


@torch.library.custom_op("ssd::suppress", mutates_args=())
def _suppress(boxes: Tensor, scores: Tensor, iou: float, threshold: float) -> Tensor:
    return suppress_in_torch(boxes, scores, iou, threshold)


@_suppress.register_fake
def _(boxes: Tensor, scores: Tensor, iou: float, threshold: float) -> Tensor:
    return torch.empty_like(scores, dtype=torch.bool)


def _suppress_in_onnx(boxes: Any, scores: Any, iou: float, threshold: float) -> Any:
    onnx: Any = importlib.import_module("onnxscript").opset18
    limits = onnx.Shape(scores, start=1), onnx.Constant(value_floats=[iou]), onnx.Constant(value_floats=[threshold])
    chosen = onnx.NonMaxSuppression(boxes, onnx.Unsqueeze(scores, onnx.Constant(value_ints=[1])), *limits)
    places = onnx.Gather(chosen, onnx.Constant(value_ints=[0, 2]), axis=1)
    zero, one = onnx.Constant(value_float=0.0), onnx.Constant(value_float=1.0)
    marks = onnx.ScatterND(onnx.Expand(zero, onnx.Shape(scores)), places, onnx.Expand(one, onnx.Shape(places, end=1)))
    return onnx.Greater(marks, zero)


def _write(network: SSD, options: ExportOptions, path: Path) -> None:
    model = Deployable(network, _suppress if options.nms else None, network_dtype(options))
    graph = traced(model, example_batch(network.spec), {torch.ops.ssd.suppress.default: _suppress_in_onnx})
    if options.calibration is not None:
        graph = quantised(graph, (picture[None] for picture in options.calibration))
    save(graph, metadata(network.spec, options), path)


def load(path: Path) -> LoadedModel:
    return OnnxSession(path.read_bytes(), "the export", torch.get_num_threads())


EXPORTER = Exporter("model.onnx", _write, load, check_libraries, precisions=PRECISIONS)
