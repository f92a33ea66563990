"""Callbacks that send a run to MLflow or Weights & Biases. trackers.json holds its ids there, for a resume."""

import json
import logging
import re
from contextlib import suppress

from ssd.errors import UserError, brief
from ssd.settings.migrations import stored_form
from ssd.settings.schema import Settings
from ssd.storage.run_folder import TRACKER_IDS, RunFolder
from ssd.train.trackers.base import Tracker
from ssd.train.trackers.mlflow import MLflow
from ssd.train.trackers.wandb import WeightsAndBiases

log = logging.getLogger(__name__)
TRACKERS: dict[str, type[Tracker]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}  # by flag


def _stored_ids(folder: RunFolder) -> dict[str, str]:
    for path in (folder.path / f"{folder.mode}.{TRACKER_IDS}", folder.path / TRACKER_IDS):
        with suppress(OSError, ValueError, AttributeError):
            stored = json.loads(path.read_bytes())
            return {flag: stored[flag] for flag in TRACKERS if re.fullmatch(r"[\w.-]+", str(stored.get(flag) or ""))}
    return {}


def start_trackers(settings: Settings, folder: RunFolder, is_resumed: bool) -> list[Tracker]:
    """If one can't start, a new run is refused. A resumed run goes on, since nobody may be there to start it again."""
    wanted = {flag: kind(settings.log_interval) for flag, kind in TRACKERS.items() if getattr(settings, flag)}
    stored = _stored_ids(folder)
    ids, started = dict(stored) if is_resumed else {}, list[Tracker]()
    for flag in ids.keys() - wanted.keys():
        log.warning(f"{TRACKERS[flag].title} tracked this run, but gets no more of it without --{flag}.")
    for flag, tracker in wanted.items():
        if is_resumed and flag not in ids:
            log.info(f"{folder.path / TRACKER_IDS} names no earlier run in {tracker.title}, so a new one starts.")
        try:
            ids[flag] = tracker.start(folder.path, stored_form(settings), ids.get(flag))
            started.append(tracker)
        except Exception as error:  # each store has its own kinds
            failure = f"--{flag} can't start: {brief(error).rstrip('.')}."
            if not is_resumed:
                for other in started:
                    other.finish("failed")
                raise UserError(f"{failure} {tracker.remedy}.") from error
            log.warning(f"{failure} The run goes on without it.")
    if "wandb" in ids:  # an offline run has no other record
        folder.side_files.append(f"wandb/*-{ids['wandb']}/**/*")
    if ids != stored:
        folder.write_json(TRACKER_IDS, ids)
    return started
