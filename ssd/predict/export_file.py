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
_NESTED = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_GRAPH, _METADATA, _NODE, _INITIALIZER, _DOMAIN, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 7, 14, 1, 5, 7, 9, 13, 14


@dataclass(frozen=True)
class ExportFile:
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
        runtime = "ONNX Runtime" if self.ncnn_weights is None else "ncnn"
        details = f"{self.precision}, {'with' if self.has_nms else 'without'} NMS"
        return f"{self.source}: {self.spec.describe()}, {details}. It runs in {runtime}, on the CPU."

    def damaged(self, cause: str) -> UserError:
        return UserError(f"{self.source} is damaged ({cause}). {EXPORT_AGAIN}")


def require_libraries(needed_by: str, extra: str, libraries: Sequence[str]) -> None:
    """Refuse to go on if one of an extra's libraries is missing. Call it before any of them is imported."""
    if missing := [name for name in libraries if not importlib.util.find_spec(name)]:
        raise UserError(
            f'{needed_by} needs {" and ".join(missing)}. Install that with pip install "ssd-dali[{extra}]".'
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime's wheels report to Microsoft by default


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise IndexError


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and bytes. What is no protobuf message raises a LookupError."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 2:
            length, at = _varint(message, at)
        else:
            length = _varint(message, at)[1] - at if key & 7 == 0 else {1: 8, 5: 4}[key & 7]
        if at + length > len(message) or key >= 2**32:
            raise IndexError
        yield key >> 3, message[at : at + length]
        at += length


def _at(message: memoryview, *path: int) -> list[memoryview]:
    """All that lies at this path of field numbers."""
    if not path:
        return [message]
    return [found for number, value in _fields(message) if number == path[0] for found in _at(value, *path[1:])]


def weights_checksum(content: bytes) -> int:
    """ONNX has no checksum of its own, and a file with damaged weights would load and run."""
    checksum = 0
    for weights in _at(memoryview(content), _GRAPH, _INITIALIZER, _RAW_DATA):
        checksum = zlib.crc32(weights, checksum)
    return checksum


def _refuse_outside_references(message: memoryview, kind: str, source: str) -> None:
    for number, value in _fields(message):
        if kind == "tensor" and (number == _EXTERNAL_DATA or (number == _DATA_LOCATION and any(value))):
            raise UserError(f"{source} keeps weights in other files, and those are never opened. {EXPORT_AGAIN}")
        if kind == "node" and number == _DOMAIN and value not in (b"", b"ai.onnx"):
            raise UserError(
                f"{source} has an operator that is not in the ONNX standard ({str(value[:40], errors='replace')!r}), "
                f"and loading that could run code. {EXPORT_AGAIN}"
            )
        if number in _NESTED[kind]:
            _refuse_outside_references(value, _NESTED[kind][number], source)


def _metadata(model: memoryview) -> dict[str, Any]:
    """Ours is JSON. Other tools may have added entries that are not."""
    metadata = {}
    for entry in _at(model, _METADATA):
        key, value = (b"".join(_at(entry, number)) for number in (1, 2))
        with suppress(ValueError):
            metadata[key.decode()] = json.loads(value)
    return metadata


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _is_possible(file: ExportFile) -> bool:
    """Whether the values that running it relies on make sense. Some wrong types raise a TypeError instead."""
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
    model = memoryview(content)
    try:
        metadata, checksum, has_graph = _metadata(model), weights_checksum(content), bool(_at(model, _GRAPH, _NODE))
        if metadata.keys() >= _KEYS_OF_EVERY_EXPORT:
            _refuse_outside_references(model, "model", source)
    except (LookupError, RecursionError):
        has_graph = False
    if not has_graph:
        raise UserError(f"{source} is damaged or is no ONNX file. If it was cut short, copy it again.")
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
    """Return the checksum by which model.json belongs to ncnn's two files. Git may have changed the line ends."""
    return zlib.crc32(weights, zlib.crc32(graph.replace(b"\r\n", b"\n")))


def read_ncnn(location: str, read: Callable[[str], bytes]) -> ExportFile:
    """Read an ncnn export, given either of its two files."""
    stem, source = location.rpartition(".")[0], without_secrets(location)
    graph, weights = read(f"{stem}.param"), read(f"{stem}.bin")
    folder, checksum = location.removesuffix(os.path.basename(location)), ncnn_checksum(graph, weights)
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
    stored = {part.name: _as_tuples(metadata[part.name]) for part in fields(ModelSpec) if part.name in metadata}
    file = ExportFile(source, ModelSpec(**stored), metadata, content, weights)
    with suppress(TypeError, ValueError):
        if _is_possible(file):
            return file
    raise file.damaged("its metadata has a wrong value")
