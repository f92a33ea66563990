"""Reading our own ONNX and ncnn exports safely, with their metadata.

An ONNX file may refer to no other file, and have only standard operators. Its protobuf fields are walked here, so that
a machine which only runs the model needs no `onnx` package. ncnn's two files have their metadata in model.json.
"""

import importlib.util
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, get_args

from ssd.choices import NCNN_SUFFIXES, ExportPrecision
from ssd.errors import UserError, without_secrets
from ssd.spec import IMAGE_SIDES, ModelSpec
from ssd.storage.migrations import migrate_export

CHECKSUM_KEY = "weights_crc32"
NCNN_CHECKSUM_KEY = "ncnn_crc32"
METADATA_FILE = "model.json"
OTHER_EXPORTS_KEY = "other_exports"  # by file name, the metadata of earlier exports in the same folder
EXPORT_AGAIN = "Export it again with --mode export."
_KEYS_OF_EVERY_EXPORT = {"backbone", "image_size", "classes", "mean", "std", "nms"}
# From onnx.proto: by kind of message, the numbers of the fields that can lead to a node or a tensor.
_NESTED_MESSAGES = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
# More field numbers from onnx.proto.
_GRAPH, _METADATA = 7, 14  # of a model
_NODE, _INITIALIZER = 1, 5  # of a graph
_DOMAIN = 7  # of a node
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14  # of a tensor


@dataclass(frozen=True)
class ExportFile:
    """An ONNX or ncnn export in memory, with its metadata. `content` is the ONNX file or ncnn's .param file."""

    source: str
    spec: ModelSpec
    metadata: dict[str, Any] = field(repr=False)
    content: bytes = field(repr=False)
    ncnn_weights: bytes | None = field(default=None, repr=False)  # an ONNX file holds its own

    @property
    def precision(self) -> ExportPrecision:
        return self.metadata.get("precision", "fp32")

    @property
    def has_nms(self) -> bool:
        return bool(self.metadata["nms"])

    def describe(self) -> str:
        """Return a line for the log that says which model this is, and which runtime runs it."""
        runtime = "ONNX Runtime" if self.ncnn_weights is None else "ncnn"
        details = f"{self.precision}, {'with' if self.has_nms else 'without'} NMS"
        return f"{self.source}: {self.spec.describe()}, {details}. It runs in {runtime}, on the CPU."

    def damaged(self, cause: str) -> UserError:
        """Return the error to raise if this file turns out to be damaged."""
        return UserError(f"{self.source} is damaged ({cause}). {EXPORT_AGAIN}")


def require_libraries(needed_by: str, extra: str, libraries: Sequence[str]) -> None:
    """Raise a UserError if one of these optional libraries is missing, naming the pip extra that installs it.

    Call it before any of them is imported, since it also turns off ONNX Runtime's telemetry.
    """
    if missing := [name for name in libraries if not importlib.util.find_spec(name)]:
        raise UserError(
            f'{needed_by} needs {" and ".join(missing)}. Install that with pip install "ssd-dali[{extra}]".'
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime's wheels report to Microsoft by default


def _varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Decode the protobuf varint at `offset`, and return its value and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[offset] & 127) << shift
        offset += 1
        if data[offset - 1] < 128:
            return value, offset
    raise IndexError


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the bytes of each field of a protobuf message. Malformed data raises a LookupError."""
    offset = 0
    while offset < len(message):
        key, offset = _varint(message, offset)
        wire_type = key & 7
        if wire_type == 2:  # the length comes first
            length, offset = _varint(message, offset)
        elif wire_type == 0:  # a varint
            length = _varint(message, offset)[1] - offset
        else:  # a number of 64 or 32 bits
            length = {1: 8, 5: 4}[wire_type]
        if offset + length > len(message) or key >= 2**32:
            raise IndexError
        yield key >> 3, message[offset : offset + length]
        offset += length


def _values_at(message: memoryview, *path: int) -> list[memoryview]:
    """Return the bytes of every field that lies at this path of field numbers in nested messages."""
    if not path:
        return [message]
    return [found for number, value in _fields(message) if number == path[0] for found in _values_at(value, *path[1:])]


def weights_checksum(content: bytes) -> int:
    """Return the CRC-32 of an ONNX file's weights.

    ONNX has no checksum of its own, and a file with damaged weights would load and run.
    """
    checksum = 0
    for weights in _values_at(memoryview(content), _GRAPH, _INITIALIZER, _RAW_DATA):
        checksum = zlib.crc32(weights, checksum)
    return checksum


def _refuse_outside_references(message: memoryview, kind: str, source: str) -> None:
    """Raise a UserError if a message of this kind, or one inside it, has external data or a custom operator."""
    for number, value in _fields(message):
        if kind == "tensor" and (number == _EXTERNAL_DATA or (number == _DATA_LOCATION and any(value))):
            raise UserError(f"{source} keeps weights in other files, and those are never opened. {EXPORT_AGAIN}")
        if kind == "node" and number == _DOMAIN and value not in (b"", b"ai.onnx"):
            raise UserError(
                f"{source} has an operator that is not in the ONNX standard ({str(value[:40], errors='replace')!r}), "
                f"and loading that could run code. {EXPORT_AGAIN}"
            )
        if number in _NESTED_MESSAGES[kind]:
            _refuse_outside_references(value, _NESTED_MESSAGES[kind][number], source)


def _metadata(model: memoryview) -> dict[str, Any]:
    """Return an ONNX model's metadata properties that hold JSON. Other tools may have added some that don't."""
    metadata = {}
    for entry in _values_at(model, _METADATA):
        key, value = (b"".join(_values_at(entry, number)) for number in (1, 2))
        with suppress(ValueError):
            metadata[key.decode()] = json.loads(value)
    return metadata


def _as_tuples(value: Any) -> Any:
    """Convert JSON's nested lists to the tuples that a `ModelSpec` holds."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _has_valid_metadata(file: ExportFile) -> bool:
    """Return whether the values that running the file relies on make sense. Some wrong types raise a TypeError."""
    spec = file.spec
    low, high = (0, 1) if spec.pixel_range in (None, "full") else spec.pixel_range  # type: ignore[misc]
    counts = *spec.size, spec.max_detections, spec.tile or 1
    thresholds = file.metadata.get("F1_threshold", 0), *dict(file.metadata.get("class_thresholds", {})).values()
    thresholds += tuple(dict(spec.kept_thresholds).values())
    return (
        isinstance(spec.classes, tuple) and {type(name) for name in spec.classes} == {str}
        and len(spec.size) == 2 and all(side in IMAGE_SIDES for side in spec.size)
        and all(isinstance(count, int) and count > 0 for count in counts)
        and all(0 <= share <= 1 for share in (spec.score_threshold, spec.nms_iou, *thresholds))
        and 0 < (spec.trained_aspect or 1) < math.inf and 0 < high - low < math.inf  # type: ignore[operator]
        and file.precision in get_args(ExportPrecision)
    )  # fmt: skip


def parse_onnx(content: bytes, source: str) -> ExportFile:
    """Check an ONNX file's content and read its metadata. `source` names the file in messages.

    It raises a UserError for a file that is damaged, unsafe to load, or not one of this project's exports.
    """
    model = memoryview(content)
    try:
        metadata = _metadata(model)
        checksum = weights_checksum(content)
        has_graph = bool(_values_at(model, _GRAPH, _NODE))
        if metadata.keys() >= _KEYS_OF_EVERY_EXPORT:
            _refuse_outside_references(model, "model", source)
    except (LookupError, RecursionError):
        has_graph = False
    if not has_graph:
        raise UserError(f"{source} is damaged or is not an ONNX file. If it was cut short, copy it again.")
    if not metadata.keys() >= _KEYS_OF_EVERY_EXPORT:
        raise UserError(
            f"{source} lacks the metadata of this trainer's exports, so its classes and its input are unknown. Give "
            "a file that --mode export wrote."
        )
    if metadata.get(CHECKSUM_KEY, checksum) != checksum:
        raise UserError(
            f"{source} is damaged: its weights are not those that were exported. {EXPORT_AGAIN} If you have changed "
            f"them on purpose, remove its metadata property {CHECKSUM_KEY}."
        )
    return _checked_file(source, migrate_export(metadata), content)


def ncnn_checksum(graph: bytes, weights: bytes) -> int:
    """Return the CRC-32 that ties model.json to ncnn's two files. It ignores line ends, which Git may change."""
    return zlib.crc32(weights, zlib.crc32(graph.replace(b"\r\n", b"\n")))


def read_ncnn(location: str, read: Callable[[str], bytes]) -> ExportFile:
    """Read an ncnn export and its metadata, given either of its two files. `read` is as for `read_export`."""
    stem = location.rpartition(".")[0]
    source = without_secrets(location)
    graph, weights = read(f"{stem}.param"), read(f"{stem}.bin")
    folder = location.removesuffix(os.path.basename(location))
    checksum = ncnn_checksum(graph, weights)
    for name in (f"export.{METADATA_FILE}", METADATA_FILE):  # the first, if a user's own file had the usual name
        with suppress(UserError, OSError, ValueError, AttributeError, RecursionError):
            latest = json.loads(read(folder + name))
            for metadata in (latest, *latest.get(OTHER_EXPORTS_KEY, {}).values()):
                if metadata.get(NCNN_CHECKSUM_KEY) == checksum and metadata.keys() >= _KEYS_OF_EVERY_EXPORT:
                    return _checked_file(source, metadata, graph, weights)
    raise UserError(
        f"{source} is damaged, or lacks the {METADATA_FILE} that was exported with it. Copy that file and both of "
        "ncnn's into one folder."
    )


def read_export(location: str, read: Callable[[str], bytes]) -> ExportFile:
    """Read an ONNX or ncnn export. `read` gives the content of a path or a URL."""
    if location.lower().endswith(NCNN_SUFFIXES):
        return read_ncnn(location, read)
    return parse_onnx(read(location), without_secrets(location))


def _checked_file(source: str, metadata: dict[str, Any], content: bytes, weights: bytes | None = None) -> ExportFile:
    """Build an `ExportFile` with the spec that its metadata gives. Raise a UserError if a value is invalid."""
    stored = {part.name: _as_tuples(metadata[part.name]) for part in fields(ModelSpec) if part.name in metadata}
    file = ExportFile(source, ModelSpec(**stored), metadata, content, weights)
    with suppress(TypeError, ValueError):
        if _has_valid_metadata(file):
            return file
    raise file.damaged("its metadata has a wrong value")
