"""The train command: putting a training run together, and seeing it to its end."""

import logging
import time
from contextlib import closing, suppress
from typing import Any

import torch

from ssd.console import TrainingBar, duration, headline, show_scores, show_table
from ssd.data.catalog import Catalog
from ssd.data.datasets import log_caveats
from ssd.data.loading.loader import load
from ssd.data.loading.plan import training_plans
from ssd.data.loading.setup import agree_on_decoder, augmentation_of, training_job
from ssd.errors import Stopped, UserError
from ssd.evaluate.evaluator import Evaluator
from ssd.export.exporting import check_exportable
from ssd.model.folding import copy_of
from ssd.model.network import SSD
from ssd.report.advice import HOPELESS_MAP
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime
from ssd.runtime.signals import GRACE_SECONDS, StopRequest
from ssd.settings.migrations import stored_form
from ssd.settings.recipes import recipe_of
from ssd.settings.schema import Settings
from ssd.storage.mirror import Mirror
from ssd.storage.run_folder import RunFolder
from ssd.train.callbacks import Callback, TensorBoard, load_callback
from ssd.train.checkpointer import Checkpointer, CheckpointWriter
from ssd.train.loop import DivergenceGuard, Loop
from ssd.train.recorder import FirstRankRecorder, Recorder
from ssd.train.resume import find_starting_point, keep_what_would_be_replaced, restore_train_state
from ssd.train.run_plan import RunPlan, plan_run
from ssd.train.step_setup import criterion_of, make_schedules, make_step
from ssd.train.validator import Validator

log = logging.getLogger(__name__)

TIMED_PASSES, TIMED_IMAGES_ON_A_CPU = 3, 2


def _seconds_per_image(network: SSD, runtime: Runtime, batch_size: int) -> float:
    """Of the forward and backward pass, which are most of a step. It times a copy, and involves no other rank."""
    probe = copy_of(network)
    for module in probe.modules():
        if isinstance(module, torch.nn.SyncBatchNorm):
            module.eval()
    images = probe.blank_images(batch_size if runtime.on_gpu else TIMED_IMAGES_ON_A_CPU)
    times = []
    for _ in range(TIMED_PASSES):
        began = time.perf_counter()
        with runtime.autocast():
            _, logits = probe(images.contiguous(memory_format=runtime.layout))
        logits.float().mean().backward()
        runtime.synchronize()
        times.append(time.perf_counter() - began)
    return min(times) / len(images)


def _say_done(recorder: FirstRankRecorder, sets: dict[str, Catalog]) -> None:
    best, file = recorder.best, recorder.folder.path / recorder.scored_file
    if not (best and best.main):
        log.info(f"Done: {file} holds the last weights, and nothing was scored. See {recorder.report_path}")
        return
    show_scores(best.metrics, best.main.scores.class_ap)
    log_caveats(sets | {"": best.main.catalog})
    log.log(logging.WARNING if best.metrics["mAP"] < HOPELESS_MAP else logging.INFO, " ".join(recorder.advice))
    log.info(f"Done: {headline(best.metrics)}, for {file}. See {recorder.report_path}")


class Trainer:
    def __init__(self, plan: RunPlan, ranks: Ranks) -> None:
        s, runtime = plan.settings, plan.runtime
        self.plan, self.settings, self.runtime, self.ranks = plan, s, runtime, ranks
        self.sharing = plan.sharing
        self.spec, self.catalog, self.progress = plan.network.spec, plan.tiling.catalog, plan.progress
        self.images_per_rank = (s.epochs - self.progress.epoch) * len(self.catalog) / ranks.size  # still to come
        self.job = training_job(runtime.job(plan.images, self.spec, s.batch_size), s, s.cache_images, ranks)
        self.decoding = agree_on_decoder(s.loader, runtime, ranks)
        with ranks.together():
            self.evaluator = self._make_evaluator()
            self.callbacks = self._load_callbacks() if ranks.is_first else []
        self.step = make_step(s, plan.network, runtime, ranks, self.images_per_rank, s.deterministic)
        if plan.start.resumed:
            restore_train_state(self.step.state, plan.start.resumed, s.optimizer)
        self.schedules = make_schedules(s, plan.sharing, len(self.catalog))

    def _make_evaluator(self) -> Evaluator:
        s, sets = self.settings, self.plan.validation_sets
        evaluator = Evaluator(
            sets, s, self.runtime, self.ranks, self.decoding, criterion_of(s), s.cuda_graph, bool(s.cache_images)
        )
        if sets and s.best_metric not in (names := evaluator.metric_names()):
            raise UserError(f"--best-metric {s.best_metric} is not measured. Choose from {', '.join(names)}.")
        return evaluator

    def _load_callbacks(self) -> list[Callback]:
        s = self.settings
        if s.export_best:
            check_exportable(s, self.spec, during_training=True)
        callbacks = list(map(load_callback, s.callbacks))
        if s.tensorboard:
            callbacks.append(TensorBoard(s.log_interval))
        return callbacks

    def _announce(self, folder: RunFolder) -> None:
        s, peak = self.settings, self.schedules.rate.peak
        log.info(
            f"Training {self.spec.describe()} by the {s.recipe} recipe: {s.epochs} epochs of "
            f"{self.sharing.steps(len(self.catalog))} steps, global batch {self.sharing.global_batch}, seed {s.seed}"
        )
        log.info(
            f"Device: {self.runtime.device.type} x {self.ranks.size}, {self.runtime.precision}. Folder: {folder.path}"
        )
        if recipe_of(s).says_expected_time:
            seconds = self.images_per_rank * _seconds_per_image(self.step.state.network, self.runtime, s.batch_size)
            log.info(
                f"Training will take about {duration(seconds)} (h:mm:ss), without evaluation. To shorten it, give "
                "fewer --epochs or a smaller --image-size."
            )
        rows = [
            [g.name, len(g.parameters), f"{sum(p.numel() for p in g.parameters.values()):,}",
             f"{peak * g.lr_ratio:.3g}", f"{g.momentum:g}", f"{g.weight_decay(s.weight_decay):.3g}"]
            for g in self.step.state.groups
        ]  # fmt: skip
        show_table(["group", "tensors", "values", "peak rate", "momentum", "weight decay"], rows)

    def _train(self, recorder: Recorder, writer: CheckpointWriter | None, stop: StopRequest) -> None:
        s, state, progress = self.settings, self.step.state, self.progress
        description = {"settings": stored_form(s), "run": self.plan.facts} | self.plan.split.as_checkpoint_keys()
        export_best = s if s.export_best else None
        checkpointer = Checkpointer(s, state, progress, description, recorder, writer, export_best)
        validator = Validator(s, s.epochs, self.evaluator, state, progress, recorder, checkpointer.read_best)
        loop = Loop(
            self.step, self.schedules, self.sharing, len(self.catalog), progress, validator, checkpointer, recorder,
            DivergenceGuard(self.runtime.device), stop, s.log_interval,
        )  # fmt: skip
        plans = training_plans(
            self.catalog, augmentation_of(s, self.spec), s.seed or 0, self.sharing, progress.epoch, progress.position
        )
        with (
            closing(load(self.job, map(self.plan.tiling.in_source, plans), self.decoding, training=True)) as batches,
            closing(self.step),
        ):
            loop.run(recorder.watch(batches))

    def run(self, folder: RunFolder | None, mirror: Mirror | None, stop: StopRequest) -> dict[str, Any]:
        """Only the first rank has a folder. The others wait for it to end, since torchrun kills it when they leave."""
        stopped, summary = None, {}
        try:
            if folder:
                summary = self._run_on_first_rank(folder, mirror, stop)
            else:
                self._train(Recorder(), None, stop)
        except Stopped as request:
            stopped = request
        except Exception:
            if mirror:  # so that the last good checkpoint still gets there
                with suppress(UserError):
                    mirror.finish(time.monotonic() + GRACE_SECONDS)
            raise
        self.ranks.gather(None)
        if stopped:
            raise stopped
        return summary

    def _run_on_first_rank(self, folder: RunFolder, mirror: Mirror | None, stop: StopRequest) -> dict[str, Any]:
        s, progress, images = self.settings, self.progress, len(self.catalog)
        self._announce(folder)
        keep_what_would_be_replaced(self.plan.start, progress, folder, mirror)
        folder.write_config(s)
        facts: dict[str, Any] = {"recipe": s.recipe, "world_size": self.ranks.size, "seed": s.seed}
        if fallback := self.plan.facts["start_fallback"]:
            facts["start_fallback"] = fallback
        if self.plan.start.resumed:
            facts["resumed_at"] = progress.iteration
        writer = CheckpointWriter(folder, s.keep_last, mirror.nudge if mirror else lambda: None)
        if mirror:
            mirror.follow(s.keep_last)

        stopped = None
        with closing(writer), TrainingBar(s.epochs, progress.epoch + progress.position / images) as bar:
            recorder = FirstRankRecorder(
                s, folder, self.step.state, self.plan.images, progress, self.sharing.global_batch, images,
                self.callbacks, bar,
            )  # fmt: skip
            try:
                self._train(recorder, writer, stop)
            except Stopped as request:
                stopped = request
            finally:
                facts |= recorder.close() | self.step.summary()
            writer.wait()
        if writer.fault:
            raise UserError(f"{writer.fault} Free some space; --resume then continues from the last whole checkpoint.")

        failure = recorder.failure
        facts |= {"failure": failure} if failure else {}
        facts |= {"finished": not (stopped or failure)} | self.decoding.summary() | self.runtime.summary()
        summary = folder.write_summary(facts)
        if stopped:
            log.info(f"{stopped} To continue:\n{stop.command_to_continue(folder.path, bool(s.save))}")
        elif failure:
            raise UserError(failure)
        else:
            _say_done(recorder, self.plan.validation_sets)
        if mirror:
            mirror.finish(stop.deadline)
        if stopped:
            raise stopped
        return summary


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    stop = StopRequest(ranks)
    with ranks.together():
        if settings.resume and not (settings.save or settings.sync_to):
            raise UserError("--resume needs the run's folder. Name it with --save.")
        folder = RunFolder(settings) if ranks.is_first else None
        mirror = Mirror(folder, settings.sync_to) if folder and settings.sync_to else None
    start = ranks.from_first(lambda: find_starting_point(settings, folder, mirror))  # type: ignore[arg-type]
    trainer = Trainer(plan_run(settings, start, ranks), ranks)
    with stop.listening():
        return trainer.run(folder, mirror, stop)
