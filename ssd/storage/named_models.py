"""Finding a published detector by name: in the folder that SSD_MODELS names, in the cache, or by download."""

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
from ssd.files import write_atomically
from ssd.model.published import PUBLISHED
from ssd.runtime.device import gpu_problem
from ssd.settings.recipes import coco_detectors
from ssd.settings.schema import Settings

log = logging.getLogger(__name__)
SILENT_SECONDS = 20  # the download's timeout; without one, a firewall that drops packets would hang the run
_MIB = 2**20


class NotDownloadable(UserError):
    """A published model is not on this machine, and its download failed."""


def models_folder() -> Path | None:
    """Return the folder that the environment variable SSD_MODELS names, if it is set."""
    folder = os.environ.get("SSD_MODELS", "").strip()
    return Path(folder).expanduser() if folder else None


def in_models_folder(file_name: str) -> Path | None:
    """Return the path of this file in the SSD_MODELS folder, or None if it is not there."""
    folder = models_folder()
    return folder / file_name if folder and (folder / file_name).is_file() else None


def _download(name: str) -> bytes:
    """Download and verify a published model in memory, so that only a complete and valid file reaches the disk."""
    model = PUBLISHED[name]
    tls_context = ssl.create_default_context()
    tls_context.load_verify_locations(certifi.where())  # python.org's build for macOS finds no certificates by itself
    with urllib.request.urlopen(model.url, timeout=SILENT_SECONDS, context=tls_context) as response:
        size = int(response.headers.get("Content-Length", 0))
        chunks = iter(lambda: response.read(_MIB), b"")
        content = b"".join(track(chunks, math.ceil(size / _MIB), f"{name}, in MiB"))
    if len(content) < size:
        raise ValueError(f"the connection ended after {len(content):,} of {size:,} bytes")
    if model.sha256 and hashlib.sha256(content).hexdigest() != model.sha256:
        raise ValueError("the file that came has another SHA-256 than the published one")
    if not model.sha256:
        try:
            torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception:  # a proxy's login page, say, can fail in any way
            raise ValueError("the file that came is not a checkpoint") from None
    return content


def published_file(name: str) -> Path:
    """Return the local file of a model in PUBLISHED, after downloading it into the cache if necessary.

    Processes that ask at the same time wait for a single download.
    """
    model = PUBLISHED[name]
    path = in_models_folder(model.file_name) or folder_in_cache("models") / model.file_name
    if path.is_file():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.is_file():
                log.info(f"Downloading {name} from {model.url} into {path.parent}")
                write_atomically(path, _download(name))
    except (OSError, ValueError, http.client.HTTPException) as error:
        folder = f"{models_folder()} (SSD_MODELS)" if models_folder() else "a folder, and set SSD_MODELS to that"
        raise NotDownloadable(
            f"{name} can't be downloaded from {model.url}: {brief(error)}. Fetch {model.file_name} on another "
            f"machine, for example with --mode download-weights. Put it into {folder}."
        ) from error
    return path


def resolve_model_name(location: str) -> str:
    """Return the local file for a published model's name, and any other location unchanged.

    An existing file of the same name wins over the published model.
    """
    return str(published_file(location)) if location in PUBLISHED and not Path(location).is_file() else location


def first_available(names: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the first of these models that is local or downloads (or None), and the errors of those before it."""
    errors = []
    for name in names:
        try:
            published_file(name)
        except NotDownloadable as error:
            errors.append(str(error))
        else:
            return name, errors
    return None, errors


def default_detector(settings: Settings) -> str:
    """Return the name of the model for prediction without --checkpoint: the one that training would start from here."""
    on_gpu = settings.cuda and torch.cuda.is_available() and not gpu_problem()
    name, errors = first_available(coco_detectors(on_gpu))
    if not name:
        raise UserError(f"Without --checkpoint, a detector of COCO's classes is used. {errors[0]}")
    for error in errors:
        log.warning(f"{error} Meanwhile, {name} is used.")
    log.info(f"Without --checkpoint, {name} finds COCO's 80 classes, such as people, cars and dogs.")
    return name
