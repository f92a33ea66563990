"""The `train` command: it assembles the parts of a training run, runs the loop, and writes the summary."""

import logging
import math
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ssd.console import DETAIL, TrainingBar, headline, show_scores, show_table, wrapped
from ssd.data.catalog import Catalog
from ssd.data.datasets import log_caveats
from ssd.data.loading.loader import load
from ssd.data.loading.plan import training_plans
from ssd.data.loading.setup import agree_on_decoder, augmentation_of, training_job
from ssd.errors import Stopped, UserError
from ssd.evaluate.evaluator import Evaluator
from ssd.export.exporting import check_exportable
from ssd.report.advice import HOPELESS_MAP
from ssd.runtime.ranks import Ranks
from ssd.runtime.signals import GRACE_SECONDS, StopRequest
from ssd.settings.migrations import stored_form
from ssd.settings.recipes import recipe_of
from ssd.settings.resolution import with_time_plan
from ssd.settings.schema import GroupSettings, Settings
from ssd.storage.checkpoint import kept_as_keys
from ssd.storage.mirror import Mirror
from ssd.storage.run_folder import RunFolder
from ssd.train.callbacks import Callback, TensorBoard, load_callback
from ssd.train.checkpointer import Checkpointer, CheckpointWriter
from ssd.train.loop import DivergenceGuard, Loop
from ssd.train.recorder import FirstRankRecorder, Recorder
from ssd.train.resume import find_starting_point, prepare_run_folder, restore_train_state
from ssd.train.run_length import RunLength
from ssd.train.run_setup import RunSetup, set_up_run
from ssd.train.step_setup import make_criterion, make_schedules, make_step
from ssd.train.validator import Validator

log = logging.getLogger(__name__)

CACHING_SHARE = 0.35  # the largest share of --time that may go into decoding the images for the cache
GPU_IMAGES_PER_SECOND = 500  # a rough guess, used only to judge whether --time is long enough to compile
# If the user gives any of these, the table of parameter groups is shown on the console.
GROUP_SETTINGS = (*GroupSettings.model_fields, "weight_decay", "momentum", "optimizer")


def _log_results(recorder: FirstRankRecorder, sets: dict[str, Catalog]) -> None:
    """Log the best checkpoint's scores, the advice, and where to find the model and the report."""
    best = recorder.best
    file = recorder.folder.path / recorder.scored_file
    if not (best and best.main):
        log.info(f"Done: {file} holds the last weights, and nothing was scored. See {recorder.report_path}")
        return
    show_scores(best.metrics, best.main.scores.class_ap)
    log_caveats(sets | {"": best.main.catalog})
    if recorder.advice:
        log.log(logging.WARNING if best.metrics["mAP"] < HOPELESS_MAP else logging.INFO, wrapped(recorder.advice))
    log.info(f"Done: {headline(best.metrics)}, for {file}. See {recorder.report_path}")


class Trainer:
    """One rank's part of a training run: its step, schedules, evaluator, loader configuration and callbacks.

    `given` holds the settings as the user gave them, and `setup.settings` the final ones.
    """

    def __init__(self, given: Settings, setup: RunSetup, ranks: Ranks) -> None:
        self._given = given
        s, runtime = setup.settings, setup.runtime
        self.setup = setup
        self.settings = s
        self.runtime = runtime
        self.ranks = ranks
        self.sharing = setup.sharing
        self.spec = setup.network.spec
        self.catalog = setup.tiling.catalog
        self.progress = setup.progress
        images_per_rank = (s.epochs - self.progress.epoch) * len(self.catalog) / ranks.size  # still to come
        if s.time:
            images_per_rank = (s.seconds - self.progress.seconds) * GPU_IMAGES_PER_SECOND
        job = runtime.job(setup.images, self.spec, s.batch_size)
        self.job = training_job(job, s, s.cache_images, ranks, CACHING_SHARE * s.seconds or math.inf)
        self.decoding = agree_on_decoder(s.loader, runtime, ranks)
        with ranks.together():
            self.evaluator = self._make_evaluator()
            self.callbacks = self._load_callbacks() if ranks.is_first else []
        self.step = make_step(s, setup.network, runtime, ranks, images_per_rank, s.deterministic)
        if setup.start.resumed:
            restore_train_state(self.step.state, setup.start.resumed, s.optimizer)
        self.schedules = make_schedules(s, setup.sharing, len(self.catalog))

    def _make_evaluator(self) -> Evaluator:
        """Build the evaluator, and check that it measures --best-metric."""
        s, sets = self.settings, self.setup.validation_sets
        evaluator = Evaluator(
            sets, s, self.runtime, self.ranks, self.decoding, make_criterion(s), s.cuda_graph, bool(s.cache_images)
        )
        if sets and s.best_metric not in (names := evaluator.metric_names()):
            raise UserError(f"--best-metric {s.best_metric} is not measured. Choose from {', '.join(names)}.")
        return evaluator

    def _load_callbacks(self) -> list[Callback]:
        """Load the callbacks. Also check now that --export-best can work, rather than after the first epoch."""
        s = self.settings
        if s.export_best:
            kept = [item for detector in self.setup.kept for item in detector.thresholds.items()]
            check_exportable(s, replace(self.spec, kept_thresholds=tuple(kept)), during_training=True)
        callbacks = list(map(load_callback, s.callbacks))
        if s.tensorboard:
            callbacks.append(TensorBoard(s.log_interval))
        return callbacks

    def _log_plan(self, folder: RunFolder) -> None:
        """Log the model, the run's length, the device and the optimizer's parameter groups."""
        s = self.settings
        peak = self.schedules.rate.peak
        steps = self.sharing.steps(len(self.catalog))
        length = f"{s.planned_steps[-1][1]:,} steps" if s.time_plan else f"{s.epochs} epochs of {steps} steps"
        log.info(
            f"Training {self.spec.describe()} by the {s.recipe} recipe: {s.time or length}, "
            f"global batch {self.sharing.global_batch}, seed {s.seed}"
        )
        log.info(
            f"Device: {self.runtime.device.type} x {self.ranks.size}, {self.runtime.precision}. Folder: {folder.path}"
        )
        rows = [
            [g.name, len(g.parameters), f"{sum(p.numel() for p in g.parameters.values()):,}",
             f"{peak * g.lr_ratio:.3g}", f"{g.momentum:g}", f"{g.weight_decay(s.weight_decay):.3g}"]
            for g in self.step.state.groups
        ]  # fmt: skip
        level = logging.INFO if any(map(self._given.chosen, GROUP_SETTINGS)) else DETAIL
        show_table(["group", "tensors", "values", "peak rate", "momentum", "weight decay"], rows, level=level)

    def _train(self, recorder: Recorder, writer: CheckpointWriter | None, stop: StopRequest) -> None:
        """Build the loop and the data loader, and run the loop to its end."""
        s, state, progress = self.settings, self.step.state, self.progress
        description = {"settings": stored_form(s), "run": self.setup.facts} | self.setup.split.as_checkpoint_keys()
        description |= kept_as_keys(self.setup.kept)
        export_best = s if s.export_best else None
        checkpointer = Checkpointer(s, state, progress, description, recorder, writer, export_best)
        length = RunLength(
            s, self.schedules, self.sharing, len(self.catalog), progress, self.ranks, self.runtime.synchronize,
            partial(self.evaluator.estimate_seconds, state.evaluated_network),
            not recipe_of(s).keeps_published_protocol,
        )  # fmt: skip
        validator = Validator(s, length, self.evaluator, state, progress, recorder, checkpointer.read_best)
        loop = Loop(
            self.step, length, self.sharing, len(self.catalog), progress, validator, checkpointer, recorder,
            DivergenceGuard(self.runtime.device), stop, s.log_interval,
        )  # fmt: skip
        plans = training_plans(
            self.catalog, augmentation_of(s, self.spec), s.seed or 0, self.sharing, progress.epoch, progress.position
        )
        with (
            closing(load(self.job, map(self.setup.tiling.in_source, plans), self.decoding, training=True)) as batches,
            closing(self.step),
        ):
            loop.run(recorder.watch(batches))

    def run(self, folder: RunFolder | None, mirror: Mirror | None, stop: StopRequest) -> dict[str, Any]:
        """Train, and return the summary, which is empty on every rank but the first.

        Only the first rank has a folder. The others wait for it to finish, because torchrun kills it when they exit.
        """
        stopped = None
        summary = {}
        try:
            if folder:
                summary = self._run_on_first_rank(folder, mirror, stop)
            else:
                self._train(Recorder(), None, stop)
        except Stopped as request:
            stopped = request
        except Exception:
            if mirror:  # so that the last good checkpoint is still uploaded
                with suppress(UserError):
                    mirror.finish(time.monotonic() + GRACE_SECONDS)
            raise
        self.ranks.gather(None)
        if stopped:
            raise stopped
        return summary

    def _run_on_first_rank(self, folder: RunFolder, mirror: Mirror | None, stop: StopRequest) -> dict[str, Any]:
        """Train with logging and checkpoints, then write the summary and finish the upload of --sync-to."""
        s, progress = self.settings, self.progress
        self._log_plan(folder)
        prepare_run_folder(self.setup.start, progress, folder, mirror)
        folder.write_config(with_time_plan(s, progress.time_plan) if s.time and progress.time_plan else s)
        facts: dict[str, Any] = {"recipe": s.recipe, "world_size": self.ranks.size, "seed": s.seed}
        if fallback := self.setup.facts["start_fallback"]:
            facts["start_fallback"] = fallback
        if self.setup.start.resumed:
            facts["resumed_at"] = progress.iteration
        writer = CheckpointWriter(folder, s.keep_last, mirror.request_upload if mirror else lambda: None)
        if mirror:
            mirror.follow(s.keep_last)

        stopped = None
        with closing(writer), TrainingBar() as bar:
            recorder = FirstRankRecorder(
                s, folder, self.step.state, self.setup.images, progress, self.sharing.global_batch,
                self.callbacks, bar,
            )  # fmt: skip
            try:
                self._train(recorder, writer, stop)
            except Stopped as request:
                stopped = request
            finally:
                scored = recorder.close()
            writer.wait()
        if writer.error_message:
            raise UserError(
                f"{writer.error_message} Free some space; --resume then continues from the last intact checkpoint."
            )

        failure = recorder.failure
        if failure:
            facts["failure"] = failure
        facts |= {"finished": not (stopped or failure)} | self.decoding.summary() | self.runtime.summary()
        if self.setup.kept:
            facts["kept_classes"] = [name for detector in self.setup.kept for name in detector.thresholds]
        summary = folder.write_summary(scored.with_keys(**facts, **self.step.summary()).as_json())
        if stopped:
            log.info(f"{stopped} {stop.how_to_continue(folder.path, bool(s.save))}")
        elif not failure:
            _log_results(recorder, self.setup.validation_sets)
        recorder.write_log()
        if failure:
            raise UserError(failure)
        if mirror:
            mirror.finish(stop.deadline)
        if stopped:
            raise stopped
        return summary


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Run the `train` command on this rank, and return the summary."""
    stop = StopRequest(ranks)
    with ranks.together():
        if settings.resume and not (settings.save or settings.sync_to):
            raise UserError("--resume needs the run's folder. Name it with --save.")
        folder = RunFolder(settings) if ranks.is_first else None
        mirror = Mirror(folder, settings.sync_to) if folder and settings.sync_to else None
    start = ranks.from_first(lambda: find_starting_point(settings, folder, mirror))  # type: ignore[arg-type]
    trainer = Trainer(settings, set_up_run(settings, start, ranks), ranks)
    with stop.listening():
        return trainer.run(folder, mirror, stop)
