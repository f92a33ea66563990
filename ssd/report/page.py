"""report.html: a self-contained page without JavaScript."""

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

PICTURE_SIDE = 480
SHOWN_WIDTH = 320  # about that of a picture on the page; its boxes and labels are laid out at this width
LETTER_WIDTH = 0.56  # in font sizes. The browser's font is unknown, so the page stretches each label to fit.


@dataclass(frozen=True)
class Picture:
    """An embedded image. Its marks are in pixels of `size`, even if the embedded JPEG is smaller."""

    url: str
    size: tuple[int, int]
    marks: list[Mark]
    caption: str = ""
    highlights_first: bool = False  # of its marks

    @classmethod
    def of(cls, image: Image.Image, size: tuple[int, int], marks: list[Mark], caption: str = "") -> "Picture":
        scale, buffer = min(PICTURE_SIDE / max(image.size), 1), io.BytesIO()
        width, height = (max(round(side * scale), 1) for side in image.size)
        small = image.resize((width, height), reducing_gap=2)
        small.save(buffer, "JPEG", quality=75, exif=b"")
        return cls("data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode(), size, marks, caption)

    def layout(self) -> tuple[tuple[int, int], list[Mark], list[Tag]]:
        """The size, the marks and their labels as the page shows them."""
        from rich.cells import cell_len

        scale = SHOWN_WIDTH / self.size[0]
        size = SHOWN_WIDTH, max(round(self.size[1] * scale), 1)
        marks = visible_marks([mark._replace(box=[scale * x for x in mark.box]) for mark in self.marks], size)
        return (
            size,
            marks,
            place_tags(marks, size, SMALLEST_FONT, lambda text, font: LETTER_WIDTH * font * cell_len(text)),
        )


@dataclass(frozen=True)
class ClassRow:
    name: str
    boxes: int
    ap: float
    ap50: float
    precision: np.ndarray  # at the 101 recall levels 0, 0.01, ..., 1
    operating_point: Mapping[str, float] | None  # None if the model never gets the class right


@dataclass(frozen=True)
class LabelErrorGroup:
    heading: str
    count: int
    pictures: list[Picture]
    rows: list[dict[str, Any]]  # the first of those in label_errors.json


class ErrorKind(NamedTuple):
    """One class's errors of one kind."""

    name: str
    lost_ap: float
    number: int  # at the score threshold
    pictures: list[Picture]  # of some of them


@dataclass(frozen=True)
class EvaluationView:
    figures: Mapping[str, float]
    digits: int  # that the scores support
    caveats: list[str]
    classes: list[ClassRow]
    operating_point: Mapping[str, float]  # threshold, f1, precision, recall
    confusion_names: list[str]  # the last is "nothing"
    confusion: np.ndarray
    classes_not_shown: int
    best: list[tuple[Picture, Picture]]  # truth, prediction
    worst: list[tuple[Picture, Picture]]
    label_errors: list[LabelErrorGroup]
    errors: dict[str, list[ErrorKind]]  # by class


@dataclass(frozen=True)
class DataView:
    splits: list[str]
    class_counts: dict[str, list[int]]  # a count for each split
    size_chart: str
    findings: list[str]
    problems: Sequence[tuple[str, str, list[str]]]
    samples: list[Picture] = field(default_factory=list)


class Cell(NamedTuple):
    text: str
    is_best: bool = False


@dataclass(frozen=True)
class ComparisonView:
    """Each table's rows have a cell for each run."""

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
    """`rows` are a training's log. The `parts` are the sections that report.html can show."""
    absent = dict.fromkeys(("evaluation", "data", "comparison", "batch", "seconds", "advice", "failure"))
    return _template().render(absent | parts, title=title, facts=facts, charts=plots.curves(rows))
