"""Published detectors by name: from the folder that SSD_MODELS names, from the cache, or from their makers."""

import hashlib
import http.client
import io
import logging
import math
import os
import ssl
import urllib.request
from collections.abc import Sequence
from pathlib import Path

import certifi
import torch
from filelock import FileLock

from ssd.console import track
from ssd.data.labels.cache import folder_in_cache
from ssd.errors import UserError, brief
from ssd.files import write_whole
from ssd.model.published import PUBLISHED
from ssd.runtime.device import gpu_problem
from ssd.settings.recipes import coco_detectors
from ssd.settings.schema import Settings

log = logging.getLogger(__name__)
SILENT_SECONDS = 20  # a firewall that drops packets would otherwise hold the run for good
_MIB = 2**20


class NotDownloadable(UserError):
    pass


def models_folder() -> Path | None:
    folder = os.environ.get("SSD_MODELS", "").strip()
    return Path(folder).expanduser() if folder else None


def in_models_folder(file_name: str) -> Path | None:
    folder = models_folder()
    return folder / file_name if folder and (folder / file_name).is_file() else None


def _download(name: str) -> bytes:
    """Into memory, so that only a whole and checked file reaches the disk."""
    model = PUBLISHED[name]
    trusted = ssl.create_default_context()
    trusted.load_verify_locations(certifi.where())  # python.org's build for macOS finds no certificates by itself
    with urllib.request.urlopen(model.url, timeout=SILENT_SECONDS, context=trusted) as response:
        size = int(response.headers.get("Content-Length", 0))
        pieces = iter(lambda: response.read(_MIB), b"")
        content = b"".join(track(pieces, math.ceil(size / _MIB), f"{name}, in MiB"))
    if len(content) < size:
        raise ValueError(f"the connection ended after {len(content):,} of {size:,} bytes")
    if model.sha256 and hashlib.sha256(content).hexdigest() != model.sha256:
        raise ValueError("the file that came has another SHA-256 than the published one")
    if not model.sha256:
        try:
            torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception:  # a proxy's login page, say, can fail in any way
            raise ValueError("the file that came is no checkpoint") from None
    return content


def published_file(name: str) -> Path:
    """The file of a name in PUBLISHED. Processes that ask at once wait for one download."""
    model = PUBLISHED[name]
    path = in_models_folder(model.file_name) or folder_in_cache("models") / model.file_name
    if path.is_file():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.is_file():
                log.info(f"Downloading {name} from {model.url} into {path.parent}")
                write_whole(path, _download(name))
    except (OSError, ValueError, http.client.HTTPException) as error:
        folder = f"{models_folder()} (SSD_MODELS)" if models_folder() else "a folder, and set SSD_MODELS to that"
        raise NotDownloadable(
            f"{name} can't be downloaded from {model.url}: {brief(error)}. Fetch {model.file_name} on another "
            f"machine, for example with --mode download-weights. Put it into {folder}."
        ) from error
    return path


def located(location: str) -> str:
    """A published model's name stands for its file, unless a file has that name."""
    return str(published_file(location)) if location in PUBLISHED and not Path(location).is_file() else location


def first_available(names: Sequence[str]) -> tuple[str | None, list[str]]:
    """The first of these models that can be had, and why each before it can't."""
    faults = []
    for name in names:
        try:
            published_file(name)
        except NotDownloadable as error:
            faults.append(str(error))
        else:
            return name, faults
    return None, faults


def default_detector(settings: Settings) -> str:
    """For prediction without --checkpoint: the detector that training would start from on this device."""
    on_gpu = settings.cuda and torch.cuda.is_available() and not gpu_problem()
    name, faults = first_available(coco_detectors(on_gpu))
    if not name:
        raise UserError(f"Without --checkpoint, a detector of COCO's classes is used. {faults[0]}")
    for fault in faults:
        log.warning(f"{fault} Meanwhile, {name} is used.")
    log.info(f"Without --checkpoint, {name} finds COCO's 80 classes, such as people, cars and dogs.")
    return name
