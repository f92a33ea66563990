"""Evaluation: the ranks share the images, and the first one scores them."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, repeat, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ssd.boxes import Found, to_xywh
from ssd.console import track
from ssd.data.catalog import PLAIN, Catalog
from ssd.data.loading.decoders import PILLOW, Decoding
from ssd.data.loading.image_cache import ImageCache
from ssd.data.loading.layout import random_keys
from ssd.data.loading.loader import BadImages
from ssd.data.loading.pixels import LoaderConfig, to_device
from ssd.data.loading.plan import NO_AUGMENTATION, make_plan
from ssd.data.loading.setup import open_cache
from ssd.data.media.images import ImageFault
from ssd.data.parallel import prefetch_map
from ssd.data.tiles import Tiling
from ssd.errors import UserError
from ssd.evaluate.diagnosis import Diagnosis, diagnose
from ssd.evaluate.errors import ErrorAnalysis, analyse_errors
from ssd.evaluate.metrics import FIGURES, VOC_FIGURES, Scores, devkit_scores, score
from ssd.evaluate.uncertainty import BOUNDS, Uncertainty, uncertainty_of
from ssd.files import stamp_of
from ssd.model.heads import Head
from ssd.model.losses import Criterion
from ssd.model.network import SSD
from ssd.predict.model import Frame, Model, PaddingModel, find_objects, size_of
from ssd.predict.torch_model import Outputs, TorchModel, finite_images
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime
from ssd.settings.schema import EvaluationSettings

log = logging.getLogger(__name__)
METRICS = (*FIGURES, "F1", "val_loss")
TIMED_IMAGES = 6
SCORING_SECONDS_PER_IMAGE = 0.003
# By image: its detections, its loss, and whether it could not be read. The loss is NaN if the outputs are not finite,
# and None if it is unknown.
ImageResults = dict[int, tuple[Found, float | None, bool]]


class Detected(NamedTuple):
    """What a model found in each scored set."""

    by_set: dict[str, ImageResults]
    lowest_score: float  # the model returns nothing below it


@dataclass(frozen=True)
class Evaluation:
    catalog: Catalog
    found: list[Found]
    scores: Scores
    diagnosis: Diagnosis
    uncertainty: Uncertainty

    @classmethod
    def of(cls, catalog: Catalog, found: list[Found], settings: EvaluationSettings, floor: float = 0.0) -> "Evaluation":
        """Score each image's detections. `floor` is the score below which the model returns nothing."""
        truth, cap = [catalog.truth(image) for image in range(len(catalog))], settings.eval_max_detections
        scores = score(truth, found, catalog.classes, settings.evaluator, cap)
        uncertainty = uncertainty_of(scores.figures["mAP"], truth, found, cap, catalog.digests, catalog.groups)
        return cls(catalog, found, scores, diagnose(truth, found, len(catalog.classes), floor), uncertainty)

    @property
    def metrics(self) -> dict[str, float]:
        best_f1 = {"F1": self.diagnosis.best_f1, "F1_threshold": self.diagnosis.threshold}
        return self.scores.figures | dict(zip(BOUNDS, self.uncertainty.interval)) | best_f1

    @cached_property
    def errors(self) -> ErrorAnalysis:
        """The kinds of errors. Only a report needs them."""
        truth = [self.catalog.truth(image) for image in range(len(self.catalog))]
        return analyse_errors(truth, self.found, self.diagnosis, self.scores)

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


def takes_dali(model: Model, runtime: Runtime) -> bool:
    """Whether DALI can prepare this model's inputs. On a CPU, images of their own shape come from Pillow, whose
    pixels are those that a program's detector gets."""
    return isinstance(model, TorchModel) and not model.spec.tile and (runtime.on_gpu or not model.spec.keep_aspect)


def _frames(
    model: Model, job: LoaderConfig, images: np.ndarray, decoding: Decoding | None, bad: BadImages
) -> Generator[Frame, None, None]:
    """Yield these images of the job's catalog: from its cache, or else from DALI if `decoding` says so, or Pillow."""
    catalog, cache = job.catalog, job.cache
    held = {image: pixels for image in images.tolist() if cache and (pixels := cache.held(image)) is not None}
    missing = np.array([image for image in images.tolist() if image not in held], int)
    stamps = {image: stamp_of(catalog.path(image)) for image in missing.tolist()} if cache else {}
    from_dali: Iterator[Any] = repeat(None)
    if decoding and decoding.decoder != PILLOW and len(missing):
        from dali_pipelines.executor import resized_images  # DALI may not be installed

        batches = np.split(missing, range(job.batch_size, len(missing), job.batch_size))
        from_dali = resized_images(replace(job, cache=None), batches, decoding)

    def read(task: tuple[int, Any]) -> Frame:
        image, pixels = task
        width, height = catalog.sizes[image].tolist()
        size = width, height
        if pixels is not None:
            return Frame(None, pixels, size)
        try:
            picture, _ = catalog.reduced_picture(image, 1.0 if model.spec.tile else model.least_scale(size))
        except ImageFault as fault:
            bad.report(image, str(fault), "it is left out of the score")
            picture = Image.new("RGB", size)
        return Frame(picture if model.spec.tile else None, model.prepare(picture, size), size)

    def held_pixels(task: tuple[int, Any]) -> int:
        return int(catalog.sizes[task[0]].prod()) if model.spec.tile else 0

    tasks = ((image, held[image] if image in held else next(from_dali)) for image in images.tolist())
    for image, frame in zip(images.tolist(), prefetch_map(read, tasks, held_pixels, job.workers)):
        if cache and image not in held and image not in bad.seen:
            cache.keep(image, torch.as_tensor(frame.whole).cpu().numpy(), stamps[image])
        yield frame


class _WithLosses(PaddingModel):
    """A network that also notes each view's loss. It must be given the views of `images`, in their order."""

    def __init__(self, model: TorchModel, criterion: Criterion, catalog: Catalog, images: np.ndarray) -> None:
        self.spec, self._model, self._criterion = model.spec, model, criterion
        self._tiling = Tiling.of(catalog, model.spec.window)
        self._views = chain.from_iterable(map(self._tiling.views_of, images.tolist()))
        self._losses = np.zeros(len(self._tiling.catalog))

    def batch_size(self, wanted: int) -> int:
        return self._model.batch_size(wanted)

    def _note_losses(self, outputs: Outputs, head: Head, sizes: list[tuple[int, int]]) -> None:
        """`sizes` are those of the views in the input, without their padding."""
        views, device = np.fromiter(self._views, int, len(sizes)), self._model.runtime.device
        plan = make_plan(self._tiling.catalog, views, random_keys(0, 0, views), NO_AUGMENTATION)
        known = plan.labels <= len(self.spec.classes)
        to_anchors_units = np.tile(np.divide(sizes, self.spec.size), 2).astype(np.float32)
        boxes = to_device(plan.boxes * known[..., None] * to_anchors_units[:, None], device)
        labels = to_device(plan.labels * known, device)
        unlabelled = plan.unlabelled
        excused = None if unlabelled is None else to_device(unlabelled[:, : self._model.network.labels], device)
        matched = self._criterion.match(boxes, labels, head.anchors, excused)
        losses = self._criterion(*outputs, matched, head, pooled=False)
        self._losses[views] = torch.where(finite_images(outputs), losses, torch.nan).tolist()

    def detect(self, inputs: Sequence[Any], size: tuple[int, int]) -> list[Found]:
        images = self._model.normalised(inputs, size)
        outputs, head = self._model.run(images), self._model.head_for(images)
        self._note_losses(outputs, head, list(map(size_of, inputs)))
        return self._model.found(outputs, head)

    def loss_of(self, image: int) -> float:
        """Return the mean loss of an image's views. It is NaN if the outputs were not finite."""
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
    keeps_images: bool = False  # for one model that is scored again and again
    warns: bool = True
    _caches: dict[str, ImageCache] = field(default_factory=dict)

    def __post_init__(self) -> None:
        cap = self.settings.eval_max_detections
        for name, catalog in self.sets.items():
            counts = catalog.with_boxes(catalog.kinds == PLAIN).most_of_one_class
            if self.warns and (crowded := int((counts > cap).sum())):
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

    def _cache_of(self, name: str, catalog: Catalog, model: Model) -> ImageCache | None:
        """Return where this rank keeps its share of a set as the model's inputs, from its first validation on."""
        if not self.keeps_images or model.spec.tile:
            return None
        if name not in self._caches:
            sizes = np.array([model.spec.resized_size(size) for size in catalog.sizes.tolist()])
            sizes[np.arange(len(catalog)) % self.ranks.size != self.ranks.rank] = 0
            self._caches[name] = ImageCache(catalog, sizes)
            open_cache(self._caches[name], "validation images", sharers=self.ranks.local_size)
        return self._caches[name]

    def _detect(self, model: Model, name: str, stop: Callable[[], int]) -> ImageResults:
        """Return the results of this rank's share of a set."""
        spec = model.spec
        job = self.runtime.job(self.sets[name], spec, model.batch_size(self.settings.eval_batch_size))
        job = replace(job, cache=self._cache_of(name, job.catalog, model))
        share = np.arange(self.ranks.rank, len(job.catalog), self.ranks.size)
        if spec.runs_at_own_shape and len(share):  # a batch has one shape, so equal ones are brought together
            shapes = [spec.padded_size(spec.resized_size(size)) for size in job.catalog.sizes[share].tolist()]
            share = share[np.lexsort(np.transpose(shapes))]
        decoding = self.decoding if takes_dali(model, self.runtime) else None
        if self.criterion and isinstance(model, TorchModel) and not spec.kept_thresholds:
            model = _WithLosses(model, self.criterion, job.catalog, share)

        results: ImageResults = {}
        bad = BadImages(job)
        with closing(_frames(model, job, share, decoding, bad)) as frames:
            detected = find_objects(model, takewhile(lambda _: not stop(), frames), job.batch_size)
            for (frame, found), image in zip(track(detected, len(share), "Evaluating"), share.tolist()):
                if frame.picture:
                    frame.picture.close()  # so that two huge images are never in memory together
                if spec.tile:  # the metric counts no more, and hundreds of windows can give tens of thousands
                    found = found.best_of_each_class(self.settings.eval_max_detections)
                loss = model.loss_of(image) if isinstance(model, _WithLosses) else None
                results[image] = found, loss, image in bad.seen
        return results

    def detect(self, model: SSD | Model, stop: Callable[[], int] = lambda: 0) -> Detected | None:
        """The first rank gets each set's results. All get None if `stop` came true on any rank meanwhile."""
        if isinstance(model, SSD):
            model = TorchModel(model, self.runtime, cuda_graph=self.cuda_graph)
            self.ranks.copy_from_first(list(model.network.state_dict().values()))  # for its BatchNorm statistics
        results = {}
        for name in self.sets:
            with self.ranks.together():
                own = self._detect(model, name, stop)
            if self.ranks.highest(stop()):
                return None
            results[name] = {image: result for share in self.ranks.collect(own) for image, result in share.items()}
        return Detected(results, model.spec.score_threshold)

    def estimate_seconds(self, network: SSD) -> float:
        """Estimate how long scoring a network takes, by timing it on a few images. All ranks must call it."""
        if not self.sets:
            return 0.0
        model, catalog = TorchModel(network, self.runtime), self.sets[""]
        count = min(TIMED_IMAGES * self.ranks.size * (8 if self.runtime.on_gpu else 1), len(catalog))
        sample = catalog.with_images(np.linspace(0, len(catalog) - 1, 1 if model.spec.tile else count).astype(int))
        trial, times = replace(self, sets={"": sample}, keeps_images=False, warns=False), []
        for _ in range(2):  # the first pass also prepares the kernels
            began = time.perf_counter()
            trial.detect(model)
            times.append(time.perf_counter() - began)
        return sum(map(len, self.sets.values())) * (min(times) / len(sample) + SCORING_SECONDS_PER_IMAGE)

    def score(self, detected: Detected) -> Outcome:
        """For the first rank. It uses neither the device nor the other ranks."""
        metrics: dict[str, float] = {}
        main = None
        for name, catalog in self.sets.items():
            results = detected.by_set[name]
            readable = [image for image in range(len(catalog)) if not results[image][2]]
            if not readable:
                raise UserError(f"No image of {name or 'the scored split'} can be read. Check the disk and the files.")
            found_in_images, losses, _ = zip(*(results[image] for image in readable))
            catalog = replace(catalog.with_images(np.array(readable)), unreadable=len(catalog) - len(readable))
            found = catalog.scorable(found_in_images)
            evaluation = Evaluation.of(catalog, found, self.settings, detected.lowest_score)
            figures = evaluation.metrics
            if catalog.is_voc:
                figures |= devkit_scores([catalog.truth(image) for image in range(len(catalog))], found)
            if None not in losses:
                figures["val_loss"] = float(np.mean(losses))
            metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in figures.items()}
            main = main or evaluation
        return Outcome(metrics, main)

    def score_for_all_ranks(self, detected: Detected) -> Outcome:
        outcome = self.score(detected) if self.ranks.is_first else Outcome({}, None)
        return Outcome(self.ranks.from_first(lambda: outcome.metrics), outcome.main)

    def __call__(self, model: SSD | Model) -> Outcome:
        detected = self.detect(model)
        assert detected  # nothing can stop it
        return self.score_for_all_ranks(detected)
