"""The command line, generated from the settings."""

import argparse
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
_INTRODUCTION = """\
Train, evaluate, benchmark and export SSD object detectors.

modes (--mode):
  training             train a model; this is the default, and without --data it runs a demo
  evaluation           score a checkpoint on labelled data
  predict              find objects in pictures and videos, or pre-label them
  export               write a checkpoint as ONNX or in another format
  check-data           say what a data set holds, and what is wrong with it
  compare              put several runs side by side on one page
  benchmark-training   measure this machine's training speed
  benchmark-inference  measure its inference speed
  self-test            try each decoder, precision and runner of this machine
  download-weights     fetch pretrained weights for a machine without internet

examples:
  ssd --mode check-data --data my-photos
  ssd --data my-photos --save runs/mine
  ssd --resume --save runs/mine
  ssd --mode predict --checkpoint runs/mine/best.pt --input new-photos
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
    if name == "data":
        return {"nargs": "+", "metavar": "PATH"}
    if name == "image_size":
        return {"metavar": "N|WxH"}
    if name == "ema":
        return {"nargs": "?", "const": DEFAULT_EMA, "metavar": "DECAY"}
    return {"metavar": "TEXT" if field.annotation in (str, str | None) else "N"}


def build_parser(show_all: bool = True) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ssd",
        usage="%(prog)s [--mode MODE] [--data FOLDER] [options]",
        description=_INTRODUCTION,
        epilog=_DEFAULTS if show_all else f"{_DEFAULTS}\n{_MORE}",
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=32),
        argument_default=argparse.SUPPRESS,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help="show the common flags")
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every flag, in groups")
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


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        build_parser().print_help()
        parser.exit()


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """What the user gave, by flag or in the config file."""
    flags = vars(build_parser(show_all=False).parse_args(arguments))
    return given_values(flags.pop("config", None), flags)
