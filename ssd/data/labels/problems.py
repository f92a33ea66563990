"""A record of what was repaired, left out or noted while a data set was read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import Literal, NamedTuple

from ssd.errors import UserError

# What was done about a problem. "noted" is a warning only: the data is used as it was read.
Outcome = Literal["left out", "repaired", "noted"]
NAMED_IN_LOG = 5  # how many of a problem's places its log line lists
# Data is refused if its unusable items exceed both this count and this share.
TOLERATED_LOSSES = 2
TOLERATED_SHARE = 0.25


def too_many(count: int, total: int) -> bool:
    """Return whether `count` unusable items out of `total` are too many to leave out.

    Any data set has a few unusable items, but many of them suggest that it is being misread.
    """
    return count > 0 and (count == total or (count > TOLERATED_LOSSES and count > TOLERATED_SHARE * total))


def class_ids_are_shifted(listed: Set[int], used: Set[int]) -> bool:
    """Return whether the boxes' class ids (`used`) start at 0 and the `listed` ones at 1, or the reverse.

    Every box would then get the name of a neighbouring class.
    """
    first, last = min(listed, default=-1), max(listed, default=-1)
    if first == 0:
        return last + 1 in used and first not in used
    return first == 1 and 0 in used and last not in used


class Problem(NamedTuple):
    """One kind of problem in a data set, with what was done about it. `str()` gives its line for the log."""

    outcome: Outcome
    what: str  # a plural phrase, such as "boxes with swapped corners"
    places: list[str]  # an image, file or name for each occurrence

    def __str__(self) -> str:
        distinct = list(dict.fromkeys(self.places))
        more = f" and {len(distinct) - NAMED_IN_LOG:,} more" if len(distinct) > NAMED_IN_LOG else ""
        outcome = "" if self.outcome == "noted" else f", {self.outcome}"
        return f"{self.what} ({len(self.places):,}){outcome}: {', '.join(distinct[:NAMED_IN_LOG])}{more}"


class Problems:
    """A collector of the problems found while reading, which groups them by outcome and description."""

    def __init__(self) -> None:
        self._places: dict[tuple[Outcome, str], list[str]] = defaultdict(list)
        self.hints: dict[str, None] = {}  # an ordered set of likely causes, appended if the data is refused

    def add(self, outcome: Outcome, what: str, places: str | Iterable[str]) -> None:
        """Record that the problem `what` occurs at one or more places. With no places, nothing is reported."""
        self._places[outcome, what] += [places] if isinstance(places, str) else places

    def found(self) -> list[Problem]:
        """Return the problems that occurred at least once, sorted by outcome and description."""
        return sorted(Problem(*kind, places) for kind, places in self._places.items() if places)

    def refuse_if_many(self, count: int, total: int, what: str, places: Sequence[str]) -> None:
        """Raise a UserError if `count` of `total` items are `too_many` to leave out.

        `what` completes the sentence "3 of 10 ...", and the first few `places` are shown as examples.
        """
        if too_many(count, total):
            raise UserError(
                f"{count:,} of {total:,} {what}: {'; '.join(places[:3])}. That is too many to leave out. Fix or "
                "export the data again; --images names the images' folder, and --format the labels' format."
                + "".join(f" {hint}" for hint in self.hints)
            )
