"""Evaluation: the ranks share the images, and the first one scores them."""

import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from ssd.boxes import Found, to_xywh
from ssd.console import track
from ssd.data.catalog import PLAIN, Catalog
from ssd.data.loading.decoders import Decoding
from ssd.data.loading.loader import Batch, load
from ssd.data.loading.pixels import Job, to_device
from ssd.data.loading.plan import Plan, Sharing, evaluation_plans
from ssd.data.loading.view_loader import load_views
from ssd.data.tiles import Size, Tiling
from ssd.engine.inference.predictor import Inference, Model, Outputs, finite_images, in_pixels
from ssd.engine.inference.seams import join_views
from ssd.engine.runtime.ranks import Ranks
from ssd.engine.runtime.runtime import Runtime
from ssd.evaluation.coco import FIGURES, Scores, score
from ssd.evaluation.diagnosis import Diagnosis, diagnose
from ssd.evaluation.voc import VOC_FIGURES, devkit_scores
from ssd.model.criterion import Criterion
from ssd.model.network import SSD
from ssd.settings.schema import EvaluationSettings

log = logging.getLogger(__name__)
METRICS = (*FIGURES, "F1", "val_loss")
# By image: its detections and its loss. The loss is NaN if the outputs are not finite, and None if it is unknown.
ImageResults = dict[int, tuple[Found, float | None]]


@dataclass(frozen=True)
class Evaluation:
    catalog: Catalog
    found: list[Found]
    scores: Scores
    diagnosis: Diagnosis

    def coco_results(self) -> list[dict[str, object]]:
        """With the data set's own ids. A class that it does not list has no id, and is left out."""
        ids = (None, *self.catalog.category_ids)
        return [
            {"image_id": image_id, "category_id": ids[label], "bbox": box, "score": value}
            for image, found in enumerate(self.found)
            for image_id in [self.catalog.image_id(image)]
            for box, value, label in zip(to_xywh(found.boxes).round(3).tolist(), found.scores.tolist(), found.labels)
            if ids[label] is not None
        ]


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float]  # on every rank; those of a further set are named NAME/mAP and so on
    main: Evaluation | None  # on the first rank

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(value) for name, value in self.metrics.items() if name.endswith("val_loss"))


def _best_of_each_class(found: Found, count: int) -> Found:
    """The metric counts no more, and hundreds of windows can give tens of thousands."""
    order = np.argsort(found.labels, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(found.labels[order], found.labels[order])
    return Found(*(column[np.sort(order[ranks < count])] for column in found))


@dataclass(frozen=True)
class Evaluator:
    sets: dict[str, Catalog]  # the main one is named ""
    settings: EvaluationSettings
    runtime: Runtime
    ranks: Ranks
    decoding: Decoding
    criterion: Criterion | None  # without one there is no val_loss, nor is there for an export
    cuda_graph: bool | None = False

    def __post_init__(self) -> None:
        cap = self.settings.eval_max_detections
        for name, catalog in self.sets.items():
            counts = np.bincount(catalog.owners[catalog.kinds == PLAIN], minlength=1)
            if crowded := int((counts > cap).sum()):
                log.warning(
                    f"{crowded:,} images of {name or 'the validation split'} hold more than {cap} boxes (up to "
                    f"{counts.max():,}), and the metric counts only {cap} detections an image and class. Raise "
                    "--eval-max-detections and --max-detections."
                )

    def metric_names(self) -> list[str]:
        return [
            f"{name}/{metric}".lstrip("/")
            for name, catalog in self.sets.items()
            for metric in METRICS + (VOC_FIGURES if catalog.is_voc else ())
        ]

    def _losses(self, model: Model, outputs: Outputs | None, plan: Plan) -> list[float] | list[None]:
        if not (self.criterion and outputs and isinstance(model, Inference)):
            return [None] * len(plan)
        known, device = plan.labels <= len(model.spec.classes), self.runtime.device
        boxes, labels = to_device(plan.boxes * known[..., None], device), to_device(plan.labels * known, device)
        head = model.network.head
        losses = self.criterion(*outputs, self.criterion.match(boxes, labels, head.anchors), head, pooled=False)
        return torch.where(finite_images(outputs), losses, torch.nan).tolist()

    def _results(
        self, model: Model, batches: Generator[Batch, None, None], catalog: Catalog, stop: Callable[[], int]
    ) -> ImageResults:
        """`catalog` is the one that the batches' plans were made on."""
        results: ImageResults = {}
        total = math.ceil(len(catalog) / self.ranks.size / model.batch_size(self.settings.eval_batch_size))
        with closing(batches):
            for plan, images in track(batches, total, "Evaluating"):
                outputs, detections = model(images)
                losses = self._losses(model, outputs, plan)
                found = in_pixels(detections, catalog.sizes[plan.images])
                results.update(zip(plan.images.tolist(), zip(found, losses)))
                if stop():
                    break
        return results

    def _detect_in_tiles(self, model: Model, job: Job, tile: Size, stop: Callable[[], int]) -> ImageResults:
        tiling = Tiling.of(job.catalog, tile)
        share = list(range(self.ranks.rank, len(job.catalog), self.ranks.size))
        by_view = self._results(model, load_views(job, tiling, share), tiling.catalog, stop)
        results: ImageResults = {}
        for image in [] if stop() else share:
            found, losses = zip(*(by_view.pop(view) for view in tiling.views_of(image)))
            loss = None if None in losses else float(np.mean(losses))
            joined = join_views(found, job.catalog.sizes[image].tolist(), tile)
            results[image] = _best_of_each_class(joined, self.settings.eval_max_detections), loss
        return results

    def _detect(self, model: Model, catalog: Catalog, stop: Callable[[], int]) -> ImageResults:
        """The results of this rank's share of the images."""
        job = self.runtime.job(catalog, model.spec, model.batch_size(self.settings.eval_batch_size))
        if tile := model.spec.window:
            return self._detect_in_tiles(model, job, tile, stop)
        plans = evaluation_plans(catalog, Sharing(job.batch_size, 1, self.ranks.size, self.ranks.rank))
        return self._results(model, load(job, plans, self.decoding, training=False), catalog, stop)

    def detect(self, model: SSD | Model, stop: Callable[[], int] = lambda: 0) -> dict[str, ImageResults] | None:
        """The first rank gets each set's results. All get None if `stop` came true on any rank meanwhile."""
        if isinstance(model, SSD):
            model = Inference(model, self.runtime, cuda_graph=self.cuda_graph)
            self.ranks.copy_from_first(list(model.network.state_dict().values()))  # for its BatchNorm statistics
        results = {}
        for name, catalog in self.sets.items():
            with self.ranks.together():
                own = self._detect(model, catalog, stop)
            if self.ranks.highest(stop()):
                return None
            results[name] = {image: result for share in self.ranks.collect(own) for image, result in share.items()}
        return results

    def score(self, results: dict[str, ImageResults]) -> Outcome:
        """For the first rank. It uses neither the device nor the other ranks."""
        metrics: dict[str, float] = {}
        main = None
        for name, catalog in self.sets.items():
            found, losses = zip(*(results[name][image] for image in range(len(catalog))))
            truth = [catalog.truth(image) for image in range(len(catalog))]
            scores = score(truth, found, catalog.classes, self.settings.evaluator, self.settings.eval_max_detections)
            diagnosis = diagnose(truth, found, len(catalog.classes))
            figures = scores.figures | {"F1": diagnosis.f1, "F1_threshold": diagnosis.threshold}
            if catalog.is_voc:
                figures |= devkit_scores(truth, found)
            if None not in losses:
                figures["val_loss"] = float(np.mean(losses))
            metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in figures.items()}
            main = main or Evaluation(catalog, list(found), scores, diagnosis)
        return Outcome(metrics, main)

    def score_for_all_ranks(self, results: dict[str, ImageResults]) -> Outcome:
        outcome = self.score(results) if self.ranks.is_first else Outcome({}, None)
        return Outcome(self.ranks.from_first(lambda: outcome.metrics), outcome.main)

    def __call__(self, model: SSD | Model) -> Outcome:
        return self.score_for_all_ranks(self.detect(model) or {})
