"""A record of what was repaired, left out or noted while a data set was read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import Literal, NamedTuple

from ssd.errors import UserError

Outcome = Literal["left out", "repaired", "noted"]
NAMED_IN_LOG = 5
TOLERATED_LOSSES = 2
TOLERATED_SHARE = 0.25


def too_many(count: int, total: int) -> bool:
    """Any data set has a few unusable items. Many of them suggest that it is being misread."""
    return count > 0 and (count == total or (count > TOLERATED_LOSSES and count > TOLERATED_SHARE * total))


def counts_from_another_number(listed: Set[int], used: Set[int]) -> bool:
    """Whether the boxes count their classes from 0 and the list from 1, or the reverse. Every name would be wrong."""
    first, last = min(listed, default=-1), max(listed, default=-1)
    if first == 0:
        return last + 1 in used and first not in used
    return first == 1 and 0 in used and last not in used


class Problem(NamedTuple):
    outcome: Outcome
    what: str
    places: list[str]

    def __str__(self) -> str:
        distinct = list(dict.fromkeys(self.places))
        more = f" and {len(distinct) - NAMED_IN_LOG:,} more" if len(distinct) > NAMED_IN_LOG else ""
        outcome = "" if self.outcome == "noted" else f", {self.outcome}"
        return f"{self.what} ({len(self.places):,}){outcome}: {', '.join(distinct[:NAMED_IN_LOG])}{more}"


class Problems:
    def __init__(self) -> None:
        self._places: dict[tuple[Outcome, str], list[str]] = defaultdict(list)
        self.hints: dict[str, None] = {}  # sentences on what may have caused many losses

    def add(self, outcome: Outcome, what: str, places: str | Iterable[str]) -> None:
        self._places[outcome, what] += [places] if isinstance(places, str) else places

    def found(self) -> list[Problem]:
        return sorted(Problem(*kind, places) for kind, places in self._places.items() if places)

    def refuse_if_many(self, count: int, total: int, what: str, places: Sequence[str]) -> None:
        if too_many(count, total):
            raise UserError(
                f"{count:,} of {total:,} {what}: {'; '.join(places[:3])}. That is too many to leave out. Mend or "
                "export the data again; --images names the images' folder, and --format the labels' format."
                + "".join(f" {hint}" for hint in self.hints)
            )
