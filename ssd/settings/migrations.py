"""Settings as config.yaml and checkpoints store them: with a version, and migrated when they are read.

To rename, remove or reinterpret a setting, append a function to MIGRATIONS. That raises the version.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ssd.errors import UserError, without_secrets
from ssd.settings.schema import REFERENCE_BATCH, Settings
from ssd.settings.validation import validate

Values = dict[str, Any]
VERSION_KEY = "settings_version"  # version 1 had no such key
READING_OF_VERSION_2 = {"split_by": "name", "unlabelled_images": "background", "unlabelled_classes": "background"}


def written_by_a_run(values: Mapping[str, Any]) -> bool:
    """A run stores every setting, and so also this one, which no person would put in a file."""
    return "local_rank" in values


def _from_version_1(values: Values, ranks: int) -> Values:
    """Version 1 scaled every rate linearly with the batch, and stored a flag that was given as "" as it was."""
    if not written_by_a_run(values):
        return values
    return {"lr_scaling": "linear"} | {name: None if value == "" else value for name, value in values.items()}


def _from_version_2(values: Values, ranks: int) -> Values:
    """Version 2's EMA did not warm up, and it scaled a rule's `lr` linearly even where the run's went by the root."""
    if not written_by_a_run(values):
        return values
    values = READING_OF_VERSION_2 | {"swap_sides": False} | values
    if values.get("ema_end") is None:
        values = values | {"ema_end": values.get("ema")}  # a decay with a schedule has no warm-up
    if values.get("lr_scaling") != "sqrt" or not values.get("param_rules"):
        return values
    s = validate({name: values[name] for name in ("batch_size", "accumulate", "param_rules") if name in values})
    factor = math.sqrt(s.batch_size * s.accumulate * ranks / REFERENCE_BATCH)
    rules = [rule | {"lr": rule["lr"] and rule["lr"] * factor} for rule in s.plain()["param_rules"]]
    return values | {"param_rules": rules}


def _from_version_3(values: Values, ranks: int) -> Values:
    """Version 3 stretched every image, and had none of these other settings."""
    if not written_by_a_run(values):
        return values
    return {"keep_aspect": False, "box_voting": False, "agnostic_nms": False, "mosaic_balance": 0.0} | values


# Each leads to the next version.
MIGRATIONS: list[Callable[[Values, int], Values]] = [_from_version_1, _from_version_2, _from_version_3]


def current_version() -> int:
    return len(MIGRATIONS) + 1


def stored_form(settings: Settings) -> Values:
    """A URL is stored without its query, where a signature would be."""
    values = settings.plain()
    urls = {key: without_secrets(values[key]) for key in ("checkpoint", "load_from", "sync_to") if values[key]}
    return {VERSION_KEY: current_version()} | values | urls


def migrate(stored: Mapping[str, Any], source: object, ranks: int = 1) -> Values:
    """The stored values as today's schema names them, without the version. Only a checkpoint knows its `ranks`."""
    values = dict(stored)
    version = str(values.pop(VERSION_KEY, 1))
    if version not in map(str, range(1, current_version() + 1)):
        raise UserError(
            f"{source} has {VERSION_KEY} {version[:20]}, and this release reads versions 1 to {current_version()}. "
            "Upgrade the trainer to open it."
        )
    for migration in MIGRATIONS[int(version) - 1 :]:
        values = migration(values, ranks)
    return values
