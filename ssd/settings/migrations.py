"""Settings as config.yaml and checkpoints store them: with a version, and migrated when they are read.

To rename, remove or reinterpret a setting, append a function to MIGRATIONS. That raises the version.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ssd.errors import UserError, without_secrets
from ssd.settings.schema import Settings

Values = dict[str, Any]
VERSION_KEY = "settings_version"  # version 1 had no such key


def written_by_a_run(values: Mapping[str, Any]) -> bool:
    """A run stores every setting, and so also this one, which no person would put in a file."""
    return "local_rank" in values


def _from_version_1(values: Values) -> Values:
    """Version 1 scaled every rate linearly with the batch, and stored a flag that was given as "" as it was."""
    if written_by_a_run(values):
        values = {name: None if value == "" else value for name, value in values.items()}
    return {"lr_scaling": "linear"} | values if "learning_rate" in values else values


MIGRATIONS: list[Callable[[Values], Values]] = [_from_version_1]  # from version 1 to 2, and so on


def current_version() -> int:
    return len(MIGRATIONS) + 1


def stored_form(settings: Settings) -> Values:
    """A URL is stored without its query, where a signature would be."""
    values = settings.plain()
    urls = {key: without_secrets(values[key]) for key in ("checkpoint", "load_from", "sync_to") if values[key]}
    return {VERSION_KEY: current_version()} | values | urls


def migrate(stored: Mapping[str, Any], source: object) -> Values:
    """The stored values as today's schema names them, without the version."""
    values = dict(stored)
    version = str(values.pop(VERSION_KEY, 1))
    if version not in map(str, range(1, current_version() + 1)):
        raise UserError(
            f"{source} has {VERSION_KEY} {version[:20]}, and this release reads versions 1 to {current_version()}. "
            "Upgrade the trainer to open it."
        )
    for migration in MIGRATIONS[int(version) - 1 :]:
        values = migration(values)
    return values
