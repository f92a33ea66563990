"""--mode download-weights: fill the cache, for nodes that have no internet."""

import logging
from typing import Any

import torch

from ssd.config import Settings
from ssd.engine.assembly import pretrained_weights
from ssd.engine.ranks import Ranks
from ssd.engine.run_folder import RunFolder
from ssd.files import replacing

log = logging.getLogger(__name__)


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    weights, name = pretrained_weights(settings)
    folder = RunFolder(settings)
    path = folder.path / f"{settings.backbone}.pt"
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(dict(weights), file)
    log.info(f"{name} is in this machine's cache. On a machine without it, add --backbone-path {path}")
    folder.write_config(settings)
    return folder.write_summary({"weights": str(path)})
