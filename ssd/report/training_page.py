"""What the training report shows beside the curves."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from ssd.console import headline
from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import as_pictures
from ssd.predict.drawing import Mark
from ssd.report.page import Picture
from ssd.report.pictures import SAMPLES
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec
from ssd.storage.checkpoint import Progress
from ssd.storage.run_folder import BEST


def run_facts(
    settings: Settings, spec: ModelSpec, progress: Progress, scored_file: str, metrics: Mapping[str, float]
) -> dict[str, Any]:
    facts = {
        "Model": spec.describe(),
        "Data": " + ".join(settings.data_paths) or "the demo set",
        "Recipe": f"{settings.recipe}, seed {settings.seed}",
        "Progress": f"{progress.epoch} of {settings.epochs} epochs, {progress.iteration:,} steps",
    }
    if metrics:
        chosen = f", from epoch {progress.best_epoch}, chosen by {settings.best_metric}" if scored_file == BEST else ""
        facts |= {"Checkpoint": scored_file + chosen, "Score": headline(metrics)}
    return facts


def batch_pictures(batch: Batch, spec: ModelSpec) -> list[Picture]:
    pictures = []
    for pixels, boxes, labels in zip(as_pictures(batch.images[:SAMPLES], spec), batch.plan.boxes, batch.plan.labels):
        pairs = zip((boxes * (spec.size * 2)).tolist(), labels.tolist())
        marks = [Mark(box, label, spec.classes[label - 1]) for box, label in pairs if label]
        pictures.append(Picture.of(Image.fromarray(pixels), spec.size, marks))
    return pictures
