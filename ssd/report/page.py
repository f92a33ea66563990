"""Rendering report.html, a self-contained page without JavaScript, and the classes that hold its content."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from ssd.console import duration, figure
from ssd.predict.drawing import SMALLEST_FONT, Mark, Tag, class_colour, place_tags, visible_marks
from ssd.report import plots

if TYPE_CHECKING:
    from jinja2 import Template

PICTURE_SIDE = 480  # the longest side of an embedded JPEG, in pixels
SHOWN_WIDTH = 320  # about that of a picture on the page; its boxes and labels are laid out at this width
LETTER_WIDTH = 0.56  # in font sizes. The browser's font is unknown, so the page stretches each label to fit.


@dataclass(frozen=True)
class Picture:
    """An image embedded as a data URL, with the boxes to draw over it.

    The marks' boxes are x1, y1, x2, y2 in pixels of `size` (width, height), even if the embedded JPEG is smaller.
    """

    url: str
    size: tuple[int, int]
    marks: list[Mark]
    caption: str = ""
    highlights_first: bool = False  # whether the first mark stands out from the others

    @classmethod
    def of(cls, image: Image.Image, size: tuple[int, int], marks: list[Mark], caption: str = "") -> "Picture":
        """Shrink `image` to at most PICTURE_SIDE, and embed it as a JPEG."""
        scale = min(PICTURE_SIDE / max(image.size), 1)
        width, height = (max(round(side * scale), 1) for side in image.size)
        small = image.resize((width, height), reducing_gap=2)
        buffer = io.BytesIO()
        small.save(buffer, "JPEG", quality=75, exif=b"")
        return cls("data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode(), size, marks, caption)

    def layout(self) -> tuple[tuple[int, int], list[Mark], list[Tag]]:
        """Return the size, the visible marks and their placed labels, all scaled to a width of SHOWN_WIDTH."""
        from rich.cells import cell_len

        scale = SHOWN_WIDTH / self.size[0]
        size = SHOWN_WIDTH, max(round(self.size[1] * scale), 1)
        marks = visible_marks([mark._replace(box=[scale * x for x in mark.box]) for mark in self.marks], size)
        tags = place_tags(marks, size, SMALLEST_FONT, lambda text, font: LETTER_WIDTH * font * cell_len(text))
        return size, marks, tags


@dataclass(frozen=True)
class ClassRow:
    """One class's row in the table of scores."""

    name: str
    boxes: int
    ap: float
    ap50: float
    precision: np.ndarray  # at the 101 recall levels 0, 0.01, ..., 1
    operating_point: Mapping[str, float] | None  # None if the model never gets the class right


@dataclass(frozen=True)
class LabelErrorGroup:
    """The likely label errors of one kind. `count` is their total, and only some have a picture or a row."""

    heading: str
    count: int
    pictures: list[Picture]
    rows: list[dict[str, Any]]  # the first of those in label_errors.json


class ErrorKind(NamedTuple):
    """One class's errors of one kind."""

    name: str
    lost_ap: float
    number: int  # how many there are at the score threshold
    pictures: list[Picture]  # of some of them


@dataclass(frozen=True)
class EvaluationView:
    """The content of a report's section on a model's scores and errors."""

    figures: Mapping[str, float]
    digits: int  # the number of decimals that the scores support
    caveats: list[str]
    classes: list[ClassRow]
    operating_point: Mapping[str, float]  # threshold, f1, precision, recall
    confusion_names: list[str]  # the last is "nothing"
    confusion: np.ndarray  # counts by true and predicted class, both in the order of `confusion_names`
    classes_not_shown: int  # how many classes share one row and column of `confusion`
    best: list[tuple[Picture, Picture]]  # truth, prediction
    worst: list[tuple[Picture, Picture]]
    label_errors: list[LabelErrorGroup]
    errors: dict[str, list[ErrorKind]]  # by class


@dataclass(frozen=True)
class DataView:
    """The content of the data check's report."""

    splits: list[str]
    class_counts: dict[str, list[int]]  # a count for each split
    size_chart: str  # a data URL
    findings: list[str]
    problems: Sequence[tuple[str, str, list[str]]]
    samples: list[Picture] = field(default_factory=list)


class Cell(NamedTuple):
    """One run's value in a table of the comparison."""

    text: str
    is_best: bool = False


@dataclass(frozen=True)
class ComparisonView:
    """The content of the comparison's report. Each table maps a row's heading to a cell for each run."""

    runs: list[tuple[str, str]]  # folder, colour
    verdict: str
    warnings: list[str]
    notes: list[str]
    overview: dict[str, list[Cell]]
    settings: dict[str, list[Cell]]
    charts: dict[str, str]
    metrics: dict[str, list[Cell]]
    class_ap: dict[str, list[Cell]]
    speed_and_size: dict[str, list[Cell]]


@cache
def _template() -> "Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ssd.report"), autoescape=True, undefined=jinja2.StrictUndefined,
        trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    environment.filters.update(figure=figure, duration=duration, colour=class_colour)
    return environment.get_template("report.html")


def render_page(title: str, facts: Mapping[str, Any], rows: Sequence[Mapping[str, Any]] = (), **parts: object) -> str:
    """Return the HTML of a report.

    Args:
        title: The page's heading.
        facts: The names and values that are listed at its top.
        rows: The rows of a training's log, which are drawn as charts.
        **parts: The sections to show: `evaluation`, `data`, `comparison`, `batch`, `seconds`, `advice` or `failure`.
    """
    absent = dict.fromkeys(("evaluation", "data", "comparison", "batch", "seconds", "advice", "failure"))
    return _template().render(absent | parts, title=title, facts=facts, charts=plots.curves(rows))
