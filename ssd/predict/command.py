"""--mode predict."""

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
from ssd.predict.output_files import DetectionsFile, Pictures, Prelabels, Tally
from ssd.predict.prediction_run import PredictionRun, decoding_for, require_same_files, video_scratch
from ssd.predict.thresholds import ScoreFilter
from ssd.predict.tta import with_tta
from ssd.runtime.ranks import Ranks
from ssd.runtime.signals import StopRequest
from ssd.settings.resolution import with_checkpoint
from ssd.settings.schema import Settings
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def _score_filter(model: Model, s: Settings) -> ScoreFilter:
    """What is counted, drawn and pre-labelled."""
    classes, only = model.spec.classes, s.classes if s.classes and s.chosen("classes") else None
    keep = ScoreFilter(classes, model.validated, None, only, s.agnostic_nms)
    overall = s.draw_threshold if s.chosen("draw_threshold") else max(s.draw_threshold, s.score_threshold)
    if by_class := s.class_thresholds:
        keep = ScoreFilter(classes, replace(model.validated, overall=overall), by_class, only, s.agnostic_nms)
    elif overall != keep.default:
        keep = ScoreFilter(classes, model.validated, overall, only, s.agnostic_nms)
    if keep.lowest < s.score_threshold:
        log.warning(f"The model drops scores under {s.score_threshold:g}. To get those too, lower --score-threshold.")
    return keep


def _checked_inputs(s: Settings, folder: RunFolder) -> Inputs:
    inputs = Inputs(s.input_paths, s.frame_stride, folder.owns)
    if s.frame_stride > 1 and not inputs.videos:
        log.warning("--frame-stride has no effect without a video.")
    if s.write_labels != "none":
        refuse_shared_stems(inputs.images, s.write_labels)
    if s.write_labels != "none" and inputs.videos:
        remedy = "To pre-label a video, save its frames as images first."
        if not inputs.images:
            raise UserError(f"--write-labels needs image files, and --input has only videos. {remedy}")
        log.warning(f"--write-labels covers the images, and not the videos. {remedy}")
    return inputs


def _write_prelabels(prelabels: Prelabels, keep: ScoreFilter, s: Settings, folder: RunFolder) -> dict[str, Any]:
    catalog, note = prelabels.catalog(), f"Model-labelled: a model's boxes with {keep.describe()}."
    labels = write_labels({"train": catalog}, s.write_labels, folder, model_note=" ".join(note.split()))
    ranking = folder.write_json("label_next.json", prelabels.ranking(), indent=1)
    log.info(f"These {len(catalog.boxes):,} boxes are model-labelled. Review them in the order of {ranking}")
    return {"labels": str(labels), "model_labelled_boxes": len(catalog.boxes)}


def _write(items: Iterable[Any], work: PredictionRun, s: Settings, folder: RunFolder, tally: Tally) -> dict[str, Any]:
    inputs, keep, classes = work.inputs, work.keep, work.model.spec.classes
    folder.write_config(s)
    folder.write_summary({"finished": False})  # an earlier run's summary must not vouch for these results
    pictures = Pictures(inputs.common_folder, folder) if s.draw else None
    detections = DetectionsFile(folder, classes)
    prelabels = Prelabels(inputs.root, classes, keep) if s.write_labels != "none" else None
    results = pictures.saving(items, work.runtime.workers) if pictures else items
    for result in track(results, inputs.expected_frames(), "Predicting"):
        detections.add(result)
        tally.add(result)
        if prelabels:
            prelabels.add(result)
    tally.show()
    if pictures:
        log.info(f"The pictures with their boxes are in {pictures.path}")
    log.info(f"{detections.path} lists all {detections.rows:,} that score above {s.score_threshold:g}.")
    return _write_prelabels(prelabels, keep, s, folder) if prelabels and prelabels.files else {}


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    if not settings.input:
        raise UserError(
            "Name an image, a video, a folder or a pattern: right after the mode, as in `ssd predict photo.jpg "
            "--classes cat dog`, or with --input."
        )
    if not (checkpoint := settings.checkpoint):
        from ssd.storage.named_models import default_detector  # late, since an export runs without torch

        checkpoint = ranks.from_first(lambda: default_detector(settings))
    model, runtime, s, _ = load_for_command(with_checkpoint(settings, checkpoint), ranks, is_prediction=True)
    model = with_tta(model) if s.tta else model
    with ranks.together():
        keep = _score_filter(model, s)
        folder = RunFolder(s) if ranks.is_first else None
    inputs = ranks.from_first(lambda: _checked_inputs(s, cast(RunFolder, folder)))
    require_same_files(inputs, ranks)
    decoding = decoding_for(model, s.loader, runtime, ranks) if inputs.images else None

    began, stop, tally = time.perf_counter(), StopRequest(ranks), Tally(model.spec.classes, keep)
    with stop.listening(), video_scratch(folder) as scratch:
        work = PredictionRun(
            model, inputs, keep, runtime, ranks, stop, decoding, s.eval_batch_size,
            draws=s.draw, needs_looks=s.write_labels != "none", video_scratch=scratch,
        )  # fmt: skip
        # Nothing is written before the first result, so that an earlier run's stay. The other ranks never get one.
        first = next(results := work.results(), None)
        facts = _write(chain([first], results), work, s, folder, tally) if first and folder else {}
    seconds, signal_number = time.perf_counter() - began, max(ranks.gather(stop.here()))
    shares, summary = ranks.collect(inputs), {}
    with ranks.together():
        if folder and first:
            facts |= {"finished": not signal_number, "world_size": ranks.size} | tally.summary(shares, seconds)
            facts |= decoding.summary() if decoding else {}
            summary = folder.write_summary(facts | model.summary() | runtime.summary())
        elif folder and not signal_number:
            raise UserError("No image or video of the input can be read. The warnings above give the causes.")
    if signal_number:
        log.info("Stopped by a signal. The results so far are kept.")
        raise Stopped("The prediction was stopped by a signal.", signal_number)
    return summary
