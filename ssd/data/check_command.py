"""--mode check-data. It does not import torch."""

import logging
from typing import Any

from ssd.console import show_table
from ssd.data.data_check import data_view, run_warnings
from ssd.data.datasets import read_shared, reading_of
from ssd.data.labels.formats.base import SPLITS
from ssd.data.labels.label_files import write_labels
from ssd.errors import UserError
from ssd.report.box_sizes import Sizes
from ssd.report.data_warnings import boxes_drawn_twice
from ssd.report.page import render_page
from ssd.runtime.ranks import Ranks
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    if not settings.data:
        raise UserError("--mode check-data needs a data set. Name its folder with --data.")
    reading = reading_of(settings, settings.data_paths)
    data = read_shared(reading, SPLITS, ranks, thorough=True)
    catalog = data.splits.get("train") or data.split("val")
    for split in sorted({"train", "val" if settings.val_share else "train"} - set(data.splits)):
        missing = f"There is no {split} split, which training needs. Name one with --{split}-split, or add images."
        log.warning(data.lacking.get(split, missing))
    folder = RunFolder(settings)
    spec = ModelSpec(image_size=settings.image_size, neck=settings.neck, head=settings.head, tile=settings.tile)
    sizes = Sizes.of(catalog, spec)
    for problem in boxes_drawn_twice(data):
        data.problems.append(problem)
        log.warning(str(problem))
    warnings = run_warnings(data, catalog, sizes, spec, settings)
    view = data_view(data, catalog, sizes, spec, warnings)
    show_table(["class", *view.splits], [[name, *counts] for name, counts in view.class_counts.items()])
    for finding in view.findings:
        log.log(logging.WARNING if finding in warnings else logging.INFO, finding)

    for split, part in data.splits.items():
        with folder.replacing(folder.file(f"{split}.coco.json")) as scratch, scratch.open("w") as file:
            file.writelines(part.coco_json())
    if settings.write_labels != "none":
        note = "Model-labelled: some or all of these boxes come from a model."
        write_labels(data.splits, settings.write_labels, folder, is_merged=len(reading.sources) > 1, model_note=note)
    folder.write_json("problems.json", [problem._asdict() for problem in data.problems], indent=1)
    counts = {split: {"images": len(part), "boxes": len(part.boxes)} for split, part in data.splits.items()}
    facts = {split: f"{count['images']:,} images, {count['boxes']:,} boxes" for split, count in counts.items()}
    page = render_page("Data", {"Data": f"{reading} ({data.format})"} | facts, data=view)
    log.info(f"See {folder.write(folder.file('report.html'), page)}")
    folder.write_config(settings)
    summary = {"format": data.format, "splits": counts, "classes": view.class_counts, "too_small": sizes.too_small}
    return folder.write_summary(summary)
