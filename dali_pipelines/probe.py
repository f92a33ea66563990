"""Choosing a decoder by trying it in a child process.

nvImageCodec 0.9.0 fails to decode a window of a JPEG on several GPUs, and on an H100 it kills the process
(github.com/NVIDIA/nvImageCodec/issues/55). Only another process can try that safely.
"""

import hashlib
import importlib
import importlib.metadata
import json
import logging
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch

from ssd import __version__
from ssd.data.loading.decoders import PILLOW, Decoding, best_decoder
from ssd.errors import brief
from ssd.files import write_json
from ssd.runtime.child import ChildResult, run_python
from ssd.runtime.hardware import installed_gpus

log = logging.getLogger(f"ssd.{__name__}")  # the console shows what is logged under "ssd"
PROBE_SECONDS = 90.0
_LIBRARIES = ("nvidia-dali", "nvidia-nvimgcodec", "nvidia-nvjpeg", "torch")


def probe_arguments(decoder: str, device: torch.device) -> list[str]:
    """Return the arguments for Python that run the check of one decoder."""
    return ["-m", "dali_pipelines.decoder_check", decoder, str(device)]


def _verdict_file(decoder: str, device: torch.device) -> Path:
    """Return the file that caches a probe's result for this decoder, GPU model, driver and set of libraries."""
    installed = {f"{package.name} {package.version}" for package in importlib.metadata.distributions()}
    libraries = sorted(name for name in installed if name.replace("_", "-").startswith(_LIBRARIES))
    gpu = torch.cuda.get_device_name(device) if torch.cuda.is_available() else ""
    drivers = sorted({found.driver for found in installed_gpus()})
    key = hashlib.sha256(json.dumps([__version__, libraries, gpu, drivers]).encode()).hexdigest()[:16]
    return platformdirs.user_cache_path("ssd-dali") / "decoders" / f"{decoder}-{key}.json"


def probe(decoder: str, device: torch.device, seconds: float = PROBE_SECONDS, anew: bool = False) -> ChildResult:
    """Check a decoder in a child process, for at most `seconds`, and return the result.

    A conclusive result is cached for these versions of the libraries and the driver, and for this model of GPU. `anew`
    ignores the cached result.
    """
    path = _verdict_file(decoder, device)
    if not anew:
        with suppress(OSError, ValueError, TypeError):
            return ChildResult(**json.loads(path.read_text()))
        log.info(f"Trying the decoder {decoder} in a child process. The result is kept for later runs.")
    result = run_python(probe_arguments(decoder, device), seconds)
    if not result.is_inconclusive:
        with suppress(OSError):  # without a cache, the next run probes again
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, result._asdict())
    return result


def dali_import_error() -> str:
    """Try to import DALI, and return the error's message, or an empty string if it works."""
    try:
        importlib.import_module("dali_pipelines.executor")
    except (ImportError, OSError, RuntimeError) as error:
        return brief(error)
    return ""


def choose_decoder(loader: str, device: torch.device) -> Decoding:
    """Choose the first decoder that works on this device. `loader` is the value of --loader."""
    if loader == "torch":
        return Decoding(PILLOW, "--loader torch was given")
    decoding = Decoding(best_decoder(device.type), needs_dali=loader == "dali")
    if decoding.decoder != PILLOW and (cause := dali_import_error()):
        decoding.decoder = best_decoder("cpu")  # DALI's last decoder, so that the fallback goes straight to Pillow
        decoding.fall_back(cause)
    while device.type == "cuda" and decoding.decoder != PILLOW:
        result = probe(decoding.decoder, device)
        if result.succeeded:
            break
        decoding.fall_back(result.detail)
    return decoding
