"""Average precision: COCO's, computed by faster-coco-eval or pycocotools, and that of the Pascal VOC devkit.

Throughout, `truth` and `found` have an entry for each image, with boxes as x1, y1, x2, y2 in pixels.
"""

import contextlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ssd.arrays import rank_in_group
from ssd.boxes import Found, GroundTruth, area, intersection, iou, to_xywh

FIGURES = (
    "mAP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large", "AR1", "AR10", "AR100", "AR_small", "AR_medium",
    "AR_large",
)  # fmt: skip
VOC_FIGURES = ("VOC_AP_11point", "VOC_AP_area")  # the definition of 2007, and that of 2010 and later
IGNORED_AREA = 1e11  # larger than any of COCO's area ranges
AT_IOU_50, AT_IOU_75 = 0, 5  # indices among COCO's ten IoU thresholds
HIT_IOU = 0.5  # the IoU that a true positive needs, unless other thresholds are given
FALSE_POSITIVE, IGNORED = -1, -2  # in place of a box's index, for a detection that is wrong, or that does not count
PAIRS_AT_ONCE = 2**18  # all detection-box pairs of an image with thousands of boxes would take gigabytes
# A function that returns the overlaps (detections, boxes) within one image. An overlap of 0 rules a pair out.
Overlaps = Callable[[GroundTruth, Found], np.ndarray]


@dataclass(frozen=True)
class Scores:
    """COCO's metrics for one data set, overall and by class name.

    As in COCO, a metric is -1 if there is no box to compute it from. AR100 is the recall at the limit on detections,
    even if that is not 100.
    """

    figures: dict[str, float]  # by the names in FIGURES
    class_ap: dict[str, float]
    class_ap50: dict[str, float]
    precision: np.ndarray  # (classes, 101): at IoU 0.5, for the recalls 0, 0.01, ..., 1


def _mean(values: np.ndarray) -> float:
    """Return the mean of the values that are not -1, or -1 if there is none."""
    known = values[values > -1]
    return float(known.mean()) if known.size else -1.0


def _as_coco(images: Sequence[GroundTruth | Found], classes: int) -> dict[str, Any]:
    """Convert ground truth or detections to the content of a COCO JSON file.

    All ids start from 1, because COCOeval takes id 0 for "unmatched", and faster-coco-eval needs integers.
    """
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        boxes = image.boxes.astype(np.float64)
        if isinstance(image, GroundTruth):
            # COCO's code ignores a box whose area is outside every range, and matches it by IoU, as VOC does.
            areas = np.where(image.ignored & ~image.crowds, IGNORED_AREA, image.areas)
            key, extras = "iscrowd", image.crowds.astype(int)
        else:
            areas = area(boxes)
            key, extras = "score", image.scores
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


def _repeat_difficult_boxes(truth: GroundTruth, found: Found) -> GroundTruth:
    """Repeat each of an image's difficult boxes once for every detection that matches it.

    VOC ignores all detections that match a difficult box, but COCO's code ignores only one for each box.
    """
    difficult = truth.ignored & ~truth.crowds
    if not difficult.any():
        return truth
    copies = np.ones(len(difficult), int)
    for box in np.flatnonzero(difficult):
        matches = (iou(found.boxes, truth.boxes[box]) >= 0.5) & (found.labels == truth.labels[box])
        copies[box] = max(matches.sum(), 1)
    return GroundTruth(*(np.repeat(column, copies, axis=0) for column in truth))


def _keep_classes(found: Found, labels: np.ndarray) -> Found:
    """Keep the detections that have one of these sorted labels, and renumber the labels from 1."""
    kept = np.isin(found.labels, labels)
    return Found(found.boxes[kept], found.scores[kept], np.searchsorted(labels, found.labels[kept]) + 1)


def _run_cocoeval(truth: dict[str, Any], found: dict[str, Any], evaluator: str, cap: int) -> dict[str, Any]:
    """Run COCOeval silently on two data sets from `_as_coco`, and return its precision and recall tables."""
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
    truth: Sequence[GroundTruth],
    found: Sequence[Found],
    classes: Sequence[str],
    evaluator: str = "faster-coco-eval",
    cap: int = 100,
) -> Scores:
    """Compute COCO's box metrics.

    Args:
        truth: Each image's ground truth.
        found: Each image's detections.
        classes: The class names. Label 1 is the first.
        evaluator: The library that does it: "faster-coco-eval" or "pycocotools".
        cap: The most detections that count for each image and class, which is COCO's maxDets.
    """
    truth = [_repeat_difficult_boxes(*image) for image in zip(truth, found)]
    # A class without a box has no score, and COCO's tables would spend memory on it for every image.
    scored = np.unique(np.concatenate([image.labels for image in truth]))
    truth = [image._replace(labels=np.searchsorted(scored, image.labels) + 1) for image in truth]
    found = [_keep_classes(image, scored) for image in found]
    tables = _run_cocoeval(_as_coco(truth, len(scored)), _as_coco(found, len(scored)), evaluator, cap)
    # Compute the metrics from the raw tables, because pycocotools' summary gives an mAP of -1 unless the cap is 100.
    # For all sizes and then for each, precision is (IoUs, recall levels, classes), and recall (caps, IoUs, classes).
    precision, *precision_by_size = np.moveaxis(np.asarray(tables["precision"])[..., -1], 3, 0)
    recall, *recall_by_size = np.moveaxis(np.asarray(tables["recall"]), (2, 3), (0, 1))
    parts = [
        precision, precision[AT_IOU_50], precision[AT_IOU_75], *precision_by_size,
        *recall, *(by_cap[-1] for by_cap in recall_by_size),
    ]  # fmt: skip
    class_ap, class_ap50 = dict.fromkeys(classes, -1.0), dict.fromkeys(classes, -1.0)
    curves = np.full((len(classes), precision.shape[1]), -1.0)
    for column, label in enumerate(scored.tolist()):
        name = classes[label - 1]
        class_precision = precision[:, :, column]
        class_ap[name] = _mean(class_precision)
        class_ap50[name] = _mean(class_precision[AT_IOU_50])
        curves[label - 1] = class_precision[AT_IOU_50]
    return Scores(dict(zip(FIGURES, map(_mean, parts), strict=True)), class_ap, class_ap50, curves)


def overlaps_of_any_class(truth: GroundTruth, found: Found) -> np.ndarray:
    """Return the IoUs (detections, boxes) within one image, whatever the classes.

    As in COCO, the overlap with a crowd is the share of the detection that lies inside it.
    """
    detected, boxes = found.boxes[:, None].astype(float), truth.boxes.astype(float)
    overlaps = iou(detected, boxes)
    if truth.crowds.any():
        overlaps = np.where(truth.crowds, intersection(detected, boxes) / area(detected).clip(min=1e-12), overlaps)
    return overlaps


def _coco_overlaps(truth: GroundTruth, found: Found) -> np.ndarray:
    return overlaps_of_any_class(truth, found) * (found.labels[:, None] == truth.labels)


def _devkit_overlaps(truth: GroundTruth, found: Found) -> np.ndarray:
    """Return the IoUs (detections, boxes) as the Pascal VOC devkit computes them.

    It counts a box's last row and column of pixels, and lets a detection match only the closest box of its class.
    """
    inclusive = np.array([0, 0, 1, 1])
    overlaps = iou(found.boxes[:, None] + inclusive, truth.boxes + inclusive) * (found.labels[:, None] == truth.labels)
    return overlaps * (np.arange(len(truth.boxes)) == overlaps.argmax(axis=1)[:, None])


def _candidate_pairs(
    truth: Sequence[GroundTruth], found: Sequence[Found], overlaps_of: Overlaps, min_overlap: float
) -> list[np.ndarray]:
    """Find the pairs of a detection and a box that overlap by at least `min_overlap`.

    Returns:
        Four arrays (pairs,): the detection, the box, their overlap and the image. Detections and boxes are numbered
        consecutively through all images.
    """
    pairs = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0, int))]
    first_detection = first_box = 0
    for image, (labelled, detected) in enumerate(zip(truth, found)):
        chunk = PAIRS_AT_ONCE // (len(labelled.boxes) + 1) + 1
        for start in range(0, len(detected.boxes) if len(labelled.boxes) else 0, chunk):
            overlaps = overlaps_of(labelled, detected.rows(slice(start, start + chunk)))
            detections, boxes = np.nonzero(overlaps >= min_overlap)
            close = overlaps[detections, boxes]
            pairs.append((first_detection + start + detections, first_box + boxes, close, np.full(len(boxes), image)))
        first_detection += len(detected.boxes)
        first_box += len(labelled.boxes)
    return [np.concatenate(column) for column in zip(*pairs)]


def match_detections(
    truth: Sequence[GroundTruth],
    found: Sequence[Found],
    thresholds: Sequence[float] | np.ndarray = (HIT_IOU,),
    overlaps_of: Overlaps = _coco_overlaps,
) -> np.ndarray:
    """Match each image's detections greedily, best first, to the closest box that is still free, as COCO does.

    The matching is done separately for each of the IoU `thresholds`.

    Returns:
        int32 (thresholds, detections of all images): the index of the matched box within its image, or FALSE_POSITIVE
        or IGNORED.
    """
    min_overlaps = np.asarray(thresholds)[:, None]
    detections, boxes, overlaps, images = _candidate_pairs(truth, found, overlaps_of, min_overlaps.min())
    ignored = np.concatenate([image.ignored for image in truth])
    index_in_image = np.concatenate([np.arange(len(image.boxes)) for image in truth])
    matches = np.full((len(min_overlaps), sum(len(image.boxes) for image in found)), FALSE_POSITIVE, np.int32)
    is_free = np.ones((len(min_overlaps), len(ignored)), bool)

    # Detections compete only within their image, so one round matches the Nth candidate detection of every image.
    # A detection prefers boxes that are not ignored, then the higher overlap, then the later box.
    _, first_pair, detection_of_pair = np.unique(detections, return_index=True, return_inverse=True)
    rounds = rank_in_group(images[first_pair])[detection_of_pair]
    order = np.lexsort((-boxes, -overlaps, ignored[boxes], detections, rounds))
    for pairs in np.split(order, np.flatnonzero(np.diff(rounds[order])) + 1):
        rows, places = np.nonzero((overlaps[pairs] >= min_overlaps) & is_free[:, boxes[pairs]])
        _, closest = np.unique(rows * matches.shape[1] + detections[pairs][places], return_index=True)
        row, pair = rows[closest], pairs[places[closest]]
        is_ignored = ignored[boxes[pair]]
        matches[row, detections[pair]] = np.where(is_ignored, IGNORED, index_in_image[boxes[pair]])
        is_free[row, boxes[pair]] = is_ignored  # an ignored box can match any number of detections
    return matches


def by_image(values: np.ndarray, found: Sequence[Found]) -> list[np.ndarray]:
    """Split an array over all images' detections into one for each image."""
    return np.split(values, np.cumsum([len(image.scores) for image in found])[:-1])


def _voc_average_precisions(hits: np.ndarray, boxes: int) -> tuple[float, float]:
    """Return one class's 11-point AP and its AP by area. `hits` (detections,) marks the true positives, best first."""
    hits_so_far = np.cumsum(hits)
    precision = np.maximum.accumulate((hits_so_far / np.arange(1, len(hits) + 1))[::-1])[::-1]
    at_tenths = np.append(precision, 0)[np.searchsorted(10 * hits_so_far, boxes * np.arange(11))]
    return float(at_tenths.mean()), float(precision[hits].sum() / boxes)


def devkit_scores(truth: Sequence[GroundTruth], found: Sequence[Found]) -> dict[str, float]:
    """Compute the Pascal VOC devkit's mAP at IoU 0.5, under the two names in VOC_FIGURES. It is -1 without a box."""
    (matches,) = match_detections(truth, found, overlaps_of=_devkit_overlaps)
    hits, counted = matches >= 0, matches != IGNORED
    scores = np.concatenate([image.scores for image in found])
    labels = np.concatenate([image.labels for image in found])
    order = np.lexsort((-scores, labels))
    order = order[counted[order]]
    hits, labels = hits[order], labels[order]
    classes, counts = np.unique(np.concatenate([image.labels[~image.ignored] for image in truth]), return_counts=True)
    starts, ends = np.searchsorted(labels, classes), np.searchsorted(labels, classes, side="right")
    by_class = [_voc_average_precisions(hits[start:end], boxes) for start, end, boxes in zip(starts, ends, counts)]
    return dict(zip(VOC_FIGURES, np.mean(by_class, axis=0).tolist() if by_class else (-1.0, -1.0)))
