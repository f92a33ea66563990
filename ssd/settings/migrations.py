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


def is_written_by_run(values: Mapping[str, Any]) -> bool:
    """Return whether a run stored these values, rather than a person writing them.

    A run stores every setting, including `local_rank`, which no person would put in a file.
    """
    return "local_rank" in values


def _from_version_1(values: Values, ranks: int) -> Values:
    """Migrate to version 2. Version 1 scaled every learning rate linearly, and stored an empty flag as ""."""
    if not is_written_by_run(values):
        return values
    return {"lr_scaling": "linear"} | {name: None if value == "" else value for name, value in values.items()}


def _from_version_2(values: Values, ranks: int) -> Values:
    """Migrate to version 3.

    Version 2 read data as READING_OF_VERSION_2 says, and never swapped left and right classes. Its EMA did not warm up.
    It scaled a rule's `lr` linearly with the batch, even where the run's own rate scaled with the square root.
    """
    if not is_written_by_run(values):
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
    """Migrate to version 4. Version 3 stretched every image, and had none of the other settings added here."""
    if not is_written_by_run(values):
        return values
    return {"keep_aspect": False, "box_voting": False, "agnostic_nms": False, "mosaic_balance": 0.0} | values


# Each function converts from one version to the next, starting at version 1.
MIGRATIONS: list[Callable[[Values, int], Values]] = [_from_version_1, _from_version_2, _from_version_3]


def current_version() -> int:
    """Return the settings version that this release writes."""
    return len(MIGRATIONS) + 1


def stored_form(settings: Settings) -> Values:
    """Return the settings as config.yaml and checkpoints store them: as plain values, with the version.

    A URL is stored without its query string, which may hold a signature.
    """
    values = settings.plain()
    urls = {key: without_secrets(values[key]) for key in ("checkpoint", "load_from", "sync_to") if values[key]}
    return {VERSION_KEY: current_version()} | values | urls


def migrate(stored: Mapping[str, Any], source: object, ranks: int = 1) -> Values:
    """Convert stored settings of any version to the current schema, and drop the version key.

    `source` names the file in errors. `ranks` is the stored run's number of ranks, which only a checkpoint records.
    """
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
