"""An SSD object-detection trainer. The names in `__all__` are public; every other module is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssd.api import check_data, compare, evaluate, export, load_detector, predict, train
    from ssd.detection.detector import Detector
    from ssd.detection.results import Detection, Detections
    from ssd.engine.training.callbacks import Callback, Event
    from ssd.errors import UserError

__version__ = "0.2.0"
__all__ = [
    "Callback", "Detection", "Detections", "Detector", "Event", "UserError", "check_data", "compare", "evaluate",
    "export", "load_detector", "predict", "train",
]  # fmt: skip
_MODULES = {
    "ssd.api": ("check_data", "compare", "evaluate", "export", "load_detector", "predict", "train"),
    "ssd.detection.detector": ("Detector",),
    "ssd.detection.results": ("Detection", "Detections"),
    "ssd.engine.training.callbacks": ("Callback", "Event"),
    "ssd.errors": ("UserError",),
}


def __getattr__(name: str) -> Any:
    # Late, so that --help and check-data don't pay for importing torch.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'ssd' has no attribute {name!r}")
