"""The check-data command: it describes a data set and lists its problems. It does not import torch."""

import logging
from typing import Any

import numpy as np

from ssd.console import listed, show_table
from ssd.data.catalog import CROWD, Catalog
from ssd.data.datasets import read_on_each_node, read_request
from ssd.data.labels.formats.base import SPLITS
from ssd.data.labels.reading import DataSet
from ssd.data.labels.writers import write_labels
from ssd.errors import UserError
from ssd.model.anchors import anchor_shapes
from ssd.report import data_warnings
from ssd.report.data_warnings import FEWEST_SCORED_BOXES, BoxSizes, boxes_drawn_twice, small_object_warnings
from ssd.report.page import DataView, render_page
from ssd.report.pictures import SAMPLES, truth_picture
from ssd.report.plots import box_sizes
from ssd.runtime.hardware import installed_gpus
from ssd.runtime.ranks import Ranks
from ssd.settings.recipes import Hardware, recipe_of
from ssd.settings.resolution import for_detector, for_run_from_weights
from ssd.settings.schema import Settings
from ssd.spec import YOLOX_NAMES, ModelSpec, size_text, yolox_spec
from ssd.storage.run_folder import RunFolder
from ssd.train.run_plan import StartingModel, plan_run

log = logging.getLogger(__name__)

RARE_CLASS_BOXES = 20


def class_counts(data: DataSet) -> dict[str, list[int]]:
    """Return by class name the number of boxes in each split, without crowds."""
    classes = next(iter(data.splits.values())).classes
    objects = [catalog.labels[catalog.kinds != CROWD] for catalog in data.splits.values()]
    counts = [np.bincount(labels, minlength=len(classes) + 1)[1:] for labels in objects]
    return dict(zip(classes, np.transpose(counts).tolist()))


def _class_balance_findings(data: DataSet) -> list[str]:
    """Return sentences on the balance of the classes, and on those with few boxes or none."""
    counts = {name: dict(zip(data.splits, row)) for name, row in class_counts(data).items()}
    split = next(iter(data.splits))  # the training split, if there is one
    totals = {name: row[split] for name, row in counts.items() if row[split]}
    most, least = max(totals, key=totals.__getitem__), min(totals, key=totals.__getitem__)
    ratio = totals[most] / totals[least]
    findings = []
    if most != least:
        findings.append(f"Class balance: {most} has {ratio:.1f} times the boxes of {least}.")
    groups = {
        "Classes without a box, which stay in the list of classes": [
            name for name in counts if not any(counts[name].values())
        ],
        f"Classes with under {RARE_CLASS_BOXES} training boxes, too few to learn well": [
            name for name in totals if 0 < counts[name].get("train", 0) < RARE_CLASS_BOXES
        ],
        f"Classes with under {FEWEST_SCORED_BOXES} validation boxes, too few to score": [
            name for name in counts if 0 < counts[name].get("val", 0) < FEWEST_SCORED_BOXES
        ],
    }
    return findings + [f"{what}: {listed(names)}." for what, names in groups.items() if names]


def findings(data: DataSet, catalog: Catalog, sizes: BoxSizes, spec: ModelSpec) -> list[str]:
    """Return sentences that describe the classes of `data`, and the number and size of the boxes in `catalog`."""
    image_size = size_text(spec.image_size)
    low, median, high = np.percentile(np.sqrt(sizes.pixels.prod(axis=1)), [5, 50, 95])
    counts = catalog.box_counts
    return [
        *_class_balance_findings(data),
        f"Boxes per image: median {np.median(counts):g}, most {counts.max():,}; "
        f"images without a box: {(counts == 0).sum():,}.",
        f"Box sizes at {image_size} px: median {median:.0f} px, and nine in ten between {low:.0f} and {high:.0f}.",
        f"{sizes.too_small:.1%} of the boxes are too small to learn well at {image_size} px.",
        f"{sizes.under_a_cell:.1%} are narrower than one cell of the finest feature map.",
    ]


def run_warnings(data: DataSet, catalog: Catalog, sizes: BoxSizes, spec: ModelSpec, settings: Settings) -> list[str]:
    """Return warnings about whatever in the data will spoil a training with these settings."""
    return [
        *data_warnings.crowded_images(data, settings),
        *data_warnings.classes_with_a_side(catalog.classes, settings),
        *data_warnings.classes_missing_from_a_split(list(data.splits), class_counts(data)),
        *small_object_warnings(catalog, sizes, spec),
    ]


def data_view(data: DataSet, catalog: Catalog, sizes: BoxSizes, spec: ModelSpec, warnings: list[str]) -> DataView:
    """Collect all that the data check's report shows. The sizes and the example images are from `catalog`."""
    anchors = np.concatenate(anchor_shapes(spec)).clip(0, 1) * spec.size
    shown = np.unique(np.linspace(0, len(catalog) - 1, SAMPLES).astype(int)).tolist()
    return DataView(
        list(data.splits),
        class_counts(data),
        box_sizes(sizes.pixels, anchors),
        warnings + findings(data, catalog, sizes, spec),
        data.problems,
        [truth_picture(catalog, image, catalog.name(image)) for image in shown],
    )


def _training_plan(s: Settings, data: DataSet, training: Catalog) -> tuple[Settings, ModelSpec]:
    """Return the settings and the model that a training with these flags would have on this machine."""
    on_gpu = s.cuda and bool(installed_gpus())
    spec = ModelSpec()
    if s.load_from and s.load_from not in YOLOX_NAMES:
        from ssd.storage.checkpoint_reader import read_checkpoint  # only this case needs torch

        start = read_checkpoint(s.load_from, "--load-from")
        s = for_run_from_weights(s, start.settings, start.spec, start.source)
        spec = start.spec
    elif names := [s.load_from] if s.load_from else list(recipe_of(s).detectors(s, on_gpu)):
        s = for_detector(s, names[0])
        spec = yolox_spec(names[0])
    scored = [data.splits["val"]] if "val" in data.splits else []
    plan = plan_run(s, StartingModel(spec, keeps_classes=bool(s.keep_classes)), training, scored, Hardware(on_gpu))
    return plan.settings, plan.spec


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Check the data set of --data, and return the summary.

    It writes report.html, problems.json, each split's labels as COCO JSON, and whatever --write-labels asks for.
    """
    if not settings.data:
        raise UserError("--mode check-data needs a data set. Name its folder with --data.")
    reading = read_request(settings, settings.data_paths)
    data = read_on_each_node(reading, SPLITS, ranks, thorough=True)
    catalog = data.splits.get("train") or data.split("val")
    for split in sorted({"train", "val" if settings.val_share else "train"} - set(data.splits)):
        missing = f"There is no {split} split, which training needs. Name one with --{split}-split, or add images."
        log.warning(data.lacking.get(split, missing))
    folder = RunFolder(settings)
    planned, spec = _training_plan(settings, data, catalog)
    log.info(f"Training would take {spec.describe()}, by the {planned.recipe} recipe.")
    sizes = BoxSizes.of(catalog, spec)
    for problem in boxes_drawn_twice(data) + data_warnings.oversized_boxes(data):
        data.problems.append(problem)
        log.warning(str(problem))
    warnings = run_warnings(data, catalog, sizes, spec, planned)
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
    summary |= {"recipe": planned.recipe, "backbone": spec.backbone, "image_size": spec.image_size}
    return folder.write_summary(summary)
