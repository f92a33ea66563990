"""Validating raw values against the schema, with errors that name the flag or the file."""

import difflib
import re
import reprlib
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from ssd.errors import UserError, our_name_for, without_secrets
from ssd.settings.recipes import RECIPES
from ssd.settings.schema import Settings


def flag_name(key: str) -> str:
    """Return a setting's flag, such as "--batch-size" for "batch_size"."""
    return "--" + key.replace("_", "-")


def choices_of(name: str) -> tuple[str, ...]:
    """Return the allowed values of a setting that takes one of a few words, or () for any other setting."""
    kind = Settings.model_fields[name].annotation
    if name == "recipe":
        return tuple(RECIPES)
    return get_args(kind) if get_origin(kind) is Literal else ()


def validate(values: Mapping[str, Any], source: str = "") -> Settings:
    """Convert raw values to Settings, or raise a UserError about the first invalid one. No recipe is applied.

    `source` is a prefix such as "config.yaml: " for values from a file. Without it, an error names the flag.
    """
    for name, value in values.items():
        texts = value if name in ("data", "input") and isinstance(value, list) else [value]
        if any(isinstance(text, str) and not text.strip() for text in texts):
            setting = source + name if source else flag_name(name)
            raise UserError(f"{setting} is empty. Give it a value, or leave it out. Is a shell variable unset?")
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first_error = error.errors(include_url=False)[0]
    key, *inside = (str(part) for part in first_error["loc"])
    setting = source + key if source else flag_name(key)
    # pydantic's location also holds list indices and the names of types, which would mean nothing to the user.
    nested_keys = [part for part in inside if not (part.isdigit() or "[" in part)]
    where = " ".join([setting, *nested_keys])
    if first_error["type"] == "extra_forbidden":
        close = [] if inside else difflib.get_close_matches(key, Settings.model_fields, n=1)
        suggestion = ("" if inside else our_name_for(key, as_flag=False)) or next(iter(close), "")
        where = where if source or inside else key  # an unknown key without a file is a keyword argument, not a flag
        raise UserError(
            f"{where} is not a setting. " + (f"Did you mean {suggestion}?" if suggestion else "See --help-all.")
        )
    value = without_secrets(first_error["input"]) if isinstance(first_error["input"], str) else first_error["input"]
    remedy = first_error["msg"].removeprefix("Value error, ")
    if key in ("score_threshold", "draw_threshold") and re.search("[=:]|per-class", str(value)):
        remedy = "It takes one number. For thresholds by class in predict, use --class-thresholds"
    raise UserError(f"{where} can't be {reprlib.repr(value)}. {remedy}.")
