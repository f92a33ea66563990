"""Reading our own ONNX exports safely. No other file is opened, and only ONNX's standard operators are accepted."""

import importlib.util
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ssd.choices import ExportPrecision
from ssd.engine.storage.checkpoint_reader import read_location
from ssd.engine.storage.origin import Origin, from_metadata
from ssd.errors import UserError, brief, without_secrets
from ssd.spec import IMAGE_SIDES, ModelSpec

CHECKSUM_KEY = "weights_crc32"
_KEYS_OF_EVERY_EXPORT = {"backbone", "image_size", "classes", "mean", "std", "nms"}
_EXPORT_AGAIN = "Export it again with --mode export."


@dataclass(frozen=True)
class OnnxFile:
    source: str
    spec: ModelSpec
    origin: Origin
    precision: ExportPrecision
    has_nms: bool
    is_plain: bool  # it takes one float32 image with the channels first, and not a batch of uint8 ones
    content: bytes = field(repr=False)

    def describe(self) -> str:
        return f"{self.source}: {self.spec.describe()}, {self.precision}, {'with' if self.has_nms else 'without'} NMS"


def prepare_onnx_libraries(needed_by: str) -> None:
    """Call it before any of them is imported."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError(f'{needed_by} needs the ONNX libraries. Install them with pip install "ssd-dali[onnx]".')
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime's wheels report to Microsoft by default


def weights_checksum(model: Any) -> int:
    """ONNX has no checksum of its own, and a file with damaged weights would load and run."""
    checksum = 0
    for tensor in model.graph.initializer:
        checksum = zlib.crc32(tensor.raw_data, checksum)
    return checksum


def _parts(message: Any) -> Iterator[Any]:
    """A protobuf message and all those within it: tensors can also lie in attributes, subgraphs and functions."""
    yield message
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _parts(part)


def _refuse_outside_references(model: Any, source: str) -> None:
    import onnx  # an extra

    for part in _parts(model):
        if isinstance(part, onnx.TensorProto) and (part.external_data or part.data_location):
            raise UserError(f"{source} keeps weights in other files, and those are never opened. {_EXPORT_AGAIN}")
        if isinstance(part, onnx.NodeProto) and part.domain not in ("", "ai.onnx"):
            raise UserError(
                f"{source} has an operator that is not in the ONNX standard ({part.domain[:40]!r}), and loading that "
                f"could run code. {_EXPORT_AGAIN}"
            )


def _described(model: Any, source: str, content: bytes) -> OnnxFile:
    import onnx  # an extra

    ours = {field.name for field in fields(ModelSpec)} | {"nms", "precision", "training", "F1", "F1_threshold"}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props if entry.key in ours}
    spec = TypeAdapter(ModelSpec).validate_python({"pixel_range": "full"} | metadata)  # as before there was that key
    precision: ExportPrecision = TypeAdapter(ExportPrecision).validate_python(metadata.get("precision", "fp32"))
    if not (all(side in IMAGE_SIDES for side in spec.size) and spec.classes and spec.max_detections > 0):
        raise ValueError("its metadata describes no possible model")
    (images,) = model.graph.input
    kind, (width, height) = images.type.tensor_type, spec.size
    is_plain, has_nms = kind.elem_type == onnx.TensorProto.FLOAT, bool(metadata["nms"])
    if [side.dim_value for side in kind.shape.dim[1:]] != ([3, height, width] if is_plain else [height, width, 3]):
        raise ValueError("its input is not the one that its metadata describes")
    if [output.name for output in model.graph.output] != ["boxes", "scores", "labels"][: 3 if has_nms else 2]:
        raise ValueError("its outputs are not those that its metadata describes")
    return OnnxFile(source, spec, from_metadata(metadata, source), precision, has_nms, is_plain, content)


def read_onnx(location: str, flag: str = "--checkpoint") -> OnnxFile:
    source = without_secrets(location)
    prepare_onnx_libraries(f"{flag} {source}")
    import onnx  # an extra
    from google.protobuf.message import DecodeError

    content = read_location(location, flag)
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node:
        raise UserError(f"{source} is damaged or is no ONNX file. If it was cut short, copy it again.")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if not metadata.keys() >= _KEYS_OF_EVERY_EXPORT:
        raise UserError(
            f"{source} lacks the metadata of this trainer's exports, so its classes and its input are unknown. Give "
            "a file that --mode export wrote."
        )
    _refuse_outside_references(model, source)
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != str(weights_checksum(model)):
        raise UserError(
            f"{source} is damaged: its weights are not those that were exported. {_EXPORT_AGAIN} If you have changed "
            f"them on purpose, remove its metadata property {CHECKSUM_KEY}."
        )
    try:
        return _described(model, source, content)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = "its metadata has a wrong value" if isinstance(error, ValidationError) else brief(error)
        raise UserError(f"{source} is damaged ({cause}). {_EXPORT_AGAIN}") from None
