"""--mlflow. It uses a client of its own, so a run that the user's program has open is left alone."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from ssd.errors import UserError, without_secrets
from ssd.train.trackers.base import Row, Tracker

log = logging.getLogger(__name__)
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
