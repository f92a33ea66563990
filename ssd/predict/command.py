"""The command `--mode predict`: run a model on images and videos, and write detections, pictures and pre-labels."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, cast

from ssd.console import track
from ssd.data.labels.writers import refuse_shared_stems, write_labels
from ssd.errors import Stopped, UserError
from ssd.predict.inputs import Inputs
from ssd.predict.loading import load_for_command
from ssd.predict.model import Model
from ssd.predict.output_files import DetectionCounter, DetectionsFile, PictureWriter, Prelabels
from ssd.predict.prediction_run import PredictionRun, choose_jpeg_decoding, require_same_files, video_scratch
from ssd.predict.thresholds import ScoreFilter
from ssd.predict.tta import with_tta
from ssd.runtime.ranks import Ranks
from ssd.runtime.signals import StopRequest
from ssd.settings.resolution import with_checkpoint
from ssd.settings.schema import Settings
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def _score_filter(model: Model, settings: Settings) -> ScoreFilter:
    """Build the filter that decides which detections are counted, drawn and pre-labelled."""
    classes = model.spec.classes
    only = settings.classes if settings.classes and settings.chosen("classes") else None
    score_filter = ScoreFilter(classes, model.validated, None, only, settings.agnostic_nms)
    overall = settings.draw_threshold
    if not settings.chosen("draw_threshold"):
        overall = max(overall, settings.score_threshold)
    if settings.class_thresholds:
        validated = replace(model.validated, overall=overall)
        score_filter = ScoreFilter(classes, validated, settings.class_thresholds, only, settings.agnostic_nms)
    elif overall != score_filter.default:
        score_filter = ScoreFilter(classes, model.validated, overall, only, settings.agnostic_nms)
    if score_filter.lowest < settings.score_threshold:
        log.warning(
            f"The model drops scores under {settings.score_threshold:g}. To get those too, lower --score-threshold."
        )
    return score_filter


def _find_inputs(settings: Settings, folder: RunFolder) -> Inputs:
    """List the images and videos of --input, and check that --frame-stride and --write-labels suit them."""
    inputs = Inputs(settings.input_paths, settings.frame_stride, folder.owns)
    if settings.frame_stride > 1 and not inputs.videos:
        log.warning("--frame-stride has no effect without a video.")
    if settings.write_labels != "none":
        refuse_shared_stems(inputs.images, settings.write_labels)
    if settings.write_labels != "none" and inputs.videos:
        remedy = "To pre-label a video, save its frames as images first."
        if not inputs.images:
            raise UserError(f"--write-labels needs image files, and --input has only videos. {remedy}")
        log.warning(f"--write-labels covers the images, and not the videos. {remedy}")
    return inputs


def _write_prelabels(
    prelabels: Prelabels, score_filter: ScoreFilter, settings: Settings, folder: RunFolder
) -> dict[str, Any]:
    """Write the pre-labels and their review order, label_next.json. Return their entries for summary.json."""
    catalog = prelabels.catalog()
    note = f"Model-labelled: a model's boxes with {score_filter.describe()}."
    labels = write_labels({"train": catalog}, settings.write_labels, folder, model_note=" ".join(note.split()))
    ranking = folder.write_json("label_next.json", prelabels.ranking(), indent=1)
    log.info(f"These {len(catalog.boxes):,} boxes are model-labelled. Review them in the order of {ranking}")
    return {"labels": str(labels), "model_labelled_boxes": len(catalog.boxes)}


def _write_results(
    items: Iterable[Any], prediction: PredictionRun, settings: Settings, folder: RunFolder, counter: DetectionCounter
) -> dict[str, Any]:
    """Write every output as the results arrive, and return the pre-labels' entries for summary.json, if any.

    `items` is the stream from `prediction.results()`. Each frame's result is also added to `counter`.
    """
    inputs = prediction.inputs
    score_filter = prediction.score_filter
    classes = prediction.model.spec.classes
    folder.write_config(settings)
    folder.write_summary({"finished": False})  # an earlier run's summary must not mark this run as finished
    pictures = PictureWriter(inputs.common_folder, folder) if settings.draw else None
    detections = DetectionsFile(folder, classes)
    prelabels = Prelabels(inputs.root, classes, score_filter) if settings.write_labels != "none" else None
    results = pictures.save_each(items, prediction.runtime.workers) if pictures else items
    for result in track(results, inputs.expected_frames(), "Predicting"):
        detections.add(result)
        counter.add(result)
        if prelabels:
            prelabels.add(result)
    counter.show()
    if pictures:
        log.info(f"The pictures with their boxes are in {pictures.path}")
    log.info(
        f"{detections.path} lists all {detections.rows:,} detections that score above {settings.score_threshold:g}."
    )
    return _write_prelabels(prelabels, score_filter, settings, folder) if prelabels and prelabels.files else {}


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Predict on the input, write the results into the output folder, and return the summary.

    All ranks share the work, but only the first writes the results. The others return an empty summary. After a signal,
    the results so far are kept and `Stopped` is raised.
    """
    if not settings.input:
        raise UserError(
            "Name an image, a video, a folder or a pattern: right after the mode, as in `ssd predict photo.jpg "
            "--classes cat dog`, or with --input."
        )
    checkpoint = settings.checkpoint
    if not checkpoint:
        from ssd.storage.named_models import default_detector  # imported here, since an export runs without torch

        checkpoint = ranks.from_first(lambda: default_detector(settings))
    model, runtime, settings, _ = load_for_command(with_checkpoint(settings, checkpoint), ranks, is_prediction=True)
    model = with_tta(model) if settings.tta else model
    with ranks.together():
        score_filter = _score_filter(model, settings)
        folder = RunFolder(settings) if ranks.is_first else None
    inputs = ranks.from_first(lambda: _find_inputs(settings, cast(RunFolder, folder)))
    require_same_files(inputs, ranks)
    decoding = choose_jpeg_decoding(model, settings.loader, runtime, ranks) if inputs.images else None

    start_time = time.perf_counter()
    stop = StopRequest(ranks)
    counter = DetectionCounter(model.spec.classes, score_filter)
    with stop.listening(), video_scratch(folder) as scratch:
        prediction = PredictionRun(
            model, inputs, score_filter, runtime, ranks, stop, decoding, settings.eval_batch_size,
            draws=settings.draw, needs_thumbnails=settings.write_labels != "none", video_scratch=scratch,
        )  # fmt: skip
        # Nothing is written before the first result, so a run without any leaves an earlier run's files in place.
        # Only the first rank gets results. On the others, this call to `next` does all of their work.
        results = prediction.results()
        first_result = next(results, None)
        facts: dict[str, Any] = {}
        if first_result and folder:
            facts = _write_results(chain([first_result], results), prediction, settings, folder, counter)
    seconds = time.perf_counter() - start_time
    signal_number = max(ranks.gather(stop.here()))
    inputs_by_rank = ranks.collect(inputs)

    summary: dict[str, Any] = {}
    with ranks.together():
        if folder and first_result:
            facts |= {"finished": not signal_number, "world_size": ranks.size}
            facts |= counter.summary(inputs_by_rank, seconds)
            facts |= decoding.summary() if decoding else {}
            summary = folder.write_summary(facts | model.summary() | runtime.summary())
        elif folder and not signal_number:
            raise UserError("No image or video of the input can be read. The warnings above give the causes.")
    if signal_number:
        log.info("Stopped by a signal. The results so far are kept.")
        raise Stopped("The prediction was stopped by a signal.", signal_number)
    return summary
