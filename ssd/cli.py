"""The command line's parser and help, which are generated from the settings' schema."""

import argparse
import difflib
import os
import re
import typing
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from ssd import __version__
from ssd.errors import UserError, our_name_for, without_secrets
from ssd.settings.commands import COMMANDS, settings_read_by
from ssd.settings.recipes import coco_detectors, recipe_of
from ssd.settings.resolution import RESTORED_FOR_SCORING, SPEC_SETTINGS, given_values, resolve
from ssd.settings.schema import TOPICS, Settings, aliases_of
from ssd.settings.validation import choices_of, flag_name

DEFAULT_EMA = 0.999  # the decay that --ema gives without a value
# The settings that also have a flag --no-NAME, which sets them to None, with that flag's help.
_SWITCHED_OFF = {"ema": "use the raw weights", "tile": "use whole images, whatever the checkpoint says"}
# The mode for each word that names one: its short name or its full name.
_MODES = {command.short_name: mode for mode, command in COMMANDS.items() if command.short_name}
_MODES |= {mode: mode for mode in COMMANDS}
_OVERVIEW_SETTINGS = "data save time checkpoint resume"


class _Parser(argparse.ArgumentParser):
    """A parser that raises UserError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{without_secrets(message)}. See --help-all.")


def _argument_options(name: str, field: FieldInfo) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a setting.

    Values stay text here, because the settings' validation gives them their types, as it does for a config file.
    """
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    if choices := choices_of(name):
        return {"choices": choices}
    if typing.get_origin(field.annotation) in (list, dict):
        return {"nargs": "*", "action": "extend", "metavar": "X"}
    if name in ("data", "input", "class_thresholds"):
        return {"nargs": "+", "metavar": "NAME=SCORE" if name == "class_thresholds" else "PATH"}
    if name == "time":
        return {"metavar": "DURATION"}
    if name == "image_size":
        return {"metavar": "N|WxH"}
    if name == "ema":
        return {"nargs": "?", "const": DEFAULT_EMA, "metavar": "DECAY"}
    return {"metavar": "TEXT" if field.annotation in (str, str | None) else "N"}


def _overview() -> str:
    """Return the top of `ssd --help`."""
    lines = ["Train, evaluate, benchmark and export SSD object detectors.", ""]
    lines += ["commands, as the first word or with --mode:"]
    for mode, command in COMMANDS.items():
        lines.append(f"  {mode:21}{command.summary}" + f" (also: {command.short_name})" * bool(command.short_name))
    lines += ["", "examples:", *(f"  {COMMANDS[mode].examples[0]}" for mode in ("predict", "check-data", "training"))]
    return "\n".join(lines)


def _default_texts(mode: str | None) -> dict[str, str]:
    """Return by setting the text " (default: ...)" for the help of `mode`. A setting without a default has none."""
    values: dict[str, Any] = {name: field.default for name, field in Settings.model_fields.items()}
    if mode in ("training", "check-data"):  # on the user's own data
        s = resolve({"data": "DATA", "backbone": coco_detectors(on_gpu=False)[0]})
        values = dict(s) | dict.fromkeys(recipe_of(s).decided_later, "chosen from the data and the device")
        values |= {"data": None, "backbone": "yolox-nano, or yolox-s on a GPU"}
    elif mode in ("evaluation", "predict", "export"):
        values |= dict.fromkeys((*SPEC_SETTINGS, *RESTORED_FOR_SCORING, "draw_threshold"), "the model's")
        values["classes"] = None
    texts = values | {name: "on" if value else "off" for name, value in values.items() if isinstance(value, bool)}
    return {name: f" (default: {text})" for name, text in texts.items() if text not in (None, [], {})}


def build_parser(show_all: bool = True, mode: str | None = None) -> argparse.ArgumentParser:
    """Build a parser that takes every flag.

    The arguments affect only its help. That is for one `mode`, or else an overview, and it lists only the common flags
    unless `show_all` is set.
    """
    if mode:
        command = COMMANDS[mode]
        name = command.short_name or mode
        usage = f"%(prog)s {name} {'PATH... ' * bool(command.plain_argument)}[options]"
        examples = "\n  ".join(command.examples)
        description = f"{command.summary[0].upper()}{command.summary[1:]}.\n\nexamples:\n  {examples}"
        shown = settings_read_by(mode) if show_all else set(command.common.split())
        epilog = "" if show_all else f"`ssd {name} --help-all` lists its other flags."
    else:
        usage, description = "%(prog)s [COMMAND] [options]", _overview()
        shown = set(Settings.model_fields if show_all else _OVERVIEW_SETTINGS.split())
        epilog = "The defaults shown are those of --recipe reference.\n" if show_all else ""
        epilog += "`ssd COMMAND --help` shows a command's own flags, and --help-all the rest."
    parser = _Parser(
        prog="ssd",
        usage=usage,
        description=description,
        epilog=epilog,
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("-h", "--help", action="help", help="show the common flags")
    parser.add_argument("--help-all", action="help", help="show every flag, in groups")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}", help="show the version")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings; flags override the file")
    defaults = _default_texts(mode)
    for topic in TOPICS:
        group = parser.add_argument_group(topic.__doc__) if show_all else parser
        for name, field in topic.model_fields.items():
            text = f"{field.description}{defaults.get(name, '')}" if name in shown else argparse.SUPPRESS
            aliases = ["--local_rank"] if name == "local_rank" else aliases_of(field)  # as torch's launcher spells it
            group.add_argument(flag_name(name), *aliases, help=text, **_argument_options(name, field))
            if name in _SWITCHED_OFF:
                text = _SWITCHED_OFF[name] if name in shown else argparse.SUPPRESS
                group.add_argument(f"--no-{name}", dest=name, action="store_const", const=None, help=text)
    return parser


def _mode_for_help(arguments: Sequence[str]) -> str | None:
    """Return the mode whose help the arguments ask for, if they do."""
    if {"-h", "--help", "--help-all"}.isdisjoint(arguments):
        return None
    words = [word for argument in arguments for word in argument.split("=")]
    named = [word for before, word in zip(["--mode", *words], words) if before == "--mode" and word in _MODES]
    return _MODES[named[0]] if named else None


def _flag_hint(word: str, flags: list[str]) -> str:
    """Suggest the flag that the user meant by a wrong one, or by a setting in another trainer's form: `conf=0.3`."""
    key = word.partition("=")[0].lstrip("-").replace("_", "-").lower()
    completed = sorted((flag for flag in flags if flag.startswith(f"--{key}")), key=len)
    nearest = completed or difflib.get_close_matches(f"--{key}", flags, n=1, cutoff=0.7)
    ours = our_name_for(key, as_flag=True) or next(iter(nearest), None)
    return f"Did you mean {ours}?" if ours and key else "See --help-all."


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the settings that the user gave as flags, in the config file or as positional words, unvalidated."""
    parser = build_parser("--help-all" in arguments, _mode_for_help(arguments))
    namespace, words = parser.parse_known_args(arguments)
    flags = vars(namespace)
    known = list(parser._option_string_actions)
    for word in words:
        if re.match(r"-|\w+=", word) and not os.path.exists(word):
            raise UserError(f"{word.partition('=')[0]} is not a flag. {_flag_hint(word, known)}")
    if words and words[0] in _MODES and ("mode" not in flags or words[0] == arguments[0]):
        command = words.pop(0)
        if flags.setdefault("mode", _MODES[command]) != _MODES[command]:
            raise UserError(f"{command} and --mode {flags['mode']} are two modes. Give one.")
    values = given_values(flags.pop("config", None), flags)
    if not words:
        return values
    if (mode := values.get("mode")) in tuple(COMMANDS) and (name := COMMANDS[str(mode)].plain_argument):
        return values | {name: words + flags.get(name, [])}
    close = [] if "mode" in flags else difflib.get_close_matches(words[0], _MODES, n=1, cutoff=0.5)
    remedy = f"Did you mean {close[0]}?" if close else "Put its flag before it, such as --data. See --help."
    raise UserError(f"{without_secrets(words[0])} is not a mode, and belongs to no flag. {remedy}")
