"""Recording a training run: the logs, the progress bar, the report and the callbacks' events."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ssd.console import TrainingBar, headline, take_transcript
from ssd.data.catalog import Catalog
from ssd.data.loading.loader import Batch
from ssd.errors import NON_FINITE_OUTPUTS, brief
from ssd.evaluate.evaluator import Outcome
from ssd.model.losses import Losses
from ssd.optim.schedules import StepValues
from ssd.report.advice import Training, advice
from ssd.report.page import Picture, render_page
from ssd.report.run_pages import batch_pictures, evaluation_view, run_facts, score_summary, write_resamples
from ssd.settings.migrations import stored_form
from ssd.settings.resolution import with_time_plan
from ssd.settings.schema import Settings
from ssd.storage.checkpoint import Progress
from ssd.storage.logs import DLLog, MetricsLog, TextLog
from ssd.storage.run_folder import BEST, LAST, RunFolder
from ssd.storage.summary import Best, Summary
from ssd.train.callbacks import Callback, Event, listens, notify
from ssd.train.state import TrainState
from ssd.train.trackers import start_trackers

log = logging.getLogger(__name__)
REPORT_PERIOD = 60.0
STEPS_TO_FIND_THE_SCALE = 16  # fp16's loss scale starts at 2**16, and halves with each step that it skips
# Of the final loss over the first step's. Until BatchNorm's statistics have caught up, their lag alone can give 40,000.
DIVERGED_RISE, DIVERGED_RISE_AT_FIRST = 1e3, 1e6
STEPS_FOR_STATISTICS = 30


def failure_of(outcome: Outcome | None, rows: Sequence[Mapping[str, float]], state: TrainState, steps: int) -> str:
    """Why a run that reached its end has no usable model, if it has none. `rows` are those of its log."""
    skipped = int(state.skipped_steps)
    if skipped - (STEPS_TO_FIND_THE_SCALE if state.scales_loss else 0) > steps / 2:
        return (
            f"{skipped:,} of the run's {steps:,} steps were skipped, because their gradients were not finite. Train "
            "again with a lower --learning-rate, with --warmup or --clip-grad-norm, or with --precision fp32."
        )
    if outcome and not outcome.is_finite:
        return NON_FINITE_OUTPUTS
    losses = [loss for row in rows if (loss := row.get("loss")) and math.isfinite(loss)]
    if not losses:
        return ""
    kind, final = ("validation", outcome.metrics["val_loss"]) if outcome else ("training", losses[-1])
    rise = DIVERGED_RISE if steps >= STEPS_FOR_STATISTICS or not outcome else DIVERGED_RISE_AT_FIRST
    if final > rise * max(losses[0], 1):
        return (
            f"The run has diverged: its {kind} loss ends at {final:.3g}, and the first step's loss was "
            f"{losses[0]:.3g}. Train again with a lower --learning-rate, or with --warmup or --clip-grad-norm."
        )
    return ""


class Recorder:
    """The recorder of every rank but the first. It records nothing."""

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return batches

    def watches_checkpoints(self) -> bool:
        return False

    def spent(self, phase: str) -> None: ...
    def epoch_starts(self) -> None: ...
    def step_starts(self) -> None: ...
    def step_ends(self, losses: Losses, values: StepValues, last_step: int) -> None: ...
    def evaluation_starts(self) -> None: ...
    def evaluated(self, outcome: Outcome) -> None: ...
    def keep_outcome(self, outcome: Outcome) -> None: ...
    def keep_best(self, outcome: Outcome) -> None: ...
    def saving_starts(self) -> None: ...
    def saved(self, names: list[str], succeeded: bool) -> None: ...
    def epoch_ends(self) -> None: ...
    def run_ends(self, status: str) -> None: ...


@dataclass
class FirstRankRecorder(Recorder):
    settings: Settings
    folder: RunFolder
    state: TrainState
    training_images: Catalog
    progress: Progress
    global_batch: int
    callbacks: list[Callback]
    bar: TrainingBar
    outcome: Outcome | None = None  # of the latest evaluation
    best: Outcome | None = None  # of best.pt, which the summary and the report are about
    failure: str = ""
    advice: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("data", "steps", "evaluation", "saving"), 0.0)
    )

    def __post_init__(self) -> None:
        self.network, self.scored_file = self.state.network, BEST
        self._metrics = MetricsLog(self.folder, self.progress.epoch, self.progress.iteration)
        self._dllog = DLLog(self.settings.json_summary, stored_form(self.settings), append=self.progress.iteration > 0)
        self.callbacks = [*self.callbacks, *start_trackers(self.settings, self.folder, self.progress.iteration > 0)]
        self._text_log, self._recorded_plan = (
            TextLog(self.folder, self.progress.iteration > 0),
            self.settings.planned_steps,
        )
        self._status = "failed"  # unless the loop says otherwise
        self._began = self._epoch_began = self._phase_began = self._reported = time.perf_counter()
        self._epoch, self._first_iteration = self.progress.epoch, self.progress.iteration
        self._sample: list[Picture] = []
        self.report_path = self.folder.file("report.html")
        self._report_thread = ThreadPoolExecutor(1, "report")
        self._waiting_report: Future[None] | None = None
        self._reported_outcome: Outcome | None = None
        self.notify("on_run_start")

    def notify(self, hook: str, values: dict[str, Any] | None = None, path: Path | None = None) -> None:
        if self.callbacks:
            event = Event(self.folder.path, self.network, self._epoch, self.progress.iteration, values or {}, path)
            notify(self.callbacks, hook, event)

    def spent(self, phase: str) -> None:
        """Count the time since the last call towards this phase."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._phase_began
        self._phase_began = now

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the batches on, timing the wait for them, and keep the first as a picture for the report."""
        for batch in batches:
            self.spent("data")
            self._sample = self._sample or batch_pictures(batch, self.network.spec)
            yield batch
            self.spent("steps")

    def epoch_starts(self) -> None:
        self._epoch, self._epoch_began = self.progress.epoch, time.perf_counter()
        self.notify("on_epoch_start")

    def step_starts(self) -> None:
        self.notify("on_step_start")

    def step_ends(self, losses: Losses, values: StepValues, last_step: int) -> None:
        iteration, row = self.progress.iteration, {}
        logged = iteration % self.settings.log_interval == 0
        if logged or not losses.total.is_cuda or listens(self.callbacks, "on_step_end"):  # reading waits for a GPU
            loss, box_loss = losses.total.item(), losses.box.item()
            parts = {"loss": loss, "box_loss": box_loss, "class_loss": loss - box_loss}
            row = {"iteration": iteration, "epoch": self._epoch} | parts | vars(values)
        self.spent("steps")
        self.bar.advance(self._epoch, iteration, last_step, row.get("loss"), self.global_batch, logged)
        if logged:
            self._metrics.add(row)
            self._dllog.add([self._epoch, iteration], {"loss": row["loss"]})
            self._report(REPORT_PERIOD)
            self.write_log()
        self.notify("on_step_end", row)

    def evaluation_starts(self) -> None:
        self.notify("on_evaluation_start")

    def evaluated(self, outcome: Outcome) -> None:
        self.keep_outcome(outcome)
        row = {"epoch": self._epoch} | outcome.metrics
        sets = [name.rpartition("/")[0] for name in outcome.metrics if name.endswith("mAP")]
        scores = ", ".join(headline(outcome.metrics, name) for name in sets)
        log.info(f"Epoch {self._epoch}: {scores}, val_loss {outcome.metrics['val_loss']:.4g}")
        self._metrics.add(row)
        self._dllog.add([self._epoch], {"mAP": outcome.metrics["mAP"]})
        self.notify("on_evaluation_end", row)

    def keep_outcome(self, outcome: Outcome) -> None:
        """For the summary and the report, without a row in the logs."""
        self.outcome = outcome
        self.spent("evaluation")

    def keep_best(self, outcome: Outcome) -> None:
        self.best = outcome
        self.spent("evaluation")

    def watches_checkpoints(self) -> bool:
        return listens(self.callbacks, "on_checkpoint")

    def saving_starts(self) -> None:
        self._metrics.make_durable()
        if self.settings.time and self.progress.time_plan != self._recorded_plan:
            with suppress(OSError):  # the checkpoint's own write reports a full disk
                self.folder.write_config(with_time_plan(self.settings, self.progress.time_plan))
                self._recorded_plan = self.progress.time_plan

    def write_log(self) -> None:
        """Add the latest messages to log.txt."""
        self._text_log.add(take_transcript())

    def saved(self, names: list[str], succeeded: bool) -> None:
        if succeeded:
            for name in names:
                self.notify("on_checkpoint", path=self.folder.path / name)
        if len(names) > 1:
            self._dllog.add([self._epoch], {"model path": str(self.folder.path / names[-2])})

    def epoch_ends(self) -> None:
        self._dllog.add([self._epoch], {"time": time.perf_counter() - self._epoch_began})
        self._report(REPORT_PERIOD if self.outcome is self._reported_outcome else 0)
        self.notify("on_epoch_end")

    def run_ends(self, status: str) -> None:
        rows, progress = self._metrics.rows, self.progress
        if status == "finished":
            self.failure = failure_of(self.outcome, rows, self.state, progress.iteration)
            if self.outcome and not self.best:
                self.best = self.outcome
                self.scored_file = BEST if progress.is_at_best else LAST
            if self.best and self.best.main and not self.failure:
                self.advice = advice(self.best.main, Training(rows, self.training_images, self.settings))
        self._status = "failed" if self.failure else status

    def _best_metrics(self) -> dict[str, float]:
        """A resumed run that is stopped again may know them only from its log."""
        if self.best:
            return self.best.metrics
        rows = [row for row in self._metrics.rows if "mAP" in row and row["epoch"] == self.progress.best_epoch]
        return {name: value for row in rows for name, value in row.items() if name != "epoch"}

    def _report(self, least_age: float) -> None:
        if time.perf_counter() - self._reported < least_age:
            return
        self._reported, self._reported_outcome = time.perf_counter(), self.outcome
        facts = run_facts(self.settings, self.network.spec, self.progress, self.scored_file, self._best_metrics())
        parts = {"seconds": dict(self.seconds), "batch": self._sample, "advice": self.advice, "failure": self.failure}
        is_final = self._status == "finished"
        rows, best = list(self._metrics.rows), self.best and self.best.main

        def write() -> None:
            evaluation = evaluation_view(best, with_errors=is_final, with_label_errors=False) if best else None
            page = render_page("Training", facts, rows, evaluation=evaluation, **parts)
            self.folder.write(self.report_path, page)

        if self._waiting_report:
            self._waiting_report.cancel()
        self._waiting_report = self._report_thread.submit(_warn_on_failure, write)

    def close(self) -> Summary:
        """Finish the logs and the report, and return this start's figures for the summary."""
        total = time.perf_counter() - self._began
        last = self.outcome.metrics if self.outcome else self.progress.metrics
        self._dllog.add([], {"total time": total} | ({"mAP": last["mAP"]} if last else {}))
        self._report(0)
        self.notify("on_run_end", {"status": self._status})
        self._report_thread.shutdown()
        images = (self.progress.iteration - self._first_iteration) * self.global_batch
        summary = Summary.of_metrics(self._best_metrics())
        if self.best and self.best.main:
            summary = score_summary(self.best.main, self.best.metrics, self.advice)
            with suppress(OSError):  # the summary's own write reports a full disk
                write_resamples(self.best.main, self.folder)
        if last:
            summary = summary.with_keys(last=Summary.of_metrics(last))
        return summary.with_keys(
            parameters=sum(parameter.numel() for parameter in self.network.parameters()),
            iterations=self.progress.iteration,
            epochs=self.progress.epoch,
            seconds=total,
            images_per_second=images / max(self.seconds["data"] + self.seconds["steps"], 1e-9),
            data_wait_seconds=self.seconds["data"],
            best=Best(metric=self.settings.best_metric, value=self.progress.best_value, epoch=self.progress.best_epoch),
        )


def _warn_on_failure(write_report: Callable[[], None]) -> None:
    try:
        write_report()
    except Exception as error:  # a report is not worth the run
        log.warning(f"The report could not be written: {brief(error)}")
