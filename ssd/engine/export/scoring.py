"""Scoring an export beside its checkpoint, so that users know what the export has cost."""

import logging
from pathlib import Path

import torch

from ssd.data.catalog import Catalog
from ssd.engine.datasets.catalogs import most_boxes
from ssd.engine.datasets.loaders import agree_on_decoder
from ssd.engine.export.exporting import exporter_of
from ssd.engine.inference.evaluator import Evaluator
from ssd.engine.inference.exported_model import ExportedModel
from ssd.engine.runtime.launch import usable_cores
from ssd.engine.runtime.memory import check_batch_fits
from ssd.engine.runtime.ranks import Ranks
from ssd.engine.runtime.runtime import Runtime
from ssd.model.network import SSD
from ssd.settings.resolution import for_scored_images
from ssd.settings.schema import Settings

log = logging.getLogger(__name__)
NOTABLE_LOSS = 0.01


def score_both(network: SSD, path: Path, catalog: Catalog, s: Settings, ranks: Ranks) -> dict[str, float]:
    """Both run on the CPU and get the same pixels, and the checkpoint runs in fp32."""
    s = for_scored_images(s, most_boxes([catalog]))
    runtime = Runtime(torch.device("cpu"), workers=min(s.num_workers, usable_cores()))
    check_batch_fits(network, runtime, min(s.eval_batch_size, len(catalog)), 1, training=False)
    evaluator = Evaluator({"": catalog}, s, runtime, ranks, agree_on_decoder(s.loader, runtime, ranks), None)
    exported = ExportedModel(exporter_of(s.export_format).load(path), str(path), network.spec, runtime)
    before, after = (evaluator(model).metrics["mAP"] for model in (network, exported))
    log.info(f"On {len(catalog):,} validation images: checkpoint mAP {before:.4f}, export mAP {after:.4f}")
    if before - after > NOTABLE_LOSS:
        remedy = " --export-precision fp16 loses less." if s.export_precision == "int8" else ""
        log.warning(f"The export's mAP is {before - after:.3f} below the checkpoint's.{remedy}")
    return {"images": len(catalog), "checkpoint_mAP": before, "export_mAP": after}
