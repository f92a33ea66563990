"""--mode predict."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from itertools import chain, takewhile
from typing import Any

from ssd.console import track
from ssd.data.labels.writers import refuse_shared_stems
from ssd.detection.inputs import Inputs
from ssd.detection.model import find_objects
from ssd.engine.datasets.label_files import write_labels
from ssd.engine.inference.loading import load_model
from ssd.engine.inference.output_files import DetectionsFile, Pictures, Prelabels, Result
from ssd.engine.runtime.ranks import Ranks
from ssd.engine.runtime.signals import StopRequest
from ssd.engine.storage.named_models import with_coco_detector
from ssd.engine.storage.run_folder import RunFolder
from ssd.errors import Stopped, UserError
from ssd.settings.schema import Settings

log = logging.getLogger(__name__)


def _check_inputs(inputs: Inputs, s: Settings) -> None:
    if s.frame_stride > 1 and not inputs.videos:
        log.warning("--frame-stride has no effect without a video.")
    if s.chosen("draw_threshold") and s.draw_threshold < s.score_threshold:
        log.warning(f"The model drops scores under {s.score_threshold:g}. To get those too, lower --score-threshold.")
    if s.write_labels != "none":
        refuse_shared_stems(inputs.images, s.write_labels)
    if s.write_labels != "none" and inputs.videos:
        remedy = "To pre-label a video, save its frames as images first."
        if not inputs.images:
            raise UserError(f"--write-labels needs image files, and --input {s.input} has only videos. {remedy}")
        log.warning(f"--write-labels covers the images, and not the videos. {remedy}")


def _record(results: Iterable[Result], detections: DetectionsFile, prelabels: Prelabels | None) -> Counter[str]:
    """Returns the number of frames of each video. The images are counted together, under an empty name."""
    counts: Counter[str] = Counter()
    for frame, found in results:
        detections.add(frame, found)
        is_image = frame.number is None
        counts["" if is_image else frame.file] += 1
        if prelabels and frame.page == 0:
            log.warning(f"{frame.file} is not pre-labelled: no label format can name its pages. Save each as an image.")
        if prelabels and is_image and frame.page is None:
            prelabels.add(frame, found)
        frame.picture.close()  # so that two huge images are never in memory together
    return counts


def _write_prelabels(prelabels: Prelabels, s: Settings, folder: RunFolder) -> dict[str, Any]:
    catalog = prelabels.catalog()
    note = f"Model-labelled: an SSD model's boxes with a score of {s.draw_threshold:.3g} or more."
    labels = write_labels({"train": catalog}, s.write_labels, folder, model_note=note)
    ranking = folder.write_json("label_next.json", prelabels.ranking(), indent=1)
    log.info(f"These {len(catalog.boxes):,} boxes are model-labelled. Review them in the order of {ranking}")
    return {"labels": str(labels), "model_labelled_boxes": len(catalog.boxes)}


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    if not settings.input:
        raise UserError("Name an image, a video, a folder or a pattern, as in `ssd predict photo.jpg` or with --input.")
    model, runtime, s, _ = load_model(settings if settings.checkpoint else with_coco_detector(settings), ranks)
    folder = RunFolder(s)
    inputs, classes = Inputs(s.input_paths, s.frame_stride, folder.owns), model.spec.classes
    _check_inputs(inputs, s)
    prelabels = Prelabels(inputs.root, classes, s.draw_threshold) if s.write_labels != "none" else None

    began, stop, workers = time.perf_counter(), StopRequest(ranks), runtime.workers
    frames = takewhile(lambda _: not stop.here(), inputs.frames(model, workers))
    found = find_objects(model, frames, s.eval_batch_size)
    if not (first := next(found, None)):  # before anything is written, so that an earlier run's results stay
        raise UserError(f"No image or video in --input {s.input} can be read. The warnings above give the causes.")
    folder.write_config(s)
    folder.write_summary({"finished": False})  # an earlier run's summary must not vouch for these results
    results: Iterable[Result] = chain([first], found)
    if s.draw:
        pictures = Pictures(inputs, folder, classes, s.draw_threshold)
        results = pictures.drawing(results, workers)
    with stop.listening():
        detections = DetectionsFile(folder, classes)
        counts = _record(track(results, inputs.expected_frames(), "Predicting"), detections, prelabels)

    seconds, total, images = time.perf_counter() - began, counts.total(), counts.pop("", 0)
    amounts = {"images": images, "video frames": total - images}
    sources = " and ".join(f"{amount:,} {kind}" for kind, amount in amounts.items() if amount)
    log.info(f"{detections.rows:,} detections in {sources}: {detections.path}")
    if s.draw:
        log.info(f"Those that score {s.draw_threshold:.3g} or more (--draw-threshold) are drawn in {pictures.path}")
    facts = {
        "finished": not stop.here(), "images": images, "unreadable": inputs.unreadable,
        "videos": [{"file": file, "frames": n, "fault": inputs.videos[file].fault} for file, n in counts.items()],
        "seconds": seconds, "images_per_second": total / seconds,
    }  # fmt: skip
    if prelabels and prelabels.files:
        facts |= _write_prelabels(prelabels, s, folder)
    summary = folder.write_summary(facts | model.summary() | runtime.summary())
    if stop.here():
        log.info("Stopped by a signal. The results so far are kept.")
        raise Stopped("The prediction was stopped by a signal.", stop.here())
    return summary
