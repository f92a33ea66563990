"""Running a model over the validation sets. The ranks share the images, and the first rank computes the scores."""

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
from ssd.evaluate.uncertainty import BOUNDS, Uncertainty, bootstrap_map
from ssd.files import file_stamp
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
TIMED_IMAGES = 6  # for each rank on a CPU, when the time of an evaluation is estimated
SCORING_SECONDS_PER_IMAGE = 0.003
# By image index: its detections, its loss, and whether it could not be read. The loss is NaN if the outputs are not
# finite, and None if it is unknown.
ImageResults = dict[int, tuple[Found, float | None, bool]]


class Detected(NamedTuple):
    """What a model found in each scored set."""

    by_set: dict[str, ImageResults]
    lowest_score: float  # the model returns nothing below it


@dataclass(frozen=True)
class Evaluation:
    """A model's detections on one data set, with all that is computed from them."""

    catalog: Catalog
    found: list[Found]
    scores: Scores
    diagnosis: Diagnosis
    uncertainty: Uncertainty

    @classmethod
    def of(cls, catalog: Catalog, found: list[Found], settings: EvaluationSettings, floor: float = 0.0) -> "Evaluation":
        """Score each image's detections. `floor` is the score below which the model returns nothing."""
        truth = [catalog.truth(image) for image in range(len(catalog))]
        cap = settings.eval_max_detections
        scores = score(truth, found, catalog.classes, settings.evaluator, cap)
        uncertainty = bootstrap_map(scores.figures["mAP"], truth, found, cap, catalog.digests, catalog.groups)
        return cls(catalog, found, scores, diagnose(truth, found, len(catalog.classes), floor), uncertainty)

    @property
    def metrics(self) -> dict[str, float]:
        """COCO's metrics, the bounds of the mAP's interval, the best F1 and the chosen score threshold."""
        best_f1 = {"F1": self.diagnosis.best_f1, "F1_threshold": self.diagnosis.threshold}
        return self.scores.figures | dict(zip(BOUNDS, self.uncertainty.interval)) | best_f1

    @cached_property
    def errors(self) -> ErrorAnalysis:
        """The error analysis. It is computed on first use, because only reports need it."""
        truth = [self.catalog.truth(image) for image in range(len(self.catalog))]
        return analyse_errors(truth, self.found, self.diagnosis, self.scores)

    @property
    def class_thresholds(self) -> dict[str, float]:
        """The chosen score threshold by class name, for the classes that have a true positive."""
        points = self.diagnosis.class_points
        return {self.catalog.classes[label - 1]: point.threshold for label, point in points.items()}

    def coco_results(self) -> list[dict[str, object]]:
        """Return the detections in COCO's results format, with boxes as x, y, width, height in pixels.

        Images and classes have the data set's own ids. A class that it does not list has no id, and is left out.
        """
        ids = (None, *self.catalog.category_ids)
        results: list[dict[str, object]] = []
        for image, found in enumerate(self.found):
            image_id = self.catalog.image_id(image)
            boxes = to_xywh(found.boxes).round(3).tolist()
            for box, value, label in zip(boxes, found.scores.tolist(), found.labels):
                if ids[label] is not None:
                    results.append({"image_id": image_id, "category_id": ids[label], "bbox": box, "score": value})
        return results


@dataclass(frozen=True)
class Outcome:
    """The result of scoring a model on all of an Evaluator's sets."""

    metrics: dict[str, float]  # on every rank; those of a further set are named NAME/mAP and so on
    main: Evaluation | None  # that of the main set; only the first rank has it

    @property
    def is_finite(self) -> bool:
        """Whether every validation loss is finite, which shows that the model's outputs were."""
        return all(math.isfinite(value) for name, value in self.metrics.items() if name.endswith("val_loss"))


def can_use_dali(model: Model, runtime: Runtime) -> bool:
    """Return whether DALI can prepare this model's inputs.

    On a CPU, a model that keeps the aspect ratio reads through Pillow, to get the same pixels as a `Detector` does.
    """
    return isinstance(model, TorchModel) and not model.spec.tile and (runtime.on_gpu or not model.spec.keep_aspect)


def _read_frames(
    model: Model, config: LoaderConfig, images: np.ndarray, decoding: Decoding | None, bad: BadImages
) -> Generator[Frame, None, None]:
    """Yield the model's input for each of these image indices, in order.

    An image comes from the cache if it is there, or else from DALI if `decoding` says so, or else from Pillow. One that
    can't be read is reported to `bad`, and a black image takes its place.
    """
    catalog, cache = config.catalog, config.cache
    cached = {image: pixels for image in images.tolist() if cache and (pixels := cache.held(image)) is not None}
    missing = np.array([image for image in images.tolist() if image not in cached], int)
    stamps = {image: file_stamp(catalog.path(image)) for image in missing.tolist()} if cache else {}
    from_dali: Iterator[Any] = repeat(None)
    if decoding and decoding.decoder != PILLOW and len(missing):
        from dali_pipelines.executor import resized_images  # DALI may not be installed

        batches = np.split(missing, range(config.batch_size, len(missing), config.batch_size))
        from_dali = resized_images(replace(config, cache=None), batches, decoding)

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

    def pixels_in_memory(task: tuple[int, Any]) -> int:
        return int(catalog.sizes[task[0]].prod()) if model.spec.tile else 0

    tasks = ((image, cached[image] if image in cached else next(from_dali)) for image in images.tolist())
    for image, frame in zip(images.tolist(), prefetch_map(read, tasks, pixels_in_memory, config.workers)):
        if cache and image not in cached and image not in bad.seen:
            cache.keep(image, torch.as_tensor(frame.whole).cpu().numpy(), stamps[image])
        yield frame


class _WithLosses(PaddingModel):
    """A wrapper for a model that also records the loss of each view, which is a whole image or one of its tiles.

    It must be given the views of `images` in their order, because that is how it finds their ground truth.
    """

    keeps_order = True

    def __init__(self, model: TorchModel, criterion: Criterion, catalog: Catalog, images: np.ndarray) -> None:
        self.spec = model.spec
        self._model = model
        self._criterion = criterion
        self._tiling = Tiling.of(catalog, model.spec.window)
        self._views = chain.from_iterable(map(self._tiling.views_of, images.tolist()))
        self._losses = np.zeros(len(self._tiling.catalog))

    def batch_size(self, wanted: int) -> int:
        return self._model.batch_size(wanted)

    def _record_losses(self, outputs: Outputs, head: Head, sizes: list[tuple[int, int]]) -> None:
        """Compute and store the losses of the next batch of views. `sizes` are their sizes in the input, unpadded."""
        device = self._model.runtime.device
        views = np.fromiter(self._views, int, len(sizes))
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
        self._record_losses(outputs, head, list(map(size_of, inputs)))
        return self._model.found(outputs, head)

    def loss_of(self, image: int) -> float:
        """Return the mean loss of an image's views. It is NaN if the outputs were not finite."""
        return float(self._losses[self._tiling.views_of(image)].mean())


@dataclass(frozen=True)
class Evaluator:
    """Scores a model on one or more data sets. Call it on every rank with the model, to get an Outcome.

    The two halves can also be run apart: `detect` uses the device and all ranks, and `score` uses neither.
    """

    sets: dict[str, Catalog]  # the main one is named ""
    settings: EvaluationSettings
    runtime: Runtime
    ranks: Ranks
    decoding: Decoding | None  # without one, images are read as in prediction, as they always are for tiles and exports
    criterion: Criterion | None  # without one there is no val_loss, nor is there for an export
    cuda_graph: bool | None = False
    keeps_images: bool = False  # cache the resized images, for one model that is scored again and again
    warns: bool = True  # about images with more boxes than the metric counts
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
        """Return the names of the metrics of all sets, such as "mAP" and, for a further set, "NAME/mAP"."""
        return [
            f"{name}/{metric}".lstrip("/")
            for name, catalog in self.sets.items()
            for metric in METRICS + (VOC_FIGURES if catalog.is_voc else ())
        ]

    def _cache_of(self, name: str, catalog: Catalog, model: Model) -> ImageCache | None:
        """Return the cache of this rank's share of a set, or None if there is none. The first call creates it."""
        if not self.keeps_images or model.spec.tile:
            return None
        if name not in self._caches:
            sizes = np.array([model.spec.resized_size(size) for size in catalog.sizes.tolist()])
            sizes[np.arange(len(catalog)) % self.ranks.size != self.ranks.rank] = 0
            self._caches[name] = ImageCache(catalog, sizes)
            open_cache(self._caches[name], "validation images", sharers=self.ranks.local_size)
        return self._caches[name]

    def _detect(self, model: Model, name: str, stop: Callable[[], int]) -> ImageResults:
        """Run the model on this rank's share of the set `name`, until `stop` returns a true value."""
        spec = model.spec
        config = self.runtime.job(self.sets[name], spec, model.batch_size(self.settings.eval_batch_size))
        config = replace(config, cache=self._cache_of(name, config.catalog, model))
        share = np.arange(self.ranks.rank, len(config.catalog), self.ranks.size)
        if spec.runs_at_own_shape and len(share):  # a batch has one shape, so the images are sorted by shape
            shapes = [spec.padded_size(spec.resized_size(size)) for size in config.catalog.sizes[share].tolist()]
            share = share[np.lexsort(np.transpose(shapes))]
        decoding = self.decoding if can_use_dali(model, self.runtime) else None
        if self.criterion and isinstance(model, TorchModel) and not spec.kept_thresholds:
            model = _WithLosses(model, self.criterion, config.catalog, share)

        results: ImageResults = {}
        bad = BadImages(config)
        with closing(_read_frames(model, config, share, decoding, bad)) as frames:
            detected = find_objects(model, takewhile(lambda _: not stop(), frames), config.batch_size)
            for (frame, found), image in zip(track(detected, len(share), "Evaluating"), share.tolist()):
                if frame.picture:
                    frame.picture.close()  # so that two huge images are never in memory together
                if spec.tile:  # the metric counts no more, and hundreds of windows can give tens of thousands
                    found = found.best_of_each_class(self.settings.eval_max_detections)
                loss = model.loss_of(image) if isinstance(model, _WithLosses) else None
                results[image] = found, loss, image in bad.seen
        return results

    def detect(self, model: SSD | Model, stop: Callable[[], int] = lambda: 0) -> Detected | None:
        """Run the model on every set, and collect the results on the first rank. All ranks must call it.

        All ranks return None if `stop` has returned a true value on any of them.
        """
        if isinstance(model, SSD):
            model = TorchModel(model, self.runtime, cuda_graph=self.cuda_graph)
            self.ranks.copy_from_first(list(model.network.state_dict().values()))  # for its BatchNorm statistics
        results = {}
        for name in self.sets:
            with self.ranks.together():
                local_results = self._detect(model, name, stop)
            if self.ranks.highest(stop()):
                return None
            results[name] = {
                image: result for share in self.ranks.collect(local_results) for image, result in share.items()
            }
        return Detected(results, model.spec.score_threshold)

    def estimate_seconds(self, network: SSD) -> float:
        """Estimate how long scoring a network takes, by timing it on a few images. All ranks must call it."""
        if not self.sets:
            return 0.0
        model = TorchModel(network, self.runtime)
        catalog = self.sets[""]
        count = min(TIMED_IMAGES * self.ranks.size * (8 if self.runtime.on_gpu else 1), len(catalog))
        sample = catalog.with_images(np.linspace(0, len(catalog) - 1, 1 if model.spec.tile else count).astype(int))
        trial = replace(self, sets={"": sample}, keeps_images=False, warns=False)
        times = []
        for _ in range(2):  # the first pass also prepares the kernels
            began = time.perf_counter()
            trial.detect(model)
            times.append(time.perf_counter() - began)
        return sum(map(len, self.sets.values())) * (min(times) / len(sample) + SCORING_SECONDS_PER_IMAGE)

    def score(self, detected: Detected) -> Outcome:
        """Compute the metrics of every set, leaving out the images that could not be read.

        Call it on the first rank. It uses neither the device nor the other ranks.
        """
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
        """Compute the metrics on the first rank, and broadcast them. All ranks must call it."""
        outcome = self.score(detected) if self.ranks.is_first else Outcome({}, None)
        return Outcome(self.ranks.from_first(lambda: outcome.metrics), outcome.main)

    def __call__(self, model: SSD | Model) -> Outcome:
        """Run the model on every set and score it. All ranks must call it."""
        detected = self.detect(model)
        assert detected  # nothing can stop it
        return self.score_for_all_ranks(detected)
