"""The `download-weights` command: fetch the weights that a run would start from, for machines without internet."""

import logging
from typing import Any

from ssd.errors import UserError
from ssd.files import write_atomically
from ssd.model.published import PUBLISHED
from ssd.runtime.ranks import Ranks
from ssd.settings.schema import Settings
from ssd.storage.named_models import models_folder, published_file
from ssd.storage.run_folder import RunFolder
from ssd.train.network_setup import backbone_file, choose_detector

log = logging.getLogger(__name__)


def _store(name: str, content: bytes | memoryview, folder: RunFolder) -> str:
    """Write a file into the SSD_MODELS folder, or into the run's folder if that is unset. Return its path."""
    if not (models := models_folder()):
        return str(folder.write(folder.file(name), content))
    if not (models / name).exists():
        models.mkdir(parents=True, exist_ok=True)
        write_atomically(models / name, content)
    return str(models / name)


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Download the pretrained detector or backbone that these settings train from, and return the summary."""
    s = settings
    detector = s.load_from or s.checkpoint
    if detector and detector not in PUBLISHED:
        raise UserError(f"--mode download-weights fetches only these detectors: {', '.join(PUBLISHED)}. Name one.")
    if not (detector or s.pretrained) or s.backbone_path:
        raise UserError("These flags need no download. Leave out --no-pretrained and --backbone-path.")
    folder = RunFolder(s)
    # The machine with the internet is seldom the one with the GPU, so fetch the weights for both a CPU and a GPU.
    choices = [(detector, "")] if detector else [choose_detector(s, on_gpu) for on_gpu in sorted({False, s.cuda})]
    files = []
    for name in dict.fromkeys(name for name, _ in choices):
        if name:
            files.append(_store(PUBLISHED[name].file_name, published_file(name).read_bytes(), folder))
            continue
        backbone, file_name, content = backbone_file(s, ranks)
        files.append(_store(file_name if models_folder() else f"{backbone}.pt", content, folder))
        if not models_folder():
            log.info(f"To train from these weights, add --backbone {backbone} --backbone-path {files[-1]}")
    if models_folder() or any(name for name, _ in choices):
        log.info(f"Fetched {', '.join(files)}. On a machine without internet, set SSD_MODELS to a copy of that folder.")
    folder.write_config(s)
    fallback = " ".join(reason for _, reason in choices if reason)
    summary = {"weights": files[0], "files": files}
    return folder.write_summary(summary | {"start_fallback": fallback} if fallback else summary)
