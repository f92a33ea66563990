"""The evaluate command: scoring a model on labelled data."""

import logging
import time
from dataclasses import replace
from typing import Any

from ssd.console import headline, show_scores, wrapped
from ssd.data.datasets import (
    crowding,
    further_validation_sets,
    ignore_unlabelled_classes,
    in_models_range,
    log_caveats,
    read_on_each_node,
    with_model_classes,
    without_model_labels,
)
from ssd.data.loading.setup import agree_on_decoder
from ssd.data.splits.for_model import reading_as_trained, reading_to_score
from ssd.data.synthetic import DEMO_CLASSES, demo_set
from ssd.errors import NON_FINITE_OUTPUTS, UserError, without_secrets
from ssd.evaluate.evaluator import Evaluator, can_use_dali
from ssd.predict.loading import load_for_command
from ssd.predict.torch_model import TorchModel
from ssd.predict.tta import with_tta
from ssd.report.advice import advice
from ssd.report.page import render_page
from ssd.report.run_pages import evaluation_view, score_summary, write_label_errors, write_resamples
from ssd.runtime.memory import check_batch_fits
from ssd.runtime.ranks import Ranks
from ssd.settings.migrations import stored_form
from ssd.settings.resolution import for_crowding, for_training_data
from ssd.settings.schema import Settings
from ssd.storage.logs import DLLog
from ssd.storage.run_folder import METRICS, RunFolder
from ssd.train.step_setup import make_criterion

log = logging.getLogger(__name__)


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Score the model of --checkpoint on one split, write the report, and return the summary."""
    model, runtime, s, origin = load_for_command(settings, ranks)
    spec, source = model.spec, without_secrets(s.checkpoint or "")
    if not s.data and (trained_on := origin.settings.get("data")):
        log.info("Without --data, the model is scored on the data set that it was trained with.")
        s = for_training_data(s, trained_on)
    if not s.data and spec.classes != DEMO_CLASSES:
        raise UserError("--mode evaluation needs the labelled data. Name its folder with --data.")
    with ranks.together():
        s = reading_as_trained(s, origin)
        folder = RunFolder(s) if ranks.is_first else None
    reading = reading_to_score(s, s.data_paths or [str(demo_set())], origin, s.split)
    wanted = ("train", "val") if s.split == "train" else (s.split,)  # unread, a validation split would be made anew
    catalog = without_model_labels(read_on_each_node(reading, wanted, ranks).split(s.split))
    sets = {"": with_model_classes(catalog, spec.classes, str(reading))}
    sets |= further_validation_sets(s, spec.classes, ranks, reading.rule.record)
    sets = {name: in_models_range(scored, spec.pixel_range) for name, scored in sets.items()}
    sets = {name: ignore_unlabelled_classes(scored, dict(spec.kept_thresholds)) for name, scored in sets.items()}
    crowded = crowding(sets.values())
    s = for_crowding(s, crowded, crowded if isinstance(model, TorchModel) and not s.tile else None)
    model.spec = replace(spec, max_detections=s.max_detections)
    decoding = agree_on_decoder(s.loader if can_use_dali(model, runtime) else "torch", runtime, ranks)
    with ranks.together():
        if isinstance(model, TorchModel):
            batch_size = min(s.eval_batch_size, len(catalog))
            check_batch_fits(model.network, runtime, batch_size, ranks.local_size, training=False)
        dllog = DLLog(s.json_summary if folder else None, stored_form(s))

    model = with_tta(model) if s.tta else model
    began = time.perf_counter()
    outcome = Evaluator(sets, s, runtime, ranks, decoding, make_criterion(s))(model)
    seconds = time.perf_counter() - began
    if not outcome.is_finite:
        raise UserError(f"--checkpoint {source} can't be scored. {NON_FINITE_OUTPUTS}")
    if not (folder and outcome.main):
        return {}

    metrics, class_ap = outcome.metrics, outcome.main.scores.class_ap
    show_scores(metrics, class_ap)
    dllog.add([], {"mAP": metrics["mAP"], "total time": seconds})
    folder.write_config(s)
    folder.write_json(METRICS, metrics)
    folder.write_json("detections.json", outcome.main.coco_results())
    heading = {"Checkpoint": source, "Model": spec.describe(), "Data": f"{reading} ({s.split})"}
    write_resamples(outcome.main, folder)
    advised = advice(outcome.main)
    view = evaluation_view(outcome.main)
    page = render_page("Evaluation", heading | {"Score": headline(metrics)}, evaluation=view, advice=advised)
    report = folder.write(folder.file("report.html"), page)
    log_caveats(sets | {"": outcome.main.catalog})
    log.info(wrapped(advised))
    log.info(f"{headline(metrics)}. See {report}")
    speed = {"images": len(catalog), "seconds": seconds, "images_per_second": len(catalog) / seconds}
    facts = decoding.summary() | speed | write_label_errors(outcome.main, folder) | model.summary() | runtime.summary()
    summary = score_summary(outcome.main, metrics, advised).with_keys(world_size=ranks.size, **facts)
    return folder.write_summary(summary.as_json())
