"""Callbacks that send a run to MLflow or Weights & Biases. trackers.json holds its ids there, for a resume."""

import json
import logging
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ssd.errors import UserError, brief, without_secrets
from ssd.settings.migrations import stored_form
from ssd.settings.schema import Settings
from ssd.storage.run_folder import TRACKER_IDS, RunFolder
from ssd.train.callbacks import Event, ScalarLog

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 50
FINISH_SECONDS = 60.0
FINISH_SECONDS_AFTER_SIGNAL = 8.0  # the process may be killed soon


class Row(NamedTuple):
    step: int
    time: float
    values: dict[str, float]


class Tracker(ScalarLog, ABC):
    """A subclass imports its library in `__init__`, and raises UserError if that is missing."""

    title: str
    remedy: str  # for a failure to start

    def __init__(self, interval: int) -> None:
        super().__init__(interval)
        self._unsent: deque[Row] = deque()
        self._wake, self._thread = threading.Event(), threading.Thread(target=self._deliver, daemon=True)
        self._status = self._fault = ""

    @abstractmethod
    def _open(self, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> str:
        """Start a tracked run or continue the earlier one, and return its id."""

    @abstractmethod
    def _send(self, rows: list[Row]) -> None: ...

    @abstractmethod
    def _close(self, status: str) -> None: ...

    def start(self, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> str:
        run_id = self._open(folder, settings, earlier_id)
        self._thread.start()
        return run_id

    def write(self, values: dict[str, float], event: Event) -> None:
        self._unsent.append(Row(event.iteration, time.time(), values | {"epoch": event.epoch}))
        self._wake.set()

    def _send_unsent(self) -> None:
        try:
            while count := min(len(self._unsent), ROWS_AT_ONCE):
                self._send([self._unsent[at] for at in range(count)])
                for _ in range(count):
                    self._unsent.popleft()
            self._fault = ""
        except Exception as error:  # each store has its own kinds
            if not self._fault:
                log.warning(f"{self.title} fails: {brief(error)}. The run goes on, and its rows are sent again later.")
            self._fault = brief(error)

    def _deliver(self) -> None:
        status = ""
        while not status:
            self._wake.wait()
            self._wake.clear()
            status = self._status  # read first, so that every row before the end is sent
            self._send_unsent()
        try:
            self._close(status)
        except Exception as error:
            self._fault = brief(error)

    def finish(self, status: str) -> None:
        self._status = status
        self._wake.set()
        self._thread.join(FINISH_SECONDS_AFTER_SIGNAL if status == "stopped" else FINISH_SECONDS)
        if fault := self._fault or ("it does not answer" if self._thread.is_alive() else ""):
            log.warning(f"{self.title}'s record of the run may be incomplete: {fault}. metrics.jsonl has every row.")

    def on_run_end(self, event: Event) -> None:
        self.finish(event.values["status"])


EXPERIMENT = "ssd"
MOST_LETTERS = 6000  # of a parameter
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class MLflow(Tracker):
    title = "MLflow"
    remedy = "Set MLFLOW_TRACKING_URI to a server that runs, or to a local store such as sqlite:///mlflow.db"

    def __init__(self, interval: int) -> None:
        super().__init__(interval)
        try:
            import mlflow
        except ImportError as error:
            raise UserError('--mlflow needs MLflow. Install it with pip install "ssd-dali[mlflow]".') from error
        self._mlflow = mlflow
        # By default, MLflow tries an absent server for four minutes. Rows that fail are sent again anyway.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")

    def _experiment_id(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT
        if not self._client.get_experiment_by_name(name):
            try:
                return self._client.create_experiment(name)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run may have made it meanwhile
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _reopened(self, run_id: str) -> Any:
        try:
            run = self._client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            run = None
        if not run or run.info.lifecycle_stage != "active":
            log.warning(f"MLflow's store lacks the run {run_id}, which tracked the earlier steps. A new one starts.")
            return None
        self._client.update_run(run_id, status="RUNNING")
        return run

    def _open(self, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> str:
        self._client: Any = self._mlflow.MlflowClient()
        run = self._reopened(earlier_id) if earlier_id else None
        run = run or self._client.create_run(self._experiment_id(), run_name=folder.resolve().name)
        self._id, known, entities = run.info.run_id, run.data.params, self._mlflow.entities
        texts = {name: str(value)[:MOST_LETTERS] for name, value in settings.items()}
        # A parameter can't be changed, so what a resume changes becomes a tag.
        changed = {name: text for name, text in texts.items() if known.get(name, text) != text}
        self._client.log_batch(
            self._id,
            params=[entities.Param(name, text) for name, text in texts.items() if name not in known],
            tags=[entities.RunTag(f"resumed.{name}", text) for name, text in changed.items()],
            synchronous=True,
        )
        log.info(f"MLflow: run {self._id} at {without_secrets(self._client.tracking_uri)}")
        return self._id

    def _send(self, rows: list[Row]) -> None:
        metrics = [
            # The name of a further validation set may have letters that MLflow refuses.
            self._mlflow.entities.Metric(re.sub(r"[^\w/ -]", "_", name), value, round(1000 * row.time), row.step)
            for row in rows
            for name, value in row.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def _close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUS[status])


PROJECT = "ssd"


class WeightsAndBiases(Tracker):
    title = "W&B"
    remedy = "Run `wandb login`, or set WANDB_MODE=offline"

    def __init__(self, interval: int) -> None:
        super().__init__(interval)
        try:
            # By name, because without the library a folder of its logs, ./wandb, would pass for it.
            from wandb import Settings, init
        except ImportError as error:
            raise UserError('--wandb needs Weights & Biases. Install it with pip install "ssd-dali[wandb]".') from error
        self._init, self._options = init, Settings

    def _open(self, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> str:
        self._run = self._init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT,
            name=os.environ.get("WANDB_NAME") or folder.resolve().name,
            dir=os.environ.get("WANDB_DIR") or folder,
            id=earlier_id,
            resume="allow" if earlier_id else None,
            config=settings,
            reinit="create_new",  # a run that the user's program has open is left alone
            settings=self._options(console="off", symlink=False, finish_timeout=FINISH_SECONDS),
        )
        # W&B drops a row whose own step is not the highest so far. A resume repeats steps, so ours is a metric.
        self._run.define_metric("*", step_metric="iteration")
        return self._run.id

    def _send(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log(row.values | {"iteration": row.step})

    def _close(self, status: str) -> None:
        self._run.finish(exit_code=int(status != "finished"))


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
