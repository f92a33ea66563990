"""Callbacks that send a run's settings and metrics to MLflow or Weights & Biases.

The file trackers.json in the run's folder holds the run's id in each tracker, so that a resume continues the same
tracked run.
"""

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

ROWS_PER_REQUEST = 50
FINISH_SECONDS = 60.0
FINISH_SECONDS_AFTER_SIGNAL = 8.0  # the process may be killed soon


class Row(NamedTuple):
    """The scalars of one step or evaluation, with the Unix time at which they were logged."""

    step: int
    time: float
    values: dict[str, float]


class Tracker(ScalarLog, ABC):
    """The base class of the experiment trackers. A background thread sends the rows, and retries those that fail.

    A subclass imports its library in `__init__`, and raises UserError if that is missing.
    """

    title: str
    remedy: str  # what to tell the user if it can't start

    def __init__(self, interval: int) -> None:
        super().__init__(interval)
        self._unsent: deque[Row] = deque()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._send_until_finished, daemon=True)
        self._status = ""  # empty until the run ends
        self._last_error = ""

    @abstractmethod
    def _open(self, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> str:
        """Start a tracked run or continue the earlier one, and return its id."""

    @abstractmethod
    def _send(self, rows: list[Row]) -> None:
        """Send these rows, or raise an exception."""

    @abstractmethod
    def _close(self, status: str) -> None:
        """End the tracked run. `status` is "finished", "stopped" or "failed"."""

    def start(self, folder: Path, settings: dict[str, Any], earlier_id: str | None) -> str:
        """Open the tracked run, start the sending thread, and return the run's id."""
        run_id = self._open(folder, settings, earlier_id)
        self._thread.start()
        return run_id

    def write(self, values: dict[str, float], event: Event) -> None:
        self._unsent.append(Row(event.iteration, time.time(), values | {"epoch": event.epoch}))
        self._wake.set()

    def _send_unsent(self) -> None:
        """Send the queued rows. After a failure they stay queued, and only the first failure in a row is logged."""
        try:
            while count := min(len(self._unsent), ROWS_PER_REQUEST):
                self._send([self._unsent[index] for index in range(count)])
                for _ in range(count):
                    self._unsent.popleft()
            self._last_error = ""
        except Exception as error:  # each backend raises its own types
            if not self._last_error:
                log.warning(f"{self.title} fails: {brief(error)}. The run goes on, and its rows are sent again later.")
            self._last_error = brief(error)

    def _send_until_finished(self) -> None:
        """Send rows as they arrive, and close the tracked run once `finish` has set a status."""
        status = ""
        while not status:
            self._wake.wait()
            self._wake.clear()
            status = self._status  # read first, so that every row before the end is sent
            self._send_unsent()
        try:
            self._close(status)
        except Exception as error:
            self._last_error = brief(error)

    def finish(self, status: str) -> None:
        """Send the remaining rows and close the tracked run, waiting only for a limited time."""
        self._status = status
        self._wake.set()
        self._thread.join(FINISH_SECONDS_AFTER_SIGNAL if status == "stopped" else FINISH_SECONDS)
        if fault := self._last_error or ("it does not answer" if self._thread.is_alive() else ""):
            log.warning(f"{self.title}'s record of the run may be incomplete: {fault}. metrics.jsonl has every row.")

    def on_run_end(self, event: Event) -> None:
        self.finish(event.values["status"])


EXPERIMENT = "ssd"
MAX_PARAMETER_LENGTH = 6000  # in characters
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class MLflow(Tracker):
    """The tracker of --mlflow."""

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
        """Return the id of the experiment that the environment names, or of the default one. Create it if needed."""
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

    def _reopen_run(self, run_id: str) -> Any:
        """Mark an earlier run as running again and return it, or return None if it has been deleted."""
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
        run = self._reopen_run(earlier_id) if earlier_id else None
        run = run or self._client.create_run(self._experiment_id(), run_name=folder.resolve().name)
        self._id = run.info.run_id
        known = run.data.params
        entities = self._mlflow.entities
        texts = {name: str(value)[:MAX_PARAMETER_LENGTH] for name, value in settings.items()}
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
            # The name of a further validation set may have characters that MLflow refuses.
            self._mlflow.entities.Metric(re.sub(r"[^\w/ -]", "_", name), value, round(1000 * row.time), row.step)
            for row in rows
            for name, value in row.values.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def _close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUS[status])


PROJECT = "ssd"


class WeightsAndBiases(Tracker):
    """The tracker of --wandb."""

    title = "W&B"
    remedy = "Run `wandb login`, or set WANDB_MODE=offline"

    def __init__(self, interval: int) -> None:
        super().__init__(interval)
        try:
            # A plain `import wandb` would succeed without the library if its log folder, ./wandb, exists.
            from wandb import Settings, init
        except ImportError as error:
            raise UserError('--wandb needs Weights & Biases. Install it with pip install "ssd-dali[wandb]".') from error
        self._init = init
        self._options = Settings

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
    """Read the tracked runs' ids from trackers.json, by flag. A missing or damaged file gives none."""
    for path in (folder.path / f"{folder.mode}.{TRACKER_IDS}", folder.path / TRACKER_IDS):
        with suppress(OSError, ValueError, AttributeError):
            stored = json.loads(path.read_bytes())
            return {flag: stored[flag] for flag in TRACKERS if re.fullmatch(r"[\w.-]+", str(stored.get(flag) or ""))}
    return {}


def start_trackers(settings: Settings, folder: RunFolder, is_resumed: bool) -> list[Tracker]:
    """Start the trackers that the settings ask for, and record their run ids in trackers.json.

    If one can't start, a new run ends with a UserError. A resumed run goes on without it, because nobody may be there
    to start it again.
    """
    wanted = {flag: kind(settings.log_interval) for flag, kind in TRACKERS.items() if getattr(settings, flag)}
    stored = _stored_ids(folder)
    ids = dict(stored) if is_resumed else {}
    started: list[Tracker] = []
    for flag in ids.keys() - wanted.keys():
        log.warning(f"{TRACKERS[flag].title} tracked this run, but gets no more of it without --{flag}.")
    for flag, tracker in wanted.items():
        if is_resumed and flag not in ids:
            log.info(f"{folder.path / TRACKER_IDS} names no earlier run in {tracker.title}, so a new one starts.")
        try:
            ids[flag] = tracker.start(folder.path, stored_form(settings), ids.get(flag))
            started.append(tracker)
        except Exception as error:  # each backend raises its own types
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
