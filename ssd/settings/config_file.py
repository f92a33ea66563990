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

# A template whose variable is unset leaves these blank, and the run would then quietly do something else.
_NEVER_BLANK = ("data",)


def _settings_by_key() -> dict[str, str]:
    """A key may be spelled as any of its setting's flags, so `lr` is `learning_rate`."""
    names = {name: name for name in Settings.model_fields}
    for name, field in Settings.model_fields.items():
        names |= {alias.lstrip("-"): name for alias in aliases_of(field)}
    return names


def _named_values(content: dict[str, Any]) -> dict[str, Any]:
    names, values = _settings_by_key(), {}
    for key, value in content.items():
        key = key.lstrip("-").replace("-", "_")
        if key.startswith("no_") and key[3:] in names:  # `no_flip: true`, like the flag
            if value not in ("true", "True", "yes"):
                continue
            value = "null" if key in ("no_ema", "no_tile") else "false"
            key = key[3:]
        name = names.get(key, key)
        values[name] = None if value in YAML_NULLS and (value or name not in _NEVER_BLANK) else value
    return values


def _shaped(name: str, value: Any) -> Any:
    """Nothing becomes an empty list, and a single value a list of one, where the setting takes one."""
    kind = typing.get_origin(Settings.model_fields[name].annotation) if name in Settings.model_fields else None
    if value is None:
        return kind() if kind in (list, dict) else None
    return [value] if kind is list and isinstance(value, str) else value


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A config file's values, under their settings' names."""
    if not os.fspath(path):
        raise UserError("--config is empty. Name a YAML file, or leave it out. Is a shell variable unset?")
    if not Path(path).expanduser().exists():
        raise UserError(f"--config {path} does not exist. Check the path, which is taken from {Path.cwd()}.")
    content = read_yaml(Path(path).expanduser())
    if not isinstance(content, dict):
        raise UserError(f"--config {path} must hold `key: value` lines, such as `epochs: 10`.")
    values = {name: _shaped(name, value) for name, value in migrate(_named_values(content), path).items()}
    validate(values, source=f"{path}: ")
    return values
