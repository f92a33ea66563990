"""What check-data says about a data set that it could read."""

import numpy as np

from ssd.data.catalog import CROWD, Catalog
from ssd.data.labels.reading import DataSet
from ssd.model.anchors import anchor_shapes
from ssd.report import data_warnings
from ssd.report.box_sizes import Sizes, small_objects
from ssd.report.page import DataView
from ssd.report.pictures import SAMPLES, truth_picture
from ssd.report.plots import box_sizes
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec, size_text

RARE_CLASS_BOXES = 20
IMBALANCE = 20


def class_counts(data: DataSet) -> dict[str, list[int]]:
    classes = next(iter(data.splits.values())).classes
    objects = [catalog.labels[catalog.kinds != CROWD] for catalog in data.splits.values()]
    counts = [np.bincount(labels, minlength=len(classes) + 1)[1:] for labels in objects]
    return dict(zip(classes, np.transpose(counts).tolist()))


def _balance(data: DataSet) -> list[str]:
    counts = {name: dict(zip(data.splits, row)) for name, row in class_counts(data).items()}
    totals = {name: sum(row.values()) for name, row in counts.items() if any(row.values())}
    most, least = max(totals, key=totals.__getitem__), min(totals, key=totals.__getitem__)
    ratio = totals[most] / totals[least]
    findings = []
    if most != least:
        advice = " More pictures of the rare classes will help most." if ratio > IMBALANCE else ""
        findings.append(f"Class balance: {most} has {ratio:.1f} times the boxes of {least}.{advice}")
    groups = {
        "Classes without a box, which keep their place": [name for name in counts if name not in totals],
        f"Classes with under {RARE_CLASS_BOXES} training boxes, too few to learn well": [
            name for name in totals if 0 < counts[name].get("train", 0) < RARE_CLASS_BOXES
        ],
    }
    return findings + [f"{what}: {data_warnings.listed(names)}." for what, names in groups.items() if names]


def findings(data: DataSet, catalog: Catalog, sizes: Sizes, spec: ModelSpec) -> list[str]:
    image_size = size_text(spec.image_size)
    low, median, high = np.percentile(np.sqrt(sizes.pixels.prod(axis=1)), [5, 50, 95])
    counts = catalog.box_counts
    return [
        *_balance(data),
        f"Boxes per image: median {np.median(counts):g}, most {counts.max():,}; "
        f"images without a box: {(counts == 0).sum():,}.",
        f"Box sizes at {image_size} px: median {median:.0f} px, and nine in ten between {low:.0f} and {high:.0f}.",
        f"{sizes.too_small:.1%} of the boxes are too small for the anchors at {image_size} px, so that only one anchor "
        "learns each.",
        f"{sizes.under_a_cell:.1%} are narrower than one cell of the finest map.",
    ]


def run_warnings(data: DataSet, catalog: Catalog, sizes: Sizes, spec: ModelSpec, settings: Settings) -> list[str]:
    """What will spoil a run with these settings."""
    return [
        *data_warnings.crowded_images(data, settings),
        *data_warnings.classes_with_a_side(catalog.classes, settings),
        *data_warnings.classes_missing_from_a_split(list(data.splits), class_counts(data)),
        *small_objects(catalog, sizes, spec),
    ]


def data_view(data: DataSet, catalog: Catalog, sizes: Sizes, spec: ModelSpec, warnings: list[str]) -> DataView:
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
