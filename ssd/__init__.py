"""An SSD object-detection trainer. The names in `__all__` are public; every other module is internal."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssd.api import check_data, compare, evaluate, export, load_detector, predict, train
    from ssd.errors import UserError
    from ssd.predict.detector import Detector
    from ssd.predict.results import Detection, Detections
    from ssd.train.callbacks import Callback, Event

__version__ = "0.3.0"
__all__ = [
    "Callback", "Detection", "Detections", "Detector", "Event", "UserError", "check_data", "compare", "evaluate",
    "export", "load_detector", "predict", "train",
]  # fmt: skip
_MODULES = {
    "ssd.api": ("check_data", "compare", "evaluate", "export", "load_detector", "predict", "train"),
    "ssd.predict.detector": ("Detector",),
    "ssd.predict.results": ("Detection", "Detections"),
    "ssd.train.callbacks": ("Callback", "Event"),
    "ssd.errors": ("UserError",),
}

# Four public functions share their names with subpackages. Python binds a subpackage's name here when it first imports
# it, which would hide the function. So each is imported at once, and its name is deleted again.
for _package in ("evaluate", "export", "predict", "train"):
    importlib.import_module(f"ssd.{_package}")
    del globals()[_package]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that --help and check-data don't pay for importing torch."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'ssd' has no attribute {name!r}")
