"""Evaluation: the ranks share the images, and the first one scores them."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, takewhile

import numpy as np
import torch
from PIL import Image

from ssd.boxes import Found, to_xywh
from ssd.console import track
from ssd.data.catalog import PLAIN, Catalog
from ssd.data.loading.decoders import Decoding
from ssd.data.loading.draws import keys_of
from ssd.data.loading.loader import BadImages, load
from ssd.data.loading.pixels import Job, to_device
from ssd.data.loading.plan import NO_AUGMENTATION, Plan, Sharing, evaluation_plans, make_plan
from ssd.data.loading.prefetch import ahead
from ssd.data.media.images import ImageFault
from ssd.data.tiles import Tiling
from ssd.detection.model import Frame, Model, find_objects, in_pixels
from ssd.engine.inference.torch_model import Outputs, TorchModel, finite_images
from ssd.engine.runtime.ranks import Ranks
from ssd.engine.runtime.runtime import Runtime
from ssd.evaluation.coco import FIGURES, Scores, score
from ssd.evaluation.diagnosis import Diagnosis, diagnose
from ssd.evaluation.uncertainty import BOUNDS, Uncertainty, uncertainty_of
from ssd.evaluation.voc import VOC_FIGURES, devkit_scores
from ssd.model.criterion import Criterion
from ssd.model.network import SSD
from ssd.settings.schema import EvaluationSettings

log = logging.getLogger(__name__)
METRICS = (*FIGURES, "F1", "val_loss")
# By image: its detections, its loss, and whether it could not be read. The loss is NaN if the outputs are not finite,
# and None if it is unknown.
ImageResults = dict[int, tuple[Found, float | None, bool]]


@dataclass(frozen=True)
class Evaluation:
    catalog: Catalog
    found: list[Found]
    scores: Scores
    diagnosis: Diagnosis
    uncertainty: Uncertainty

    @classmethod
    def of(cls, catalog: Catalog, found: list[Found], settings: EvaluationSettings) -> "Evaluation":
        truth, cap = [catalog.truth(image) for image in range(len(catalog))], settings.eval_max_detections
        scores = score(truth, found, catalog.classes, settings.evaluator, cap)
        uncertainty = uncertainty_of(scores.figures["mAP"], truth, found, cap, catalog.digests, catalog.groups)
        return cls(catalog, found, scores, diagnose(truth, found, len(catalog.classes)), uncertainty)

    @property
    def metrics(self) -> dict[str, float]:
        best_f1 = {"F1": self.diagnosis.f1, "F1_threshold": self.diagnosis.threshold}
        return self.scores.figures | dict(zip(BOUNDS, self.uncertainty.interval)) | best_f1

    @property
    def class_thresholds(self) -> dict[str, float]:
        points = self.diagnosis.class_points
        return {self.catalog.classes[label - 1]: point.threshold for label, point in points.items()}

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


def _frames(model: Model, job: Job, images: range, bad: BadImages, stop: Callable[[], int]) -> Iterator[Frame]:
    catalog = job.catalog

    def read(image: int) -> Frame:
        try:
            picture = catalog.picture(image)
        except ImageFault as fault:
            bad.report(image, str(fault), "it is scored as blank")
            picture = Image.new("RGB", catalog.sizes[image].tolist())
        return Frame(picture, model.prepare(picture))

    wanted = takewhile(lambda _: not stop(), images)
    return ahead(read, wanted, lambda image: int(catalog.sizes[image].prod()), job.workers)


def _losses(model: TorchModel, criterion: Criterion | None, outputs: Outputs, plan: Plan) -> list[float] | list[None]:
    if not criterion:
        return [None] * len(plan)
    known, device, head = plan.labels <= len(model.spec.classes), model.runtime.device, model.network.head
    boxes, labels = to_device(plan.boxes * known[..., None], device), to_device(plan.labels * known, device)
    unlabelled = None if plan.unlabelled is None else to_device(plan.unlabelled[:, : model.network.labels], device)
    losses = criterion(*outputs, criterion.match(boxes, labels, head.anchors, unlabelled), head, pooled=False)
    return torch.where(finite_images(outputs), losses, torch.nan).tolist()


class _WithLosses(Model):
    """A network that also notes each view's loss. It must be given the views of `images`, in their order."""

    def __init__(self, model: TorchModel, criterion: Criterion, catalog: Catalog, images: range) -> None:
        self.spec, self._model, self._criterion = model.spec, model, criterion
        self._tiling = Tiling.of(catalog, model.spec.window)
        self._views = chain.from_iterable(map(self._tiling.views_of, images))
        self._losses = np.zeros(len(self._tiling.catalog))

    def batch_size(self, wanted: int) -> int:
        return self._model.batch_size(wanted)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[Found]:
        outputs, views = self._model.run(self._model.normalised(inputs)), np.fromiter(self._views, int, len(inputs))
        plan = make_plan(self._tiling.catalog, views, keys_of(0, 0, views), NO_AUGMENTATION)
        self._losses[views] = _losses(self._model, self._criterion, outputs, plan)
        return self._model.found(outputs)

    def loss_of(self, image: int) -> float:
        return float(self._losses[self._tiling.views_of(image)].mean())


@dataclass(frozen=True)
class Evaluator:
    sets: dict[str, Catalog]  # the main one is named ""
    settings: EvaluationSettings
    runtime: Runtime
    ranks: Ranks
    decoding: Decoding | None  # without one, images are read as in prediction, as they always are for tiles and exports
    criterion: Criterion | None  # without one there is no val_loss, nor is there for an export
    cuda_graph: bool | None = False

    def __post_init__(self) -> None:
        cap = self.settings.eval_max_detections
        for name, catalog in self.sets.items():
            counts = catalog.with_boxes(catalog.kinds == PLAIN).most_of_one_class
            if crowded := int((counts > cap).sum()):
                log.warning(
                    f"{crowded:,} images of {name or 'the validation split'} hold more than {cap} boxes of a class (up "
                    f"to {counts.max():,}), and the metric counts only {cap} detections an image and class. Raise "
                    "--eval-max-detections and --max-detections."
                )

    def metric_names(self) -> list[str]:
        return [
            f"{name}/{metric}".lstrip("/")
            for name, catalog in self.sets.items()
            for metric in METRICS + (VOC_FIGURES if catalog.is_voc else ())
        ]

    def _through_loader(self, model: TorchModel, job: Job, decoding: Decoding, stop: Callable[[], int]) -> ImageResults:
        plans = evaluation_plans(job.catalog, Sharing(job.batch_size, 1, self.ranks.size, self.ranks.rank))
        results: ImageResults = {}
        bad = BadImages(job)
        with closing(load(job, plans, decoding, training=False, bad=bad)) as batches:
            total = math.ceil(len(job.catalog) / self.ranks.size / job.batch_size)
            for plan, images in track(batches, total, "Evaluating"):
                outputs = model.run(images)
                found = map(in_pixels, model.found(outputs), job.catalog.sizes[plan.images])
                losses = _losses(model, self.criterion, outputs, plan)
                for image, own, loss in zip(plan.images.tolist(), found, losses):
                    results[image] = own, loss, image in bad.seen
                if stop():
                    break
        return results

    def _as_in_prediction(self, model: Model, job: Job, stop: Callable[[], int]) -> ImageResults:
        share = range(self.ranks.rank, len(job.catalog), self.ranks.size)
        if self.criterion and isinstance(model, TorchModel):
            model = _WithLosses(model, self.criterion, job.catalog, share)
        results: ImageResults = {}
        bad = BadImages(job)
        detected = find_objects(model, _frames(model, job, share, bad, stop), job.batch_size)
        for (frame, found), image in zip(track(detected, len(share), "Evaluating"), share):
            frame.picture.close()  # so that two huge images are never in memory together
            if model.spec.tile:  # the metric counts no more, and hundreds of windows can give tens of thousands
                found = found.best_of_each_class(self.settings.eval_max_detections)
            results[image] = found, model.loss_of(image) if isinstance(model, _WithLosses) else None, image in bad.seen
        return results

    def _detect(self, model: Model, catalog: Catalog, stop: Callable[[], int]) -> ImageResults:
        """The results of this rank's share of the images."""
        job = self.runtime.job(catalog, model.spec, model.batch_size(self.settings.eval_batch_size))
        if self.decoding and isinstance(model, TorchModel) and not model.spec.tile:
            return self._through_loader(model, job, self.decoding, stop)
        return self._as_in_prediction(model, job, stop)

    def detect(self, model: SSD | Model, stop: Callable[[], int] = lambda: 0) -> dict[str, ImageResults] | None:
        """The first rank gets each set's results. All get None if `stop` came true on any rank meanwhile."""
        if isinstance(model, SSD):
            model = TorchModel(model, self.runtime, cuda_graph=self.cuda_graph)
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
            detected, losses, is_blank = zip(*(results[name][image] for image in range(len(catalog))))
            found, catalog = catalog.scorable(detected), replace(catalog, is_blank=np.array(is_blank))
            evaluation = Evaluation.of(catalog, found, self.settings)
            figures = evaluation.metrics
            if catalog.is_voc:
                figures |= devkit_scores([catalog.truth(image) for image in range(len(catalog))], found)
            if None not in losses:
                figures["val_loss"] = float(np.mean(losses))
            metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in figures.items()}
            main = main or evaluation
        return Outcome(metrics, main)

    def score_for_all_ranks(self, results: dict[str, ImageResults]) -> Outcome:
        outcome = self.score(results) if self.ranks.is_first else Outcome({}, None)
        return Outcome(self.ranks.from_first(lambda: outcome.metrics), outcome.main)

    def __call__(self, model: SSD | Model) -> Outcome:
        return self.score_for_all_ranks(self.detect(model) or {})
