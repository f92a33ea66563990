"""Giving values their types, with an error that names the flag or the file."""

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
    return "--" + key.replace("_", "-")


def choices_of(name: str) -> tuple[str, ...]:
    """The values that a setting can have, if they are a few words."""
    kind = Settings.model_fields[name].annotation
    return tuple(RECIPES) if name == "recipe" else get_args(kind) if get_origin(kind) is Literal else ()


def validate(values: Mapping[str, Any], source: str = "") -> Settings:
    for name, value in values.items():
        texts = value if name in ("data", "input") and isinstance(value, list) else [value]
        if any(isinstance(text, str) and not text.strip() for text in texts):
            setting = source + name if source else flag_name(name)
            raise UserError(f"{setting} is empty. Give it a value, or leave it out. Is a shell variable unset?")
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
    key, *inside = (str(part) for part in fault["loc"])
    setting = source + key if source else flag_name(key)
    where = " ".join([setting, *(part for part in inside if not (part.isdigit() or "[" in part))])  # nor a type's name
    if fault["type"] == "extra_forbidden":
        close = [] if inside else difflib.get_close_matches(key, Settings.model_fields, n=1)
        ours = ("" if inside else our_name_for(key, as_flag=False)) or next(iter(close), "")
        where = where if source or inside else key  # a Python keyword
        raise UserError(f"{where} is no setting. " + (f"Did you mean {ours}?" if ours else "See --help-all."))
    value = without_secrets(fault["input"]) if isinstance(fault["input"], str) else fault["input"]
    remedy = fault["msg"].removeprefix("Value error, ")
    if key in ("score_threshold", "draw_threshold") and re.search("[=:]|per-class", str(value)):
        remedy = "It takes one number. For thresholds by class in predict, use --class-thresholds"
    raise UserError(f"{where} can't be {reprlib.repr(value)}. {remedy}.")
