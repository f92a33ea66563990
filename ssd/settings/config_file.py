"""Reading a YAML file of settings."""

import os
import typing
from pathlib import Path
from typing import Any

from ssd.errors import UserError
from ssd.files import read_yaml
from ssd.settings.migrations import migrate
from ssd.settings.schema import YAML_NULLS, Settings, aliases_of
from ssd.settings.validation import validate

# For these settings a blank value is an error, and not None. A template whose variable is unset leaves them blank,
# and the run would then quietly do something else.
_NEVER_BLANK = ("data",)


def _settings_by_key() -> dict[str, str]:
    """Map each allowed key to its setting. A key may be any alias of a flag, so `lr` means `learning_rate`."""
    names = {name: name for name in Settings.model_fields}
    for name, field in Settings.model_fields.items():
        names |= {alias.lstrip("-"): name for alias in aliases_of(field)}
    return names


def _normalise_keys(content: dict[str, Any]) -> dict[str, Any]:
    """Rename a file's keys to the settings' names, resolve the `no_...` keys, and turn YAML's nulls into None."""
    names = _settings_by_key()
    values = {}
    for key, value in content.items():
        key = key.lstrip("-").replace("-", "_")
        if key.startswith("no_") and key[3:] in names:  # `no_flip: true`, like the flag
            if value not in ("true", "True", "yes"):
                continue
            value = "null" if key in ("no_ema", "no_tile") else "false"
            key = key[3:]
        name = names.get(key, key)
        is_null = value in YAML_NULLS and (value or name not in _NEVER_BLANK)
        values[name] = None if is_null else value
    return values


def _as_container(name: str, value: Any) -> Any:
    """For a list or mapping setting, turn None into an empty one. For a list, turn a string into a list of one."""
    kind = typing.get_origin(Settings.model_fields[name].annotation) if name in Settings.model_fields else None
    if value is None:
        return kind() if kind in (list, dict) else None
    return [value] if kind is list and isinstance(value, str) else value


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read, migrate and validate a config file, and return its values under their settings' names."""
    if not os.fspath(path):
        raise UserError("--config is empty. Name a YAML file, or leave it out. Is a shell variable unset?")
    if not Path(path).expanduser().exists():
        raise UserError(f"--config {path} does not exist. Check the path, which is taken from {Path.cwd()}.")
    content = read_yaml(Path(path).expanduser())
    if not isinstance(content, dict):
        raise UserError(f"--config {path} must hold `key: value` lines, such as `epochs: 10`.")
    values = {name: _as_container(name, value) for name, value in migrate(_normalise_keys(content), path).items()}
    validate(values, source=f"{path}: ")
    return values
