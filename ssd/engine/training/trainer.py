"""Putting a training run together, and seeing it to its end."""

import logging
import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from ssd.console import TrainingBar, duration, show_scores, show_table
from ssd.data.catalog import Catalog
from ssd.data.labels.reading import DataSet
from ssd.data.loading.loader import load
from ssd.data.loading.plan import Sharing, training_plans
from ssd.engine.datasets.catalogs import data_facts, further_validation_sets
from ssd.engine.datasets.loaders import agree_on_decoder, augmentation_of, training_job
from ssd.engine.datasets.own_data import image_digests
from ssd.engine.datasets.tiling import training_tiling, with_cap_for_tiles
from ssd.engine.export.exporting import check_exportable
from ssd.engine.inference.evaluator import Evaluator
from ssd.engine.runtime.memory import check_batch_fits
from ssd.engine.runtime.ranks import Ranks
from ssd.engine.runtime.runtime import Runtime
from ssd.engine.runtime.signals import GRACE_SECONDS, StopRequest
from ssd.engine.storage.checkpoint import Progress
from ssd.engine.storage.checkpoint_writer import CheckpointWriter
from ssd.engine.storage.mirror import Mirror
from ssd.engine.storage.run_folder import RunFolder
from ssd.engine.training.callbacks import Callback, TensorBoard, load_callback
from ssd.engine.training.checkpointer import Checkpointer
from ssd.engine.training.divergence import DivergenceGuard, failure_of, warn_if_nothing_was_learnt
from ssd.engine.training.estimate import seconds_per_image
from ssd.engine.training.loop import Loop
from ssd.engine.training.network_setup import (
    fitted_anchors,
    load_first_weights,
    model_for_weights,
    new_network,
    weights_facts,
)
from ssd.engine.training.recorder import FirstRankRecorder, Recorder
from ssd.engine.training.resume import (
    StartingPoint,
    check_same_run,
    comparable_progress,
    keep_what_would_be_replaced,
    restore_train_state,
)
from ssd.engine.training.step_setup import criterion_of, make_schedules, make_step
from ssd.engine.training.validator import Validator
from ssd.errors import Stopped, UserError
from ssd.evaluation.voc import VOC_FIGURES
from ssd.settings.migrations import stored_form
from ssd.settings.recipes import defaults_for_data, defaults_for_weights
from ssd.settings.resolution import NOT_RESTORED, SPEC_SETTINGS
from ssd.settings.schema import Settings
from ssd.settings.validation import flag_name
from ssd.spec import ModelSpec

log = logging.getLogger(__name__)
FEW_IMAGES = 10_000
MAY_DIFFER_BY_NODE = NOT_RESTORED | {
    "data", "images", "train_split", "val_split", "test_split", "backbone_path", "loader", "tensorboard",
}  # fmt: skip


class Trainer:
    def __init__(self, settings: Settings, start: StartingPoint, data: DataSet, runtime: Runtime, ranks: Ranks) -> None:
        self.start, self.runtime, self.ranks = start, runtime, ranks
        self.images = data.split("train").for_training(settings.background_images)
        self.tiling = training_tiling(self.images, settings)
        self.catalog = catalog = self.tiling.catalog  # with --tile, each window counts as an image
        s = defaults_for_data(settings, data_facts(catalog), ranks.size, runtime.on_gpu)
        self.settings = s
        if s.recipe == "reference" and not s.chosen("recipe") and len(catalog) < FEW_IMAGES:
            log.info("The default recipe is made for COCO. On a set this small, try --recipe accurate.")
        self._require_same_settings_on_all_nodes()
        self.sharing = Sharing(s.batch_size, s.accumulate, ranks.size, ranks.rank)
        self.run_facts: dict[str, Any] = {
            "labels": data.labels_fingerprint, "catalog": catalog.fingerprint(), "images": len(catalog),
            "world_size": ranks.size, "global_batch": self.sharing.global_batch,
        }  # fmt: skip
        if start.resumed:
            check_same_run(start.resumed, s, catalog.classes, self.run_facts)
        sets = {"": data.split("val")} | further_validation_sets(s, catalog.classes, ranks)
        self.settings = s = with_cap_for_tiles(s, sets.values())
        deciding = sets.get(s.best_metric.rpartition("/")[0], sets[""])
        self.run_facts["validation"] = validation = deciding.fingerprint()
        self.progress = comparable_progress(start.resumed, s, validation) if start.resumed else Progress()

        self.settings, self.spec = self._choose_model()
        s = self.settings
        self.job = training_job(runtime.job(self.images, self.spec, s.batch_size), s, s.cache_images, runtime, ranks)
        self.decoding = agree_on_decoder(s.loader, runtime, ranks)
        with ranks.together():
            self.evaluator = self._make_evaluator(sets)
            network = new_network(s, self.spec, s.seed)
            check_batch_fits(network, runtime, s.batch_size, ranks.local_size, training=True)
            self.callbacks = self._load_callbacks() if ranks.is_first else []
            if ranks.is_first:  # the others get its weights, so only it downloads
                load_first_weights(network, start, s)

        self.settings = s = defaults_for_weights(s, ranks.from_first(lambda: weights_facts(network.feature_extractor)))
        images_per_rank = (s.epochs - self.progress.epoch) * len(catalog) / ranks.size
        self.step = make_step(s, network, runtime, ranks, images_per_rank, s.deterministic)
        if start.resumed:
            restore_train_state(self.step.state, start.resumed, s.optimizer)
        self.schedules = make_schedules(s, self.sharing, len(catalog))

    def _require_same_settings_on_all_nodes(self) -> None:
        own = {key: value for key, value in self.settings.plain().items() if key not in MAY_DIFFER_BY_NODE}
        seen = self.ranks.gather(own | {"val_sets": list(self.settings.val_sets)})
        if differing := [flag_name(key) for key in own if any(values[key] != seen[0][key] for values in seen)]:
            raise UserError(f"The nodes were given different settings: {', '.join(differing)}. Give all the same.")

    def _choose_model(self) -> tuple[Settings, ModelSpec]:
        """A run from a checkpoint keeps that one's normalisation and anchors."""
        s = self.settings
        if checkpoint := self.start.resumed or self.start.initial:
            spec = replace(checkpoint.spec, **{name: getattr(s, name) for name in SPEC_SETTINGS})
        else:
            s, spec = model_for_weights(s, self.ranks)
        spec = replace(spec, classes=self.catalog.classes)
        if not self.start.resumed:
            spec = replace(spec, trained_aspect=None if s.tile else round(data_facts(self.catalog).aspect, 3))
            spec = replace(spec, pixel_range=self.catalog.pixel_range)
        if s.fit_anchors and not self.start.resumed:
            spec = replace(spec, anchor_shapes=None)
            shapes = self.ranks.from_first(lambda: fitted_anchors(spec, self.catalog, augmentation_of(s, spec)))
            spec = replace(spec, anchor_shapes=shapes)
        return s, spec

    def _make_evaluator(self, sets: dict[str, Catalog]) -> Evaluator:
        s = self.settings
        evaluator = Evaluator(sets, s, self.runtime, self.ranks, self.decoding, criterion_of(s), s.cuda_graph)
        if s.best_metric not in (names := evaluator.metric_names()):
            raise UserError(f"--best-metric {s.best_metric} is not measured. Choose from {', '.join(names)}.")
        return evaluator

    def _load_callbacks(self) -> list[Callback]:
        s = self.settings
        if s.export_best:
            check_exportable(s, self.spec, during_training=True)
        callbacks = [load_callback(entry.target, entry.args) for entry in s.callbacks]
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
        if s.recipe == "accurate":
            images = (s.epochs - self.progress.epoch) * len(self.catalog) / self.ranks.size
            seconds = images * seconds_per_image(self.step.state.network, self.runtime, s.batch_size)
            log.info(
                f"Training will take about {duration(seconds)} (h:mm:ss), without evaluation. To shorten it, give "
                "fewer --epochs, a smaller --image-size or a lighter --backbone, such as mobilenetv3_large_100."
            )
        rows = [
            [g.name, len(g.parameters), f"{sum(p.numel() for p in g.parameters.values()):,}",
             f"{peak * g.lr_ratio:.3g}", f"{g.momentum:g}", f"{g.weight_decay(s.weight_decay):.3g}"]
            for g in self.step.state.groups
        ]  # fmt: skip
        show_table(["group", "tensors", "values", "peak rate", "momentum", "weight decay"], rows)

    def _train(self, recorder: Recorder, writer: CheckpointWriter | None, stop: StopRequest) -> None:
        s, state, progress = self.settings, self.step.state, self.progress
        validator = Validator(s, s.epochs, self.evaluator, state, progress, recorder)
        description = {"settings": stored_form(s), "run": self.run_facts, "trained_images": image_digests(self.images)}
        export_best = s if s.export_best else None
        checkpointer = Checkpointer(s, state, progress, description, recorder, writer, export_best)
        loop = Loop(
            self.step, self.schedules, self.sharing, len(self.catalog), progress, validator, checkpointer, recorder,
            DivergenceGuard(self.runtime.device), stop, s.log_interval,
        )  # fmt: skip
        plans = training_plans(
            self.catalog, augmentation_of(s, self.spec), s.seed or 0, self.sharing, progress.epoch, progress.position
        )
        with (
            closing(load(self.job, map(self.tiling.in_source, plans), self.decoding, training=True)) as batches,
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
        keep_what_would_be_replaced(self.start, progress, folder, mirror)
        folder.write_config(s)
        facts: dict[str, Any] = {"recipe": s.recipe, "world_size": self.ranks.size, "seed": s.seed}
        if self.start.resumed:
            facts["resumed_at"] = progress.iteration
        writer = CheckpointWriter(folder, s.keep_last, mirror.nudge if mirror else lambda: None)
        if mirror:
            mirror.follow(s.keep_last)

        stopped = None
        with closing(writer), TrainingBar(s.epochs, progress.epoch + progress.position / images) as bar:
            network, global_batch = self.step.state.network, self.sharing.global_batch
            recorder = FirstRankRecorder(s, folder, network, progress, global_batch, images, self.callbacks, bar)
            try:
                self._train(recorder, writer, stop)
            except Stopped as request:
                stopped = request
            finally:
                facts |= recorder.close() | self.step.summary()
            writer.wait()
        if writer.fault:
            raise UserError(f"{writer.fault} Free some space; --resume then continues from the last whole checkpoint.")

        outcome = None if stopped else recorder.outcome
        failure = failure_of(outcome, self.step.state, progress.iteration) if outcome else ""
        facts |= {"skipped_steps": int(self.step.state.skipped_steps)} | ({"failure": failure} if failure else {})
        facts |= {"finished": not (stopped or failure)} | self.decoding.summary() | self.runtime.summary()
        summary = folder.write_summary(facts)
        if stopped:
            log.info(f"{stopped} To continue:\n{stop.command_to_continue(folder.path, bool(s.save))}")
        elif failure:
            raise UserError(failure)
        elif outcome and outcome.main:
            voc_figures = {name: outcome.metrics[name] for name in VOC_FIGURES if name in outcome.metrics}
            show_scores(outcome.main.scores.figures | voc_figures, outcome.main.scores.class_ap)
            warn_if_nothing_was_learnt(outcome, progress.iteration)
            log.info(f"Done: mAP {summary['mAP']:.4f}, AP50 {summary['AP50']:.4f}. See {recorder.report_path}")
        if mirror:
            mirror.finish(stop.deadline)
        if stopped:
            raise stopped
        return summary
