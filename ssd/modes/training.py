"""--mode training."""

from typing import Any

from ssd.config import Settings
from ssd.data.synthetic import demo_set
from ssd.engine.datasets import read_shared, source_of
from ssd.engine.ranks import Ranks
from ssd.engine.run_folder import RunFolder
from ssd.engine.runtime import start_runtime
from ssd.engine.signals import StopRequest
from ssd.engine.start import find_start, settings_for
from ssd.engine.sync import Mirror
from ssd.engine.training import Training
from ssd.errors import UserError


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    stop = StopRequest(ranks)
    with ranks.together():
        if settings.resume and not (settings.save or settings.sync_to):
            raise UserError("--resume needs the run's folder. Name it with --save.")
        folder = RunFolder(settings) if ranks.is_first else None
        mirror = Mirror(folder.path, settings.sync_to) if folder and settings.sync_to else None
    start = ranks.from_first(lambda: find_start(settings, folder, mirror))  # type: ignore[arg-type]
    with ranks.together():
        settings = settings_for(start, settings)
        path = settings.data or str(demo_set())
    runtime = start_runtime(settings, ranks, settings.deterministic)
    data = read_shared(source_of(settings, path), ("train", "val"), ranks)
    training = Training(settings, start, data, runtime, ranks)
    with stop.listening():
        return training.run(folder, mirror, stop)
