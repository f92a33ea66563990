"""Validation during training: when it is due, and whether its result is the best so far."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from ssd.errors import UserError
from ssd.evaluate.evaluator import Evaluator
from ssd.model.folding import copy_of
from ssd.model.network import SSD
from ssd.runtime.signals import StopRequest
from ssd.settings.schema import EvaluationSettings
from ssd.storage.checkpoint import Checkpoint, Progress
from ssd.train.recorder import Recorder
from ssd.train.run_length import RunLength
from ssd.train.state import TrainState

log = logging.getLogger(__name__)


@dataclass
class Validator:
    """Validates the model between epochs, tracks the best result in `progress`, and decides on early stopping."""

    settings: EvaluationSettings
    length: RunLength
    evaluator: Evaluator
    state: TrainState
    progress: Progress
    recorder: Recorder
    read_best: Callable[[], Checkpoint]  # reads best.pt; only the first rank may call it
    has_validated: bool = False  # in this process, so a resume resets it
    has_scored_best: bool = False  # likewise

    @property
    def images(self) -> int:
        """The number of images in all validation sets."""
        return sum(map(len, self.evaluator.sets.values()))

    def is_due(self) -> bool:
        """Return whether to validate after the epoch whose steps have just ended."""
        if not self.evaluator.sets:
            return False
        is_chosen = self.settings.validates_after(self.progress.epoch)
        return self.length.is_in_last_epoch or (is_chosen and self.length.has_time_to_validate())

    def run_is_over(self) -> bool:
        """Return whether the last epoch has ended, or --patience has run out."""
        patience = self.settings.patience or math.inf
        return self.length.is_over or self.progress.evaluations_since_best >= patience

    def validate(self, stop: StopRequest) -> bool:
        """Score the model, and record the result in `progress`. Return False if a signal cut it short."""
        self.recorder.evaluation_starts()
        results = self.evaluator.detect(self.state.evaluated_network, stop.here)
        if results is None:
            return False
        outcome = self.evaluator.score_for_all_ranks(results)
        self.has_validated = True
        self.recorder.evaluated(outcome)
        progress = self.progress
        value = outcome.metrics[self.settings.best_metric]
        progress.metrics = outcome.metrics
        progress.class_thresholds = outcome.main.class_thresholds if outcome.main else {}
        if self._beats_best(value):
            progress.best_value = value
            progress.best_epoch = progress.epoch
            progress.evaluations_since_best = 0
            self.has_scored_best = True
            self.recorder.keep_best(outcome)
        else:
            progress.evaluations_since_best += 1
        return True

    def _beats_best(self, value: float) -> bool:
        """Return whether `value` is finite and better than the best so far."""
        best = self.progress.best_value
        if not math.isfinite(value) or best is None:
            return math.isfinite(value)
        return value < best if self.settings.best_is_lowest else value > best

    def finish(self) -> None:
        """Score the last and the best weights for the summary, unless this process has already done so.

        That is needed after a resume, when those validations took place before the restart.
        """
        if not self.evaluator.sets:
            return
        progress = self.progress
        if not self.has_validated:
            self.recorder.keep_outcome(self.evaluator(self.state.evaluated_network))
        elif not self.length.is_over:
            log.info(f"Stopping early: {self.settings.best_metric} has not improved since epoch {progress.best_epoch}.")
        if progress.best_epoch is not None and not (self.has_scored_best or progress.is_at_best):
            network = copy_of(self.state.evaluated_network)  # the evaluator sends the first rank's weights to all
            if self.evaluator.ranks.from_first(lambda: self._load_best(network)):
                self.recorder.keep_best(self.evaluator(network))

    def _load_best(self, network: SSD) -> bool:
        """Load the weights of best.pt into `network`, and return whether that worked."""
        try:
            best = self.read_best()
            network.load_weights(best.ema_weights or best.weights, best.source)
        except UserError as error:
            log.warning(f"{str(error).rpartition('. ')[0]}. The results are those of last.pt instead.")
            return False
        return True
