"""--wandb."""

import os
from pathlib import Path
from typing import Any

from ssd.errors import UserError
from ssd.train.trackers.base import FINISH_SECONDS, Row, Tracker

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
