"""--mode training."""

from typing import Any

from ssd.errors import UserError
from ssd.runtime.ranks import Ranks
from ssd.runtime.signals import StopRequest
from ssd.settings.schema import Settings
from ssd.storage.mirror import Mirror
from ssd.storage.run_folder import RunFolder
from ssd.train.resume import find_starting_point
from ssd.train.run_plan import plan_run
from ssd.train.trainer import Trainer


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    stop = StopRequest(ranks)
    with ranks.together():
        if settings.resume and not (settings.save or settings.sync_to):
            raise UserError("--resume needs the run's folder. Name it with --save.")
        folder = RunFolder(settings) if ranks.is_first else None
        mirror = Mirror(folder, settings.sync_to) if folder and settings.sync_to else None
    start = ranks.from_first(lambda: find_starting_point(settings, folder, mirror))  # type: ignore[arg-type]
    trainer = Trainer(plan_run(settings, start, ranks), ranks)
    with stop.listening():
        return trainer.run(folder, mirror, stop)
