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
from ssd.train.callbacks import Callback, Event, needs_hook, notify
from ssd.train.state import TrainState
from ssd.train.trackers import start_trackers

log = logging.getLogger(__name__)
REPORT_PERIOD = 60.0  # seconds between updates of the report
LOSS_SCALE_SEARCH_STEPS = 16  # fp16's loss scale starts at 2**16, and halves with each step that it skips
# A run has diverged if its final loss is this many times its first step's.
DIVERGED_RISE = 1e3
# The limit for the validation loss of a run shorter than STEPS_FOR_STATISTICS. Until BatchNorm's running statistics
# have caught up, their lag alone can raise that loss 40,000-fold.
DIVERGED_RISE_AT_FIRST = 1e6
STEPS_FOR_STATISTICS = 30


def diagnose_failure(
    outcome: Outcome | None, rows: Sequence[Mapping[str, float]], state: TrainState, steps: int
) -> str:
    """Return why a run that reached its end has no usable model, or "" if it has one.

    `outcome` is its last evaluation, `rows` are the rows of its metrics.jsonl, and `steps` is its number of steps.
    """
    skipped = int(state.skipped_steps)
    if skipped - (LOSS_SCALE_SEARCH_STEPS if state.scales_loss else 0) > steps / 2:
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
    """The interface by which the loop reports its events. This base class records nothing.

    Every rank but the first uses it as it is. The first rank uses FirstRankRecorder.
    """

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the batches on. A subclass can time and inspect them."""
        return batches

    def needs_checkpoint_events(self) -> bool:
        """Return whether a callback wants `on_checkpoint`, so that a save must finish before `saved` is called."""
        return False

    def add_time(self, phase: str) -> None:
        """Count the time since the last call towards `phase`: "data", "steps", "evaluation" or "saving"."""

    def epoch_starts(self) -> None: ...
    def step_starts(self) -> None: ...
    def step_ends(self, losses: Losses, values: StepValues, last_step: int) -> None:
        """Record a step's losses and scheduled values. `last_step` is the planned length of the run, in steps."""

    def evaluation_starts(self) -> None: ...
    def evaluated(self, outcome: Outcome) -> None:
        """Log a validation's result, and keep it as the latest."""

    def keep_outcome(self, outcome: Outcome) -> None:
        """Keep an evaluation as the latest, for the summary and the report, without a row in the logs."""

    def keep_best(self, outcome: Outcome) -> None:
        """Keep an evaluation as that of best.pt."""

    def saving_starts(self) -> None:
        """Bring metrics.jsonl and config.yaml up to date on disk, so that they agree with the next checkpoint."""

    def saved(self, names: list[str], succeeded: bool) -> None:
        """Record a save of the checkpoint files `names`."""

    def epoch_ends(self) -> None: ...
    def run_ends(self, status: str) -> None:
        """Record that the loop has ended. `status` is "finished" or "stopped"."""


@dataclass
class FirstRankRecorder(Recorder):
    """Writes the logs and the HTML report, drives the progress bar, and calls the callbacks."""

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
    failure: str = ""  # from `diagnose_failure`
    advice: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("data", "steps", "evaluation", "saving"), 0.0)
    )

    def __post_init__(self) -> None:
        is_resumed = self.progress.iteration > 0
        self.network = self.state.network
        self.scored_file = BEST  # the checkpoint that the summary's scores belong to
        self._metrics = MetricsLog(self.folder, self.progress.epoch, self.progress.iteration)
        self._dllog = DLLog(self.settings.json_summary, stored_form(self.settings), append=is_resumed)
        self.callbacks = [*self.callbacks, *start_trackers(self.settings, self.folder, is_resumed)]
        self._text_log = TextLog(self.folder, is_resumed)
        self._recorded_plan = self.settings.planned_steps
        self._status = "failed"  # unless the loop says otherwise
        self._began = self._epoch_began = self._phase_began = self._reported = time.perf_counter()
        self._epoch = self.progress.epoch
        self._first_iteration = self.progress.iteration
        self._batch_pictures: list[Picture] = []
        self.report_path = self.folder.file("report.html")
        self._report_thread = ThreadPoolExecutor(1, "report")
        self._waiting_report: Future[None] | None = None
        self._reported_outcome: Outcome | None = None
        self.notify("on_run_start")

    def notify(self, hook: str, values: dict[str, Any] | None = None, path: Path | None = None) -> None:
        """Call `hook` on every callback, with an Event for the current step."""
        if self.callbacks:
            event = Event(self.folder.path, self.network, self._epoch, self.progress.iteration, values or {}, path)
            notify(self.callbacks, hook, event)

    def add_time(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase] += now - self._phase_began
        self._phase_began = now

    def watch(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the batches on, timing the wait for them, and keep the first as a picture for the report."""
        for batch in batches:
            self.add_time("data")
            self._batch_pictures = self._batch_pictures or batch_pictures(batch, self.network.spec)
            yield batch
            self.add_time("steps")

    def epoch_starts(self) -> None:
        self._epoch = self.progress.epoch
        self._epoch_began = time.perf_counter()
        self.notify("on_epoch_start")

    def step_starts(self) -> None:
        self.notify("on_step_start")

    def step_ends(self, losses: Losses, values: StepValues, last_step: int) -> None:
        iteration = self.progress.iteration
        row = {}
        logged = iteration % self.settings.log_interval == 0
        # Reading a loss waits for the GPU, so there it is read only when something needs it.
        if logged or not losses.total.is_cuda or needs_hook(self.callbacks, "on_step_end"):
            loss, box_loss = losses.total.item(), losses.box.item()
            parts = {"loss": loss, "box_loss": box_loss, "class_loss": loss - box_loss}
            row = {"iteration": iteration, "epoch": self._epoch} | parts | vars(values)
        self.add_time("steps")
        self.bar.advance(self._epoch, iteration, last_step, row.get("loss"), self.global_batch, logged)
        if logged:
            self._metrics.add(row)
            self._dllog.add([self._epoch, iteration], {"loss": row["loss"]})
            self._update_report(REPORT_PERIOD)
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
        self.outcome = outcome
        self.add_time("evaluation")

    def keep_best(self, outcome: Outcome) -> None:
        self.best = outcome
        self.add_time("evaluation")

    def needs_checkpoint_events(self) -> bool:
        return needs_hook(self.callbacks, "on_checkpoint")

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
        if len(names) > 1:  # the save of an epoch; last.pt is the final name
            self._dllog.add([self._epoch], {"model path": str(self.folder.path / names[-2])})

    def epoch_ends(self) -> None:
        self._dllog.add([self._epoch], {"time": time.perf_counter() - self._epoch_began})
        self._update_report(REPORT_PERIOD if self.outcome is self._reported_outcome else 0)
        self.notify("on_epoch_end")

    def run_ends(self, status: str) -> None:
        rows, progress = self._metrics.rows, self.progress
        if status == "finished":
            self.failure = diagnose_failure(self.outcome, rows, self.state, progress.iteration)
            if self.outcome and not self.best:
                self.best = self.outcome
                self.scored_file = BEST if progress.is_at_best else LAST
            if self.best and self.best.main and not self.failure:
                self.advice = advice(self.best.main, Training(rows, self.training_images, self.settings))
        self._status = "failed" if self.failure else status

    def _best_metrics(self) -> dict[str, float]:
        """Return the best evaluation's metrics. After a resume, they may be known only from metrics.jsonl."""
        if self.best:
            return self.best.metrics
        rows = [row for row in self._metrics.rows if "mAP" in row and row["epoch"] == self.progress.best_epoch]
        return {name: value for row in rows for name, value in row.items() if name != "epoch"}

    def _update_report(self, min_seconds_since_last: float) -> None:
        """Rewrite report.html in the background, unless that was done too recently."""
        if time.perf_counter() - self._reported < min_seconds_since_last:
            return
        self._reported = time.perf_counter()
        self._reported_outcome = self.outcome
        facts = run_facts(self.settings, self.network.spec, self.progress, self.scored_file, self._best_metrics())
        parts = {
            "seconds": dict(self.seconds),
            "batch": self._batch_pictures,
            "advice": self.advice,
            "failure": self.failure,
        }
        is_final = self._status == "finished"
        rows = list(self._metrics.rows)
        best = self.best and self.best.main

        def write() -> None:
            evaluation = evaluation_view(best, with_errors=is_final, with_label_errors=False) if best else None
            page = render_page("Training", facts, rows, evaluation=evaluation, **parts)
            self.folder.write(self.report_path, page)

        if self._waiting_report:
            self._waiting_report.cancel()
        self._waiting_report = self._report_thread.submit(_warn_on_failure, write)

    def close(self) -> Summary:
        """Finish the logs and the report, and return the summary. Its times and speed cover only this process."""
        total = time.perf_counter() - self._began
        last = self.outcome.metrics if self.outcome else self.progress.metrics
        self._dllog.add([], {"total time": total} | ({"mAP": last["mAP"]} if last else {}))
        self._update_report(0)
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
    except Exception as error:  # a failed report must not end the run
        log.warning(f"The report could not be written: {brief(error)}")
