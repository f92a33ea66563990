"""Export to ONNX, with ONNX's own NMS operator in the graph. `onnx_plain` shares the tracing and the saving."""

import importlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from ssd.choices import ExportPrecision
from ssd.export.base import Exporter, ExportOptions, example_batch, metadata
from ssd.export.quantisation import quantised
from ssd.model.deployable import Deployable, suppress_in_torch
from ssd.model.network import SSD
from ssd.predict.export_file import CHECKSUM_KEY, require_libraries, weights_checksum
from ssd.predict.exported_model import LoadedModel, OnnxSession
from ssd.runtime.host import logging_only_errors
from ssd.spec import ModelSpec

PRECISIONS: tuple[ExportPrecision, ...] = get_args(ExportPrecision)


def check_libraries(spec: ModelSpec) -> None:
    """Raise a UserError if a library that an ONNX export needs is not installed."""
    require_libraries("An ONNX export", "onnx", ("onnx", "onnxscript", "onnxruntime"))


def network_dtype(options: ExportOptions) -> torch.dtype:
    """Return the dtype to trace the network in. int8 is traced in fp32, and quantised afterwards."""
    return torch.float16 if options.precision == "fp16" else torch.float32


def _read_shapes_after_the_cast(graph: Any) -> None:
    """Make a Cast the first node, and the only one that reads the uint8 input, since TensorRT can only cast uint8."""
    readers = [node for node in graph.node if "images" in node.input]
    cast = next((node for node in readers if node.op_type == "Cast"), None)
    if cast is None:
        return
    for node in readers:
        if node.op_type == "Shape":
            node.input[0] = cast.output[0]
    graph.node.sort(key=lambda node: "images" not in node.input)


@logging_only_errors("torch.onnx")
def traced(model: Deployable, example: tuple[torch.Tensor], translations: dict[Callable, Any]) -> Any:
    """Trace the model to an ONNX `ModelProto`. Its batch size is dynamic, unless the example is a batch of one.

    `translations` maps torch operators to the functions that build their ONNX nodes.
    """
    dynamic_axes: dict[int, Any] = {0: "batch"} | ({1: "height", 2: "width"} if model.any_shape else {})
    program = torch.onnx.export(
        model.eval(),
        example,
        dynamic_shapes=(dynamic_axes,) if len(example[0]) > 1 else None,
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
    exported = program.model_proto
    _read_shapes_after_the_cast(exported.graph)
    return exported


def save(graph: Any, metadata: Mapping[str, object], path: Path) -> None:
    """Write an ONNX `ModelProto`, with the metadata and a checksum of its weights as JSON-valued properties."""
    del graph.metadata_props[:]  # the quantiser's notes, which are not JSON
    for key, value in {**metadata, CHECKSUM_KEY: weights_checksum(graph.SerializeToString())}.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    path.write_bytes(graph.SerializeToString())


@torch.library.custom_op("ssd::suppress", mutates_args=())
def _suppress(boxes: Tensor, scores: Tensor, iou: float, threshold: float, slots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Run NMS as a single custom operator, so that the export can replace it by `_suppress_in_onnx`."""
    return suppress_in_torch(boxes, scores, iou, threshold, slots)


@_suppress.register_fake
def _(boxes: Tensor, scores: Tensor, iou: float, threshold: float, slots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return tensors with the shapes and dtypes of `_suppress`'s outputs, for tracing."""
    best = scores.new_empty(scores.shape[0], slots)
    return best.long(), best.long(), best


def _suppress_in_onnx(boxes: Any, scores: Any, iou: float, threshold: float, slots: int) -> Any:
    """Build the ONNX nodes of a `Suppression` around the NonMaxSuppression operator.

    That operator lists the survivors of all images together, as rows of (image, class, box). The nodes after it pick
    each image's best `slots` of them.
    """
    onnx: Any = importlib.import_module("onnxscript").opset18

    def integers(*values: int) -> Any:
        return onnx.Constant(value_ints=list(values))

    by_class = onnx.Transpose(scores, perm=[0, 2, 1])
    thresholds = onnx.Constant(value_floats=[iou]), onnx.Constant(value_floats=[threshold])
    survivors = onnx.NonMaxSuppression(boxes, by_class, integers(slots), *thresholds)
    # Pad with rows of zeros, so that every image has enough entries for its slots.
    survivor_scores = onnx.Pad(onnx.GatherND(by_class, survivors), integers(0, slots))
    survivors = onnx.Pad(survivors, integers(0, 0, slots, 0))
    images, classes, box_indices = (
        onnx.Gather(survivors, onnx.Constant(value_int=column), axis=1) for column in range(3)
    )

    batch = onnx.Squeeze(onnx.Shape(scores, end=1), integers(0))
    each_image = onnx.Unsqueeze(onnx.Range(onnx.Constant(value_int=0), batch, onnx.Constant(value_int=1)), integers(1))
    by_image = onnx.Where(onnx.Equal(each_image, images), survivor_scores, onnx.Constant(value_float=0.0))
    best, rows = onnx.TopK(by_image, integers(slots), axis=1)
    return onnx.Gather(box_indices, rows), onnx.Gather(classes, rows), best


def _write(network: SSD, options: ExportOptions, path: Path) -> None:
    model = Deployable(network, _suppress if options.nms else None, network_dtype(options), options.any_shape)
    graph = traced(model, example_batch(network.spec), {torch.ops.ssd.suppress.default: _suppress_in_onnx})
    if options.calibration is not None:
        graph = quantised(graph, (picture[None] for picture in options.calibration))
    save(graph, metadata(network.spec, options), path)


def load(path: Path) -> LoadedModel:
    """Open an ONNX export in ONNX Runtime."""
    return OnnxSession(path.read_bytes(), "the export", torch.get_num_threads())


EXPORTER = Exporter("model.onnx", _write, load, check_libraries, can_take_any_shape=True, precisions=PRECISIONS)
