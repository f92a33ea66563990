"""From which score a detection counts: what a model was validated at, and what its user asks for instead."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from ssd.boxes import Found
from ssd.errors import UserError

USUAL_THRESHOLD = 0.3  # for a model that stores none
PER_CLASS = "per-class"
# One score for all classes, a score by class name, each class's own validated one, or the model's default.
Threshold = float | Mapping[str, float] | Literal["per-class"] | None


def _score(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise UserError(f"{what} can't be {reprlib.repr(value)}. Give a number from 0 to 1.")
    return float(value)


@dataclass(frozen=True)
class Validated:
    """The score thresholds with the best F1 on a model's validation images. A model may have none."""

    overall: float | None = None
    by_class: Mapping[str, float] = field(default_factory=dict)  # a class that was never found has none
    usual: float = USUAL_THRESHOLD  # for its kind of model; it stands in for `overall`

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> "Validated":
        """From an export's. With an F1 of 0 nothing was found, and the threshold means nothing."""
        overall = metadata.get("F1_threshold") if metadata.get("F1") else None
        return cls(overall, dict(metadata.get("class_thresholds", {})))


def _known(name: object, classes: Sequence[str]) -> str:
    if isinstance(name, str) and name in classes:
        return name
    close = difflib.get_close_matches(str(name), classes, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Give one of its names, such as {classes[0]!r}."
    raise UserError(f"The model has no class {name!r}. {hint}")


class ScoreFilter:
    """Keeps the detections that reach their class's threshold. With `only`, it drops every other class.

    A class that a mapping leaves out gets the model's default.
    """

    def __init__(
        self, classes: Sequence[str], validated: Validated, wanted: Threshold = None, only: Iterable[str] | None = None
    ) -> None:
        self.default = validated.usual if validated.overall is None else validated.overall
        self._reason = (
            "the usual threshold, since the model stores none of its own"
            if validated.overall is None
            else "which gave the best F1 in validation"
        )
        self._by_class: Mapping[str, float] = {}
        if isinstance(wanted, Mapping):
            self._by_class = {
                _known(name, classes): _score(value, f"The threshold of {name}") for name, value in wanted.items()
            }
        elif isinstance(wanted, str) and wanted == PER_CLASS:
            if not validated.by_class:
                raise UserError(
                    "The model stores no thresholds by class. Give them by name; the report of --mode evaluation "
                    "suggests one for each class."
                )
            self._by_class = validated.by_class
        elif wanted is not None:
            self.default, self._reason = _score(wanted, "The score threshold"), ""

        kept = set(classes) if only is None else {_known(name, classes) for name in only}
        self.thresholds = {name: self._by_class.get(name, self.default) for name in classes if name in kept}
        # In the scores' own precision, so that the detection which set a validated threshold reaches it.
        self._by_label = np.array([np.inf, *(self.thresholds.get(name, np.inf) for name in classes)], np.float32)

    @property
    def lowest(self) -> float:
        return min(self.thresholds.values(), default=1.0)

    def threshold_of(self, labels: np.ndarray) -> np.ndarray:
        """It is infinite for a class that is left out."""
        return self._by_label[labels]

    def __call__(self, found: Found) -> Found:
        return found.rows(found.scores >= self.threshold_of(found.labels))

    def describe(self) -> str:
        """Fits after "detections with"."""
        own = [f"{name} {value:.3g}" for name, value in self.thresholds.items() if name in self._by_class]
        if not own:
            return ", ".join(filter(None, [f"a score of {self.default:.3g} or more", self._reason]))
        others = [f"otherwise {self.default:.3g}"] if len(own) < len(self.thresholds) else []
        return f"at least their class's score ({', '.join(own + others)})"
