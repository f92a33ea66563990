"""How long a run is: a number of epochs, or as many steps as fit into --time. Also, how long that will take.

The schedules are laid out over the settings' epochs. A run with a time budget goes through them faster or slower, by a
plan of (step, end) pairs: from each `step` on, it aims to stop at step `end`. So a correction changes the schedules'
pace, and never makes them jump.

In the settings, `time` is the text of --time and `seconds` its value. `time_plan` is a plan that an earlier run wrote
into its config.yaml, and `planned_steps` its pairs. The plan in use is `Progress.time_plan`, which checkpoints store.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ssd.console import duration
from ssd.data.loading.plan import BatchSharding
from ssd.optim.schedules import Schedules, StepValues
from ssd.runtime.host import command_start
from ssd.runtime.ranks import Ranks
from ssd.settings.schema import Settings
from ssd.storage.checkpoint import Checkpoint, Progress

log = logging.getLogger(__name__)
UNTIMED_STEPS = 2  # they compile kernels and capture graphs
FIRST_TIMING_SECONDS = 4.0
FIRST_PLAN_STEPS = 1000  # at least, until the speed is known
AIMED_SHARE = 0.96  # of the time budget
TOLERATED_SHARE = 0.01  # a plan that would miss its aim by less is not corrected
TIMING_SHARE = 0.02  # the speed is measured over stretches of this share
CLOSING_SECONDS = 2.0  # for the last checkpoint and the report
EXPORT_SECONDS = 15.0
FEW_STEPS = 50
FIRST_TIMING_SHARE = 0.07  # of a short budget, in place of FIRST_TIMING_SECONDS
ROOM_FOR_A_VALIDATION = 4  # one before the last needs this many times its own length left in the budget
NEVER = -1  # as the step of the next timing


def share_of_plan(plan: Sequence[tuple[int, int]], step: int) -> float:
    """Return how far the schedules have come at a step, from 0 to 1."""
    share = 0.0
    for (start, end), following in zip(plan, [*(start for start, _ in plan[1:]), step]):
        if start < step:
            share += (1 - share) * (min(following, step) - start) / (end - start)
    return min(share, 1.0)


def extended(progress: Progress, resumed: Checkpoint, s: Settings) -> Progress:
    """Begin a further phase if a finished run is resumed with more --epochs or --time."""
    before = resumed.settings
    if progress.time_plan:
        is_finished = progress.iteration >= progress.time_plan[-1][1]
    else:
        is_finished = progress.epoch >= before.get("epochs", s.epochs)
    wants_time = s.seconds > max(progress.seconds, Settings(time=before.get("time")).seconds)
    wants_epochs = not (s.time or s.time_plan) and s.epochs > progress.epoch
    if not (is_finished and (wants_time or wants_epochs)):
        return progress if s.time or s.time_plan else replace(progress, time_plan=[])
    if s.scheduler != "cosine" and not progress.time_plan and not s.time:  # the other schedules simply go on
        return progress
    log.info("The run had finished. It trains further, at a lower rate that warms up and falls again.")
    return replace(progress, extended_at=progress.epoch, time_plan=[], evaluations_since_best=0)


@dataclass
class RunLength:
    """Tells the loop where the schedules stand and when to stop. All ranks get the same answers."""

    settings: Settings
    schedules: Schedules
    sharing: BatchSharding
    images: int  # in an epoch
    progress: Progress
    ranks: Ranks
    synchronize: Callable[[], None]  # waits for the device
    time_validation: Callable[[], float]  # estimates a validation's seconds; all ranks must call it
    says_estimate: bool

    def __post_init__(self) -> None:
        s, progress = self.settings, self.progress
        self._steps_per_epoch = self.sharing.steps(self.images)
        self._began = command_start.get().clock - progress.seconds  # as if the run had never been stopped
        if not s.time:
            progress.time_plan = s.planned_steps
        elif not progress.time_plan:
            steps = max(s.epochs * self._steps_per_epoch, FIRST_PLAN_STEPS)
            progress.time_plan = [(progress.iteration, progress.iteration + steps)]
        self._first_timing = progress.iteration + UNTIMED_STEPS
        self._next_timing = self._first_timing if s.time or self.says_estimate else NEVER
        self._timed_from: tuple[int, float] | None = None  # on the first rank: this stretch's first step and clock
        self._validation_seconds = 0.0
        self._step_seconds = self._step_seconds_at_validation = 0.0

    def _epochs_done(self) -> float:
        return self.progress.epoch + self.progress.position / (self._steps_per_epoch * self.sharing.global_batch)

    @property
    def last_step(self) -> int:
        """The number of steps that the run will have taken at its end."""
        progress = self.progress
        if progress.time_plan:
            return [end for start, end in progress.time_plan if start <= progress.iteration][-1]
        return progress.iteration + round((self.settings.epochs - self._epochs_done()) * self._steps_per_epoch)

    @property
    def is_cut_off(self) -> bool:
        """Whether the time plan has run out, which may happen in the middle of an epoch."""
        return bool(self.progress.time_plan) and self.progress.iteration >= self.last_step

    @property
    def is_in_last_epoch(self) -> bool:
        """Whether the epoch that has just had its steps is the last."""
        return self.is_cut_off if self.progress.time_plan else self.progress.epoch + 1 == self.settings.epochs

    @property
    def is_over(self) -> bool:
        """Whether the last epoch has ended."""
        if self.progress.time_plan:
            return self.is_cut_off and not self.progress.position
        return self.progress.epoch >= self.settings.epochs

    def step_values(self) -> StepValues:
        """Return the schedules' values for the next step."""
        progress, epochs = self.progress, self.settings.epochs
        if progress.time_plan:
            share = share_of_plan(progress.time_plan, progress.iteration)
        elif progress.extended_at is None:
            return self.schedules(self._epochs_done())
        else:
            share = (self._epochs_done() - progress.extended_at) / (epochs - progress.extended_at)
        if progress.extended_at is None:
            return self.schedules(share * epochs, progress.iteration)
        return replace(self.schedules(epochs, progress.iteration), lr=self.schedules.rate.further(share))

    def _closing_seconds(self) -> float:
        """Estimate the time after the last step. A validation slows down with the machine, as the steps do."""
        slowdown = self._step_seconds / (self._step_seconds_at_validation or self._step_seconds)
        return self._validation_seconds * slowdown + CLOSING_SECONDS + EXPORT_SECONDS * self.settings.export_best

    def has_time_to_validate(self) -> bool:
        """Whether a validation before the last one fits into the time budget. All ranks must ask."""
        if not (self.settings.time and self._step_seconds):
            return True
        seconds_left = (self.last_step - self.progress.iteration) * self._step_seconds
        return self.ranks.from_first(lambda: seconds_left > ROOM_FOR_A_VALIDATION * self._closing_seconds())

    def note_validation(self, seconds: float) -> None:
        """Take a real validation's time for the next one's, and leave it out of the steps' speed."""
        self._validation_seconds, self._step_seconds_at_validation = seconds, self._step_seconds
        if self._timed_from:
            self._timed_from = self._timed_from[0], self._timed_from[1] + seconds
        self._note_time()

    def _note_time(self) -> None:
        if self.settings.time:
            self.progress.seconds = time.monotonic() - self._began

    def after_step(self) -> None:
        """Measure the speed from time to time, and correct the plan or say how long the run will take."""
        self._note_time()
        step = self.progress.iteration
        if step != self._next_timing or self.last_step <= step:
            return
        if step == self._first_timing:
            self._validation_seconds = self.time_validation()
        self.synchronize()
        self._step_seconds, steps, plan = self.ranks.from_first(self._measure)
        self.progress.time_plan, self._next_timing = plan, step + steps if steps else NEVER

    def _measure(self) -> tuple[float, int, list[tuple[int, int]]]:
        """Return a step's seconds, the steps until the next timing or 0 for none, and the plan."""
        step, now, plan = self.progress.iteration, time.monotonic(), self.progress.time_plan
        if self._timed_from is None:
            self._timed_from = step, now
            return 0.0, 1, plan
        steps, seconds = step - self._timed_from[0], now - self._timed_from[1]
        is_first = not self._step_seconds
        if is_first and seconds < min(FIRST_TIMING_SECONDS, FIRST_TIMING_SHARE * (self.settings.seconds or math.inf)):
            return 0.0, max(steps // 2, 1), plan  # batches that were loaded ahead would make a shorter one too fast
        self._step_seconds, self._timed_from = seconds / steps, (step, now)
        self._step_seconds_at_validation = self._step_seconds_at_validation or self._step_seconds
        if not self.settings.time:
            self._say_estimate(now)
            return self._step_seconds, 0, plan

        budget = self.settings.seconds
        seconds_left = AIMED_SHARE * budget - (now - self._began) - self._closing_seconds()
        end = step + max(round(seconds_left / self._step_seconds), 1)
        if abs(end - self.last_step) * self._step_seconds > TOLERATED_SHARE * budget:
            plan = [*plan, (step, end)]
        if is_first:
            self._say_plan(end)
        # The speed is measured about three more times before the end, and more often in a long run.
        stretch = max(min(TIMING_SHARE * budget, seconds_left / 3), 1.0)
        return self._step_seconds, max(round(stretch / self._step_seconds), 1), plan

    def _say_plan(self, end: int) -> None:
        epochs = end / self._steps_per_epoch
        log.info(f"To fit into {self.settings.time}, the run will have about {end:,} steps, or {epochs:.1f} epochs.")
        if end < FEW_STEPS:
            log.warning("So few steps teach a model little. Give more --time, or a smaller --image-size.")

    def _say_estimate(self, now: float) -> None:
        s, steps_left = self.settings, self.last_step - self.progress.iteration
        epochs = range(self.progress.epoch, self.progress.epoch + round(steps_left / self._steps_per_epoch) - 1)
        validations = sum(map(s.validates_after, epochs)) * self._validation_seconds
        seconds = now - self._began + steps_left * self._step_seconds + validations + self._closing_seconds()
        log.info(f"Training will take about {duration(seconds)} (h:mm:ss) in all. --time sets another length.")
