"""The trained model of --checkpoint, for the modes that train nothing."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ssd.choices import is_onnx, is_repository
from ssd.errors import UserError, brief, without_secrets
from ssd.model.network import SSD
from ssd.predict.exported_model import OnnxModel
from ssd.predict.model import Model
from ssd.predict.onnx_file import OnnxFile, parse_onnx
from ssd.predict.thresholds import Validated
from ssd.predict.torch_model import TorchModel
from ssd.predict.transformers_model import TransformersModel
from ssd.runtime.device import default_device, named_device
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime, start_runtime
from ssd.settings.resolution import SPEC_SETTINGS, for_trained_model, with_stored
from ssd.settings.schema import Settings
from ssd.spec import size_text
from ssd.storage.checkpoint import Checkpoint
from ssd.storage.checkpoint_reader import read_checkpoint
from ssd.storage.origin import Origin, as_metadata, from_metadata
from ssd.storage.remote import read_location

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    model: Model
    runtime: Runtime
    settings: Settings  # as the model completes them
    origin: Origin


def trained_checkpoint(settings: Settings, ranks: Ranks) -> Checkpoint:
    if not (location := settings.checkpoint):
        raise UserError(f"--mode {settings.mode} needs a model. Give one with --checkpoint, such as runs/NAME/best.pt.")
    checkpoint = ranks.from_first(lambda: read_checkpoint(location))
    log.info(f"Loaded {checkpoint.describe()}")
    return checkpoint


def _completed(settings: Settings, file: Checkpoint | OnnxFile | TransformersModel, origin: Origin) -> Settings:
    settings = for_trained_model(settings, origin.settings, file.spec, origin.metrics)
    if settings.backbone != file.spec.backbone:
        raise UserError(f"{file.source} holds a {file.spec.backbone}, not a {settings.backbone}. Leave --backbone out.")
    for part in ("neck", "head"):
        if (given := getattr(settings, part)) != (stored := getattr(file.spec, part)):
            raise UserError(f"{file.source} has the {part} {stored}, not {given}. Leave --{part} out.")
    return settings


def trained_network(settings: Settings, checkpoint: Checkpoint) -> tuple[SSD, Settings]:
    """The network, with the EMA's weights if it has them, and the settings as the checkpoint completes them."""
    settings = _completed(settings, checkpoint, checkpoint.origin)
    if settings.image_size != checkpoint.spec.image_size and not settings.keep_aspect:
        sizes = size_text(checkpoint.spec.image_size), size_text(settings.image_size)
        log.warning(
            "The model was trained at {} px and now runs at {} px, which usually costs accuracy.".format(*sizes)
        )
    if settings.ema is not None and settings.ema != checkpoint.settings.get("ema"):
        log.warning("--ema has no effect on a trained model. Only --no-ema has: it takes the raw weights.")
    use_ema = not settings.chosen("ema") or settings.ema is not None
    if use_ema and checkpoint.ema_weights:
        log.info("Using its EMA weights; --no-ema takes the raw ones.")
    return checkpoint.network(use_ema, **{name: getattr(settings, name) for name in SPEC_SETTINGS}), settings


def _load_onnx(location: str, settings: Settings, ranks: Ranks) -> Loaded:
    file = ranks.from_first(lambda: parse_onnx(read_location(location, "--checkpoint"), without_secrets(location)))
    try:
        origin = from_metadata(file.metadata, file.source)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise file.damaged(brief(error)) from None
    log.info(f"Loaded {file.describe()}. It runs in ONNX Runtime, on the CPU.")
    s = _completed(settings, file, origin)
    if s.chosen("ema") and s.ema is None:
        log.warning("--no-ema has no effect on an ONNX model. Give it to --mode export.")
    runtime = replace(start_runtime(s, ranks, s.deterministic), precision=file.precision)
    spec = replace(file.spec, **{name: getattr(s, name) for name in SPEC_SETTINGS})
    with ranks.together():
        return Loaded(OnnxModel(file, spec, torch.get_num_threads()), runtime, s, origin)


def _load_repository(location: str, settings: Settings, ranks: Ranks) -> Loaded:
    with ranks.together():
        model = TransformersModel(location)
    log.info(f"Loaded {location}: {model.spec.describe()}. It runs in transformers.")
    usual = {"draw_threshold": model.validated.usual}
    s = with_stored(_completed(settings, model, Origin()), usual, usual)
    if s.image_size != model.spec.image_size:
        raise UserError(f"{location} resizes images in its own way. Leave --image-size out.")
    runtime = replace(start_runtime(s, ranks, s.deterministic), precision="fp32")
    return Loaded(model.ready(runtime.device, {name: getattr(s, name) for name in SPEC_SETTINGS}), runtime, s, Origin())


def load_model(settings: Settings, ranks: Ranks) -> Loaded:
    """The model of --checkpoint, of any kind, with its runtime started."""
    if is_onnx(location := settings.checkpoint or ""):
        return _load_onnx(location, settings, ranks)
    if ranks.from_first(lambda: is_repository(location)):
        return _load_repository(location, settings, ranks)
    checkpoint = trained_checkpoint(settings, ranks)
    network, s = trained_network(settings, checkpoint)
    runtime = start_runtime(s, ranks, s.deterministic)
    model = TorchModel(network, runtime, bool(s.compile), s.cuda_graph)
    model.validated = Validated.from_metadata(as_metadata(checkpoint.origin))
    return Loaded(model, runtime, s, checkpoint.origin)


def model_for_program(location: str, device: str | torch.device | None, changes: dict[str, Any]) -> Model:
    """For `ssd.load_detector`: in fp32, and with the process's switches left alone. `changes` are to its spec."""
    runtime = Runtime(named_device(device) if device else default_device())
    if is_repository(location):
        return TransformersModel(location).ready(runtime.device, changes)
    checkpoint = read_checkpoint(location, "The checkpoint")
    model = TorchModel(checkpoint.network(**changes), runtime)
    model.validated = Validated.from_metadata(as_metadata(checkpoint.origin))
    return model
