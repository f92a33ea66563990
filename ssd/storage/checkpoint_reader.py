"""Safe loading of checkpoints: this project's, NVIDIA's, YOLOX's, and bare state dicts."""

import io
import json
import pickle
import re
import threading
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor

from ssd.choices import is_export, is_repository
from ssd.errors import UserError, brief, without_secrets
from ssd.model.network import head_fits_weights
from ssd.model.published import PUBLISHED, convert_published
from ssd.settings.migrations import migrate
from ssd.spec import IMAGE_SIDES, ModelSpec
from ssd.storage.checkpoint import Checkpoint, Progress, kept_from_keys
from ssd.storage.migrations import FORMAT_VERSION, migrate_checkpoint
from ssd.storage.named_models import resolve_model_name
from ssd.storage.origin import from_metadata
from ssd.storage.remote import read_location

_WEIGHT_KEYS = ("model", "base_model", "state_dict")
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


class DamagedCheckpoint(UserError):
    """The file can't be used as a checkpoint. A resume catches this, and tries an earlier file."""


class _NumpyStub:
    """Replaces a pickled NumPy scalar, such as the score that YOLOX's trainer stores, so that no NumPy code runs."""

    def __init__(self, *arguments: object) -> None: ...
    def __setstate__(self, state: object) -> None: ...


_NUMPY_STUBS: list[Any] = [
    (_NumpyStub, name) for name in ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
]
_unpickling_lock = threading.Lock()  # all threads share torch's one list of allowed globals


def _is_exported_program(data: bytes) -> bool:
    """Return whether the bytes are a pt2 archive from `torch.export.save`."""
    with suppress(Exception):  # a damaged file can fail in any way, and `load_file` reports it later
        return any(name.endswith("/archive_format") for name in zipfile.ZipFile(io.BytesIO(data)).namelist())
    return False


def tensors_checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of the bytes of CPU tensors, taken in the order of their names."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def _from_safetensors(data: bytes) -> dict[str, Any]:
    """Read a weights export as a checkpoint without training state. Any other safetensors file gives its tensors."""
    tensors = safetensors.torch.load(data)
    header_size = int.from_bytes(data[:8], "little")
    metadata = json.loads(data[8 : 8 + header_size]).get("__metadata__") or {}
    if "origin" not in metadata:
        return tensors
    content = {key: json.loads(metadata[key]) for key in ("format_version", "spec", "origin", "weights_crc32")}
    if content["weights_crc32"] != tensors_checksum(tensors):
        raise ValueError("a checksum is wrong")
    kept_weights = {name: tensors.pop(name) for name in list(tensors) if name.startswith("kept.")}
    return content | {"model": tensors, "kept": json.loads(metadata.get("kept", "[]")), "kept_weights": kept_weights}


def load_file(location: str, flag: str) -> dict[str, Any]:
    """Load a torch or safetensors file from a path or URL onto the CPU. `flag` names the option in error messages.

    Only tensors and plain values are unpickled, so the file can't run code.
    """
    name = without_secrets(location)
    data = read_location(location, flag, PUBLISHED)
    if is_export(location):
        raise UserError(
            f"{flag} {name} is an ONNX or ncnn export, which serves only evaluation, predict and benchmark-inference. "
            "Give the checkpoint that it was made from, such as best.pt."
        )
    if _is_exported_program(data):
        raise DamagedCheckpoint(
            f"{flag} {name} is a pt2 export, which is made for torch.export.load in your own program. Give the "
            "checkpoint that it was made from, such as best.pt."
        )
    try:
        if data[8:10] == b'{"':  # a safetensors file starts with an 8-byte length and a JSON header
            return _from_safetensors(data)
        with _unpickling_lock, torch.serialization.safe_globals(_NUMPY_STUBS):
            content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        # torch.load does not verify the zip checksums that torch.save writes.
        if isinstance(content, dict) and "format_version" in content and zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise ValueError("a checksum is wrong")
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can fail in any way
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise DamagedCheckpoint(
                f"{name} holds Python objects, and loading those could run code. Save it again with tensors and "
                "plain values only."
            ) from None
        if isinstance(error, pickle.UnpicklingError):
            cause = "it is not in torch's format"
        else:
            cause = brief(error).split(". ")[0]
        raise DamagedCheckpoint(f"{name} is damaged or is not a checkpoint ({cause}). Give another file.") from None
    if not isinstance(content, dict):
        raise DamagedCheckpoint(f"{name} holds a {type(content).__name__}, not a checkpoint. Give another file.")
    return content


def extract_state_dict(content: dict[str, Any]) -> dict[str, Tensor]:
    """Return the state dict in a loaded file, without the prefixes that DDP and `torch.compile` add to its names."""
    stored = next((content[key] for key in _WEIGHT_KEYS if isinstance(content.get(key), Mapping)), content)
    return {_WRAPPER_PREFIXES.sub("", str(name)): value for name, value in stored.items() if isinstance(value, Tensor)}


def read_checkpoint(location: str, flag: str = "--checkpoint") -> Checkpoint:
    """Read, migrate and validate a checkpoint, given its path, its URL or a published model's name.

    The network of another project's file is inferred from its weights. `flag` names the option in error messages.
    """
    location = resolve_model_name(location)
    if is_repository(location):
        raise UserError(
            f"{flag} {location} is not a checkpoint file. Check the path. A Hugging Face detector serves only predict "
            "and evaluate: to train from one, pre-label your images with it."
        )
    content = load_file(location, flag)
    source = without_secrets(location)
    version = content.get("format_version", 0)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{source} has format_version {version}, which is newer than this release's, {FORMAT_VERSION}. Upgrade "
            "the trainer to open it."
        )
    weights = extract_state_dict(content)
    try:
        content = migrate_checkpoint(content) if version and "spec" in content else content
        counters = {key: content[key] for key in ("epoch", "iteration") if key in content}
        progress = TypeAdapter(Progress).validate_python(counters | content.get("progress", {}))
        if "spec" in content:
            spec = TypeAdapter(ModelSpec).validate_python(content["spec"])
        else:
            spec, weights = convert_published(weights, source)
        world_size = content.get("run", {}).get("world_size", 1) if version else 1
        settings = migrate(content.get("settings", {}), source, world_size) if version else {}
        if "origin" in content:
            settings = from_metadata(content["origin"], source).settings
        kept = kept_from_keys(content) if version else ()
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedCheckpoint(f"{source} is damaged ({brief(error)}). Give another file.") from None
    if not all(side in IMAGE_SIDES for side in spec.size) or not head_fits_weights(weights, spec):
        raise DamagedCheckpoint(f"{source} is damaged: its weights are not those of {spec.describe()}. Give another.")
    return Checkpoint(source, spec, weights, progress, settings, content, kept)
