"""Validation during training: when it is due, and whether its result is the best so far."""

import logging
import math
from dataclasses import dataclass

from ssd.engine.inference.evaluator import Evaluator
from ssd.engine.runtime.signals import StopRequest
from ssd.engine.storage.checkpoint import Progress
from ssd.engine.training.recorder import Recorder
from ssd.engine.training.state import TrainState
from ssd.settings.schema import EvaluationSettings

log = logging.getLogger(__name__)


@dataclass
class Validator:
    settings: EvaluationSettings
    epochs: int
    evaluator: Evaluator
    state: TrainState
    progress: Progress
    recorder: Recorder
    has_validated: bool = False

    @property
    def images(self) -> int:
        return sum(map(len, self.evaluator.sets.values()))

    def is_due(self) -> bool:
        s, done = self.settings, self.progress.epoch + 1
        return done == self.epochs or done - 1 in s.evaluation or bool(s.eval_interval and done % s.eval_interval == 0)

    def run_is_over(self) -> bool:
        """After its last epoch, or when its patience has run out."""
        patience = self.settings.patience or math.inf
        return self.progress.epoch >= self.epochs or self.progress.evaluations_since_best >= patience

    def validate(self, stop: StopRequest) -> bool:
        """Score the model, and note the result in the progress. Returns False if a signal cut it short."""
        self.recorder.evaluation_starts()
        results = self.evaluator.detect(self.state.evaluated_network, stop.here)
        if results is None:
            return False
        outcome = self.evaluator.score_for_all_ranks(results)
        self.has_validated = True
        self.recorder.evaluated(outcome)
        progress, value = self.progress, outcome.metrics[self.settings.best_metric]
        progress.metrics = outcome.metrics
        progress.class_thresholds = outcome.main.class_thresholds if outcome.main else {}
        if self._beats_best(value):
            progress.best_value, progress.best_epoch, progress.evaluations_since_best = value, progress.epoch, 0
        else:
            progress.evaluations_since_best += 1
        return True

    def _beats_best(self, value: float) -> bool:
        s, best = self.settings, self.progress.best_value
        if not math.isfinite(value) or best is None:
            return math.isfinite(value)
        lower_is_better = s.best_mode == "min" or (s.best_mode == "auto" and s.best_metric.endswith("val_loss"))
        return value < best if lower_is_better else value > best

    def finish(self) -> None:
        if not self.has_validated:  # a resumed run that had nothing left to do still needs figures for its summary
            self.recorder.keep_outcome(self.evaluator(self.state.evaluated_network))
        elif self.progress.epoch < self.epochs:
            metric, epoch = self.settings.best_metric, self.progress.best_epoch
            log.info(f"Stopping early: {metric} has not improved since epoch {epoch}.")
