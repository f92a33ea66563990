"""The tables and charts of the compare command's report. It does not import torch."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ssd.console import decimals_for, duration, figure, map_text
from ssd.evaluate.comparison import Verdict, describe_data, differing_settings
from ssd.evaluate.uncertainty import BOUNDS
from ssd.report.page import Cell, ComparisonView
from ssd.report.plots import Line, line_chart, line_colour
from ssd.settings.validation import flag_name
from ssd.spec import size_text
from ssd.storage.summary import Row, RunRecord

Table = dict[str, list[Cell]]  # by row heading, a cell for each run
_STEP_CURVES = {"Loss": "loss", "Box loss": "box_loss", "Class loss": "class_loss", "Learning rate": "lr"}
_EVALUATION_CURVES = {"mAP": "mAP", "AP50": "AP50", "Validation loss": "val_loss"}


def _epochs_done(steps: Sequence[Row]) -> list[float]:
    """Return the fractional number of epochs done at each logged step.

    Runs with different batch sizes can share this axis, whereas their step numbers are not comparable.
    """
    places = [(row["iteration"], row["epoch"]) for row in steps]
    # The log does not hold the number of steps in an epoch, but each of its rows bounds that from both sides.
    least = max(((step + 1) / (epoch + 1) for step, epoch in places), default=1)
    most = min((step / epoch for step, epoch in places if epoch), default=least)
    return [min(max(2 * step / (least + most), epoch), epoch + 1) for step, epoch in places]


def _charts(runs: Sequence[RunRecord]) -> dict[str, str]:
    """Draw a chart for each logged value, with a line for each training run. Return data URLs by title."""
    trainings = [(index, run) for index, run in enumerate(runs) if run.settings.mode == "training"]
    evaluations = [(index, [row["epoch"] + 1 for row in run.evaluations], run.evaluations) for index, run in trainings]
    steps = [(index, _epochs_done(run.steps), run.steps) for index, run in trainings]
    charts = {}
    for curves, series in ((_EVALUATION_CURVES, evaluations), (_STEP_CURVES, steps)):
        for title, key in curves.items():
            lines = []
            for index, epochs, rows in series:
                if points := [(x, row[key]) for x, row in zip(epochs, rows) if key in row]:
                    lines.append(Line(f"run {index + 1}", [x for x, _ in points], [y for _, y in points], index))
            if lines:
                charts[title] = line_chart(lines, "epochs done")
    return charts


def _table(runs: Sequence[RunRecord], rows: Mapping[str, Callable[[RunRecord], object]]) -> Table:
    """Build a table from a function for each row, which gives a run's cell. A row without any value is left out."""
    table = {name: [Cell(str(text_of(run) or "")) for run in runs] for name, text_of in rows.items()}
    return {name: cells for name, cells in table.items() if any(cell.text for cell in cells)}


def _progress_text(run: RunRecord) -> str:
    if run.settings.mode == "evaluation":
        return f"evaluation of {run.settings.checkpoint}"
    reached = f"epoch {run.steps[-1]['epoch']}" if run.steps else "its start"
    return f"training, {run.status}" + (f", at {reached} of {run.settings.epochs}" if run.status != "finished" else "")


def _model_text(run: RunRecord) -> str:
    s = run.settings
    return f"{s.backbone}{'' if s.neck == 'extras' else f' + {s.neck}'} at {size_text(s.image_size)} px"


def _best_epoch_text(run: RunRecord) -> str | None:
    best = run.summary.best
    return f"epoch {best.epoch}, by {best.metric}" if best and best.value is not None else None


def _hardware_text(run: RunRecord) -> str | None:
    summary = run.summary
    name = summary.environment.get("gpu") or summary.environment.get("cpu") or summary.device
    return summary.device and f"{summary.world_size or 1} x {name}, {summary.precision}"


def _speed_text(run: RunRecord, mode: str) -> str | None:
    rate = run.summary.images_per_second
    return f"{rate:,.1f} images/s" if rate and run.settings.mode == mode else None


def _scaled(value: float | None, unit: float, name: str) -> str | None:
    return f"{value / unit:,.1f} {name}" if value else None


def _score_table(runs: Sequence[RunRecord], by_run: Sequence[Mapping[str, float | None]]) -> Table:
    """Build a table from each run's scores by name. A score of -1 could not be computed, and is shown as "-"."""
    digits = min(decimals_for(run.metrics) for run in runs)
    table = {}
    for name in dict.fromkeys(name for scores in by_run for name in scores):
        values = [-1 if (value := scores.get(name)) is None else value for scores in by_run]
        if max(values) != -1:
            table[name] = [Cell(figure(value, digits)) for value in values]
    return table


def _setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def comparison_view(
    runs: Sequence[RunRecord], verdict: Verdict, warnings: list[str], notes: list[str]
) -> ComparisonView:
    """Collect all that the comparison's report shows."""
    overview = _table(runs, {
        "Folder": lambda run: run.name,
        "Kind": _progress_text,
        "Model": _model_text,
        "Scored on": lambda run: run.metrics and describe_data(run),
        "best.pt": _best_epoch_text,
    })  # fmt: skip
    overview["mAP"] = [Cell(map_text(run.metrics) if run.metrics else "", run.name == verdict.winner) for run in runs]
    speed_and_size = _table(runs, {
        "Training speed": lambda run: _speed_text(run, "training"),
        "Evaluation speed": lambda run: _speed_text(run, "evaluation"),
        "Time (h:mm:ss)": lambda run: run.summary.seconds and duration(run.summary.seconds),
        "Hardware": _hardware_text,
        "Peak memory": lambda run: _scaled(run.summary.peak_memory_bytes, 1e9, "GB"),
        "Parameters": lambda run: _scaled(run.summary.parameters, 1e6, "million"),
        "Model's file": lambda run: _scaled(run.model_bytes, 1e6, "MB"),
    })  # fmt: skip
    settings = {
        flag_name(name): [Cell(_setting_text(values[run.name]) if run.name in values else "") for run in runs]
        for name, values in differing_settings(runs).items()
    }
    metrics = _score_table(runs, [run.metrics for run in runs])
    return ComparisonView(
        [(run.name, line_colour(index)) for index, run in enumerate(runs)],
        verdict.reason,
        warnings,
        notes,
        overview,
        settings,
        _charts(runs),
        {name: cells for name, cells in metrics.items() if not name.endswith(("epoch", *BOUNDS))},
        _score_table(runs, [run.summary.class_AP for run in runs]),
        speed_and_size,
    )
