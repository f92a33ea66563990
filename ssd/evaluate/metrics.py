"""Average precision: COCO's, by faster-coco-eval or pycocotools, and that of the Pascal VOC devkit."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ssd.boxes import Found, Truth, area, iou, to_xywh

FIGURES = (
    "mAP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large", "AR1", "AR10", "AR100", "AR_small", "AR_medium",
    "AR_large",
)  # fmt: skip
IGNORED_AREA = 1e11
AT_IOU_50, AT_IOU_75 = 0, 5  # places among the ten thresholds


@dataclass(frozen=True)
class Scores:
    """As in COCO, a metric is -1 if there is no box to compute it from. AR100 is the recall at `cap` detections."""

    figures: dict[str, float]
    class_ap: dict[str, float]
    class_ap50: dict[str, float]
    precision: np.ndarray  # (classes, 101): at IoU 0.5, for the recalls 0, 0.01, ..., 1


def _mean(values: np.ndarray) -> float:
    known = values[values > -1]
    return float(known.mean()) if known.size else -1.0


def _as_coco(images: Sequence[Truth | Found], classes: int) -> dict[str, Any]:
    """Everything is numbered from 1: COCOeval takes id 0 for "unmatched", and faster-coco-eval wants integers."""
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        boxes = image.boxes.astype(np.float64)
        if isinstance(image, Truth):
            # COCO's code ignores a box whose area is outside every range, and matches it by IoU, as VOC does.
            areas = np.where(image.ignored & ~image.crowds, IGNORED_AREA, image.areas)
            key, extras = "iscrowd", image.crowds.astype(int)
        else:
            key, extras, areas = "score", image.scores, area(boxes)
        rows = zip(to_xywh(boxes).tolist(), image.labels.tolist(), areas.tolist(), extras.tolist())
        annotations += [
            {"id": number, "image_id": image_id, "bbox": box, "category_id": label, "area": size, "iscrowd": 0, key: x}
            for number, (box, label, size, x) in enumerate(rows, len(annotations) + 1)
        ]
    return {
        "images": [{"id": number + 1} for number in range(len(images))],
        "categories": [{"id": number + 1} for number in range(classes)],
        "annotations": annotations,
    }


def _with_spare_difficult_boxes(truth: Truth, found: Found) -> Truth:
    """VOC excuses every detection that matches a difficult box, and COCO's code only one. So each gets a copy."""
    difficult = truth.ignored & ~truth.crowds
    if not difficult.any():
        return truth
    copies = np.ones(len(difficult), int)
    for box in np.flatnonzero(difficult):
        matches = (iou(found.boxes, truth.boxes[box]) >= 0.5) & (found.labels == truth.labels[box])
        copies[box] = max(matches.sum(), 1)
    return Truth(*(np.repeat(column, copies, axis=0) for column in truth))


def _of_classes(found: Found, labels: np.ndarray) -> Found:
    """The detections that have one of these sorted labels, which are numbered anew from 1."""
    kept = np.isin(found.labels, labels)
    return Found(found.boxes[kept], found.scores[kept], np.searchsorted(labels, found.labels[kept]) + 1)


def _accumulate(truth: dict[str, Any], found: dict[str, Any], evaluator: str, cap: int) -> dict[str, Any]:
    if evaluator == "pycocotools":
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    else:
        from faster_coco_eval import COCO  # type: ignore[no-redef, assignment]
        from faster_coco_eval import COCOeval_faster as COCOeval  # type: ignore[no-redef, assignment]
    with contextlib.redirect_stdout(io.StringIO()):
        indexed = COCO(), COCO()
        for index, content in zip(indexed, (truth, found)):
            index.dataset = content  # type: ignore[assignment]
            index.createIndex()
        evaluation = COCOeval(*indexed, iouType="bbox")
        evaluation.params.maxDets = [1, 10, cap]
        evaluation.evaluate()
        evaluation.accumulate()
    return dict(evaluation.eval)


def score(
    truth: Sequence[Truth],
    found: Sequence[Found],
    classes: Sequence[str],
    evaluator: str = "faster-coco-eval",
    cap: int = 100,
) -> Scores:
    # Compute the metrics from the raw tables, because pycocotools' summary gives an mAP of -1 unless the cap is 100.
    truth = [_with_spare_difficult_boxes(*image) for image in zip(truth, found)]
    # A class without a box has no score, and COCO's tables would spend memory on it for every image.
    scored = np.unique(np.concatenate([image.labels for image in truth]))
    truth = [image._replace(labels=np.searchsorted(scored, image.labels) + 1) for image in truth]
    found = [_of_classes(image, scored) for image in found]
    tables = _accumulate(_as_coco(truth, len(scored)), _as_coco(found, len(scored)), evaluator, cap)
    precision, *precision_by_size = np.moveaxis(np.asarray(tables["precision"])[..., -1], 3, 0)  # IoU, recall, class
    recall, *recall_by_size = np.moveaxis(np.asarray(tables["recall"]), (2, 3), (0, 1))  # cap, IoU, class
    parts = [
        precision, precision[AT_IOU_50], precision[AT_IOU_75], *precision_by_size,
        *recall, *(by_cap[-1] for by_cap in recall_by_size),
    ]  # fmt: skip
    class_ap, class_ap50 = dict.fromkeys(classes, -1.0), dict.fromkeys(classes, -1.0)
    curves = np.full((len(classes), precision.shape[1]), -1.0)
    for at, label in enumerate(scored.tolist()):
        name, own = classes[label - 1], precision[:, :, at]
        class_ap[name], class_ap50[name], curves[label - 1] = _mean(own), _mean(own[AT_IOU_50]), own[AT_IOU_50]
    return Scores(dict(zip(FIGURES, map(_mean, parts), strict=True)), class_ap, class_ap50, curves)


VOC_FIGURES = ("VOC_AP_11point", "VOC_AP_area")  # the form of 2007, and that of 2010 and later
HIT_IOU = 0.5
_INCLUSIVE = np.array([0, 0, 1, 1])  # the devkit counts a box's last row and column as inside it


def _judge(truth: Truth, found: Found) -> tuple[np.ndarray, np.ndarray]:
    """For each detection: whether it is a hit, and whether it counts. It can only match the box it overlaps most."""
    if not len(truth.boxes):
        return np.zeros(len(found.boxes), bool), np.ones(len(found.boxes), bool)
    overlap = iou(found.boxes[:, None] + _INCLUSIVE, truth.boxes + _INCLUSIVE) * (found.labels[:, None] == truth.labels)
    box, matches = overlap.argmax(axis=1), overlap.max(axis=1) >= HIT_IOU
    _, first_of_box = np.unique(box[matches], return_index=True)
    hits = np.zeros(len(box), bool)
    hits[np.flatnonzero(matches)[first_of_box]] = True
    return hits, ~(matches & truth.ignored[box])


def _average_precisions(hits: np.ndarray, boxes: int) -> tuple[float, float]:
    """`hits` are one class's detections, best first."""
    found = np.cumsum(hits)
    precision = np.maximum.accumulate((found / np.arange(1, len(hits) + 1))[::-1])[::-1]
    at_tenths = np.append(precision, 0)[np.searchsorted(10 * found, boxes * np.arange(11))]
    return float(at_tenths.mean()), float(precision[hits].sum() / boxes)


def devkit_scores(truth: Sequence[Truth], found: Sequence[Found]) -> dict[str, float]:
    hits, counted = (np.concatenate(column) for column in zip(*map(_judge, truth, found)))
    scores, labels = (np.concatenate([getattr(image, name) for image in found]) for name in ("scores", "labels"))
    order = np.lexsort((-scores, labels))
    order = order[counted[order]]
    hits, labels = hits[order], labels[order]
    classes, counts = np.unique(np.concatenate([image.labels[~image.ignored] for image in truth]), return_counts=True)
    starts, ends = np.searchsorted(labels, classes), np.searchsorted(labels, classes, side="right")
    by_class = [_average_precisions(hits[start:end], boxes) for start, end, boxes in zip(starts, ends, counts)]
    return dict(zip(VOC_FIGURES, np.mean(by_class, axis=0).tolist() if by_class else (-1.0, -1.0)))
