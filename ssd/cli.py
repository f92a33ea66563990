"""The command line, generated from the settings."""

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
from ssd.errors import UserError, without_secrets
from ssd.settings.resolution import given_values
from ssd.settings.schema import TOPICS, aliases_of
from ssd.settings.validation import choices_of, flag_name

DEFAULT_EMA = 0.999
COMMON_SETTINGS = (
    "recipe", "save", "seed", "data", "backbone", "image_size", "epochs", "batch_size", "learning_rate", "checkpoint",
    "resume", "load_from", "input", "export_format",
)  # fmt: skip
_SWITCHED_OFF = {"ema": "use the raw weights", "tile": "use whole images, whatever the checkpoint says"}
_COMMANDS = {"train": "training", "evaluate": "evaluation"} | {mode: mode for mode in choices_of("mode")}
_PLAIN_ARGUMENTS = {"predict": "input", "compare": "runs"}
# What other trainers call our settings.
_OURS_FOR = {
    "conf": "--score-threshold, or --draw-threshold for what predict draws and counts",
    "iou": "--nms-iou", "imgsz": "--image-size", "img": "--image-size",
    "source": "--input", "batch": "--batch-size", "workers": "--num-workers", "lr0": "--learning-rate",
    "project": "--save", "name": "--save", "output": "--save",
    **dict.fromkeys(("weights", "model"), "--checkpoint, or --load-from to train from it"),
    "device": "--no-cuda, or the variable CUDA_VISIBLE_DEVICES to choose a GPU",
}  # fmt: skip
_INTRODUCTION = """\
Train, evaluate, benchmark and export SSD object detectors.

modes, as the first word or with --mode:
  training             train a model (also: train); this is the default, and a demo without --data
  evaluation           score a checkpoint on labelled data (also: evaluate)
  predict              find objects in pictures and videos, or pre-label them
  export               write a checkpoint as ONNX or in another format
  check-data           say what a data set holds, and what is wrong with it
  compare              put several runs side by side on one page
  benchmark-training   measure this machine's training speed
  benchmark-inference  measure its inference speed
  self-test            try each decoder, precision and runner of this machine
  download-weights     fetch pretrained weights for a machine without internet

examples:
  ssd predict photo.jpg
  ssd train --data my-photos --save runs/mine
  ssd train --resume --save runs/mine
  ssd predict new-photos --checkpoint runs/mine/best.pt
  torchrun --nproc-per-node 8 -m ssd.main --data /data/coco"""
_DEFAULTS = "The defaults shown are those of --recipe reference."
_MORE = "--help-all lists the other flags."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{without_secrets(message)}. See --help-all.")


def _options(name: str, field: FieldInfo) -> dict[str, Any]:
    """Values stay text here: the settings give them their types, as they do for a config file."""
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    if choices := choices_of(name):
        return {"choices": choices}
    if typing.get_origin(field.annotation) in (list, dict):
        return {"nargs": "*", "action": "extend", "metavar": "X"}
    if name in ("data", "input", "class_thresholds"):
        return {"nargs": "+", "metavar": "NAME=SCORE" if name == "class_thresholds" else "PATH"}
    if name == "image_size":
        return {"metavar": "N|WxH"}
    if name == "ema":
        return {"nargs": "?", "const": DEFAULT_EMA, "metavar": "DECAY"}
    return {"metavar": "TEXT" if field.annotation in (str, str | None) else "N"}


def build_parser(show_all: bool = True) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ssd",
        usage="%(prog)s [MODE] [--data FOLDER] [options]",
        description=_INTRODUCTION,
        epilog=_DEFAULTS if show_all else f"{_DEFAULTS}\n{_MORE}",
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("-h", "--help", action="help", help="show the common flags")
    parser.add_argument("--help-all", action="help", help="show every flag, in groups")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}", help="show the version")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings; a flag beats the file")
    for topic in TOPICS:
        group = parser.add_argument_group(topic.__doc__) if show_all else parser
        for name, field in topic.model_fields.items():
            default = "" if field.default in (None, [], {}) else f" (default: {field.default})"
            shown = show_all or name in COMMON_SETTINGS
            text = f"{field.description}{default}" if shown else argparse.SUPPRESS
            aliases = ["--local_rank"] if name == "local_rank" else aliases_of(field)  # as torch's launcher spells it
            group.add_argument(flag_name(name), *aliases, help=text, **_options(name, field))
            if name in _SWITCHED_OFF:
                text = _SWITCHED_OFF[name] if shown else argparse.SUPPRESS
                group.add_argument(f"--no-{name}", dest=name, action="store_const", const=None, help=text)
    return parser


def _hint(word: str, flags: list[str]) -> str:
    """For a wrong flag, or a setting written as other trainers take it: `conf=0.3`."""
    key = word.partition("=")[0].lstrip("-").replace("_", "-").lower()
    completed = sorted((flag for flag in flags if flag.startswith(f"--{key}")), key=len)
    nearest = completed or difflib.get_close_matches(f"--{key}", flags, n=1, cutoff=0.7)
    ours = _OURS_FOR.get(key) or next(iter(nearest), None)
    return f"Did you mean {ours}?" if ours and key else "See --help-all."


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """What the user gave: by flag, in the config file, or as plain words."""
    parser = build_parser(show_all="--help-all" in arguments)
    namespace, words = parser.parse_known_args(arguments)
    flags, known = vars(namespace), list(parser._option_string_actions)
    for word in words:
        if re.match(r"-|\w+=", word) and not os.path.exists(word):
            raise UserError(f"{word.partition('=')[0]} is no flag. {_hint(word, known)}")
    if words and words[0] in _COMMANDS and ("mode" not in flags or words[0] == arguments[0]):
        command = words.pop(0)
        if flags.setdefault("mode", _COMMANDS[command]) != _COMMANDS[command]:
            raise UserError(f"{command} and --mode {flags['mode']} are two modes. Give one.")
    values = given_values(flags.pop("config", None), flags)
    if not words:
        return values
    if name := _PLAIN_ARGUMENTS.get(values.get("mode", "")):
        return values | {name: words + flags.get(name, [])}
    close = [] if "mode" in flags else difflib.get_close_matches(words[0], _COMMANDS, n=1, cutoff=0.5)
    remedy = f"Did you mean {close[0]}?" if close else "Put its flag before it, such as --data. See --help."
    raise UserError(f"{without_secrets(words[0])} is no mode, and belongs to no flag. {remedy}")
