"""Score thresholds: those from a model's validation, those that a user asks for, and filtering by them."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from ssd.arrays import concatenated_ranges
from ssd.boxes import Found, iou
from ssd.errors import UserError
from ssd.spec import USUAL_THRESHOLD, ModelSpec

DUPLICATE_IOU = 0.85  # boxes of two classes with a higher IoU are one object; a rider and a bicycle have a lower one
PER_CLASS = "per-class"
# One score for all classes, a score by class name, each class's own validated one, or the model's default.
Threshold = float | Mapping[str, float] | Literal["per-class"] | None


def _checked_score(value: Any, what: str) -> float:
    """Return `value` as a float, or raise a UserError about `what` if it is not a number from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise UserError(f"{what} can't be {reprlib.repr(value)}. Give a number from 0 to 1.")
    return float(value)


@dataclass(frozen=True)
class ValidatedThresholds:
    """The score thresholds that `evaluate.diagnosis.choose_threshold` gave in validation. A model may have none."""

    overall: float | None = None
    by_class: Mapping[str, float] = field(default_factory=dict)  # a class that was never found has none
    usual: float = USUAL_THRESHOLD  # the default for this kind of model, used if `overall` is None
    # Each class of --keep-classes has the threshold of the detector that it comes from, in place of `overall`.
    kept: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], spec: ModelSpec) -> "ValidatedThresholds":
        """Read the thresholds from an export's metadata.

        With an F1 of 0 nothing was found, so the overall threshold means nothing and is left out.
        """
        overall = metadata.get("F1_threshold") if metadata.get("F1") else None
        return cls(overall, dict(metadata.get("class_thresholds", {})), kept=dict(spec.kept_thresholds))


def _checked_class(name: object, classes: Sequence[str]) -> str:
    """Return `name` if it is one of the classes. Otherwise raise a UserError that suggests one."""
    if isinstance(name, str) and name in classes:
        return name
    close = difflib.get_close_matches(str(name), classes, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Give one of its names, such as {classes[0]!r}."
    raise UserError(f"The model has no class {name!r}. {hint}")


def _cross_class_duplicates(found: Found, groups: np.ndarray) -> np.ndarray:
    """Return a mask (n,) of the detections that class-agnostic NMS at `DUPLICATE_IOU` removes.

    Such a detection has almost the box of an earlier one of another class, which is not itself removed. Only
    detections with the same value in `groups` (n,) are compared.
    """
    # Duplicates begin at almost the same x, so only near neighbours in that order are compared.
    by_x = np.argsort(found.boxes[:, 0])
    left, right = found.boxes[by_x, 0], found.boxes[by_x, 2]
    following = np.arange(1, len(by_x) + 1)
    furthest_left = left + (1 - DUPLICATE_IOU) * (right - left)
    counts = np.maximum(np.searchsorted(left, furthest_left, side="right") - following, 0)
    one = np.repeat(by_x, counts)
    other = by_x[concatenated_ranges(following, counts)]
    overlaps = iou(found.boxes[one], found.boxes[other])
    are_duplicates = (found.labels[one] != found.labels[other]) & (overlaps > DUPLICATE_IOU)
    are_duplicates &= groups[one] == groups[other]
    is_marked = np.zeros(len(by_x), bool)
    for earlier, later in sorted(map(sorted, zip(one[are_duplicates].tolist(), other[are_duplicates].tolist()))):
        is_marked[later] |= not is_marked[earlier]
    return is_marked


class ScoreFilter:
    """Keeps the detections that reach their class's threshold. With `only`, it drops every other class.

    A class that a mapping leaves out gets the model's default. With `agnostic`, two classes on almost the same box
    count as one object.
    """

    def __init__(
        self,
        classes: Sequence[str],
        validated: ValidatedThresholds,
        wanted: Threshold = None,
        only: Iterable[str] | None = None,
        agnostic: bool = False,
    ) -> None:
        self._agnostic = agnostic
        self.default = validated.usual if validated.overall is None else validated.overall
        self._reason = (
            "the usual threshold, since the model stores none of its own"
            if validated.overall is None
            else "which was chosen for its F1 in validation"
        )
        self._by_class = dict(validated.kept)
        if isinstance(wanted, Mapping):
            self._by_class |= {
                _checked_class(name, classes): _checked_score(value, f"The threshold of {name}")
                for name, value in wanted.items()
            }
        elif isinstance(wanted, str) and wanted == PER_CLASS:
            if not validated.by_class:
                raise UserError(
                    "The model stores no thresholds by class. Give them by name; the report of --mode evaluation "
                    "suggests one for each class."
                )
            self._by_class |= validated.by_class
        elif wanted is not None:
            self.default = _checked_score(wanted, "The score threshold")
            self._reason = ""
            self._by_class = {}

        kept = set(classes) if only is None else {_checked_class(name, classes) for name in only}
        self.thresholds = {name: self._by_class.get(name, self.default) for name in classes if name in kept}
        self._is_from_kept_detector = np.array([False, *(name in validated.kept for name in classes)])
        self._is_kept = np.array([False, *(name in kept for name in classes)])
        # In the scores' own precision, so that a detection with exactly the threshold's score reaches it.
        self._by_label = np.array([np.inf, *(self._by_class.get(name, self.default) for name in classes)], np.float32)

    @property
    def lowest(self) -> float:
        """The lowest score at which a detection can be returned."""
        return min(self.thresholds.values(), default=1.0)

    def threshold_of(self, labels: np.ndarray) -> np.ndarray:
        """Return the float32 threshold of each of these labels, which are counted from 1."""
        return self._by_label[labels]

    def listed(self, found: Found) -> Found:
        """Keep the detections of the wanted classes at any score, with one class for each object."""
        if self._agnostic and len(found.scores) > 1:
            # A class that misses its own threshold must not hide one that reaches its.
            order = np.argsort(found.scores < self.threshold_of(found.labels), kind="stable")
            # The trained detector has never seen a kept class's objects, so neither detector may overrule the other.
            is_duplicate = _cross_class_duplicates(found.rows(order), self._is_from_kept_detector[found.labels[order]])
            found = found.rows(np.sort(order[~is_duplicate]))
        return found.rows(self._is_kept[found.labels])

    def above_threshold(self, found: Found) -> Found:
        """Keep the detections that reach their class's threshold."""
        return found.rows(found.scores >= self.threshold_of(found.labels))

    def __call__(self, found: Found) -> Found:
        """Keep the detections of the wanted classes that reach their thresholds."""
        return self.listed(self.above_threshold(found))

    def describe(self) -> str:
        """Describe the thresholds in a phrase that fits after "detections with"."""
        per_class = [f"{name} {value:.3g}" for name, value in self.thresholds.items() if name in self._by_class]
        if not per_class:
            return ", ".join(filter(None, [f"a score of {self.default:.3g} or more", self._reason]))
        others = [f"otherwise {self.default:.3g}"] if len(per_class) < len(self.thresholds) else []
        return f"at least their class's score ({', '.join(per_class + others)})"
