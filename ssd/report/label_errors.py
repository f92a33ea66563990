"""An evaluation's likely label errors, as rows of label_errors.json and as a section of the report."""

from itertools import groupby
from typing import Any

import numpy as np

from ssd.boxes import to_xywh
from ssd.data.catalog import Catalog
from ssd.evaluate.evaluator import Evaluation
from ssd.evaluate.label_errors import LabelError, likely_label_errors
from ssd.predict.drawing import Mark
from ssd.report.page import LabelErrorGroup, Picture
from ssd.report.pictures import close_ups
from ssd.storage.run_folder import RunFolder

PICTURES = 12  # of each kind
LISTED = 200
_HEADINGS = {
    "missing_box": "Confident detections without a box",
    "wrong_class": "Boxes that the model calls another class",
}


def _errors_of(evaluation: Evaluation) -> list[LabelError]:
    truth = [evaluation.catalog.truth(image) for image in range(len(evaluation.catalog))]
    return likely_label_errors(truth, evaluation.found, evaluation.diagnosis)


def _row(error: LabelError, catalog: Catalog) -> dict[str, Any]:
    return {
        "kind": error.kind,
        "file": catalog.name(error.image),
        "image_id": catalog.image_id(error.image),
        "bbox": to_xywh(np.array(error.box)).round(3).tolist(),
        "labelled": catalog.classes[error.labelled - 1] if error.labelled else None,
        "predicted": catalog.classes[error.predicted - 1],
        "score": error.score,
    }


def write_label_errors(evaluation: Evaluation, folder: RunFolder) -> dict[str, Any]:
    """Write label_errors.json, and return the summary's count of each kind."""
    rows = [_row(error, evaluation.catalog) for error in _errors_of(evaluation)]
    folder.write_json("label_errors.json", rows, indent=1)
    return {"label_errors": {kind: sum(row["kind"] == kind for row in rows) for kind in _HEADINGS}}


def _close_up(error: LabelError, catalog: Catalog) -> tuple[Mark, str]:
    row = _row(error, catalog)
    labelled = f"labelled {row['labelled']}" if error.labelled else "no box"
    mark = Mark(error.box, error.predicted, f"{row['predicted']}? {error.score:.2f}")
    return mark, f"{row['file']}: {labelled}, and the model sees {row['predicted']}"


def _from_many_images(errors: list[LabelError]) -> list[LabelError]:
    """Each image's surest error goes first, since one image that nobody labelled could fill the section."""
    surest = {error.image: error for error in reversed(errors)}
    return sorted(errors, key=lambda error: surest[error.image] is not error)[:PICTURES]


def _pictures(errors: list[LabelError], catalog: Catalog) -> list[Picture]:
    """Each image is decoded once, however many errors it has."""
    pictures: dict[int, Picture] = {}
    by_image = sorted(range(len(errors)), key=lambda at: errors[at].image)
    for image, group in groupby(by_image, key=lambda at: errors[at].image):
        own = list(group)
        pictures.update(zip(own, close_ups(catalog, image, [_close_up(errors[at], catalog) for at in own])))
    return [pictures[at] for at in range(len(errors))]


def label_error_groups(evaluation: Evaluation) -> list[LabelErrorGroup]:
    catalog, errors, groups = evaluation.catalog, _errors_of(evaluation), []
    for kind, heading in _HEADINGS.items():
        own = [error for error in errors if error.kind == kind]
        rows = [_row(error, catalog) for error in own[:LISTED]]
        groups.append(LabelErrorGroup(heading, len(own), _pictures(_from_many_images(own), catalog), rows))
    return groups
