"""The trained model of --checkpoint, for the modes that train nothing."""

import logging
from dataclasses import replace

from ssd.engine.inference.onnx_model import OnnxModel
from ssd.engine.inference.predictor import Inference, Model
from ssd.engine.runtime.ranks import Ranks
from ssd.engine.runtime.runtime import start_runtime
from ssd.engine.storage.checkpoint import Checkpoint
from ssd.engine.storage.checkpoint_reader import read_checkpoint
from ssd.engine.storage.onnx_file import OnnxFile, read_onnx
from ssd.errors import UserError
from ssd.files import is_onnx
from ssd.model.network import SSD
from ssd.settings.resolution import SPEC_SETTINGS, for_trained_model
from ssd.settings.schema import Settings
from ssd.spec import size_text

log = logging.getLogger(__name__)


def trained_checkpoint(settings: Settings, ranks: Ranks) -> Checkpoint:
    if not (location := settings.checkpoint):
        raise UserError(f"--mode {settings.mode} needs a model. Give one with --checkpoint, such as runs/NAME/best.pt.")
    checkpoint = ranks.from_first(lambda: read_checkpoint(location))
    log.info(f"Loaded {checkpoint.describe()}")
    return checkpoint


def trained_file(settings: Settings, ranks: Ranks) -> Checkpoint | OnnxFile:
    if not is_onnx(location := settings.checkpoint or ""):
        return trained_checkpoint(settings, ranks)
    file = ranks.from_first(lambda: read_onnx(location))
    log.info(f"Loaded {file.describe()}. It runs in ONNX Runtime, on the CPU.")
    return file


def _completed(settings: Settings, file: Checkpoint | OnnxFile) -> Settings:
    settings = for_trained_model(settings, file.origin.settings, file.spec, file.origin.metrics)
    if settings.backbone != file.spec.backbone:
        raise UserError(f"{file.source} holds a {file.spec.backbone}, not a {settings.backbone}. Leave --backbone out.")
    for part in ("neck", "head"):
        if (given := getattr(settings, part)) != (stored := getattr(file.spec, part)):
            raise UserError(f"{file.source} has the {part} {stored}, not {given}. Leave --{part} out.")
    return settings


def trained_network(settings: Settings, checkpoint: Checkpoint) -> tuple[SSD, Settings]:
    """The network, with the EMA's weights if it has them, and the settings as the checkpoint completes them."""
    settings = _completed(settings, checkpoint)
    if settings.image_size != checkpoint.spec.image_size:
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


def onnx_model(settings: Settings, file: OnnxFile, ranks: Ranks) -> tuple[OnnxModel, Settings]:
    s = _completed(settings, file)
    if s.image_size != file.spec.image_size:
        raise UserError(
            f"{file.source} takes only images of {size_text(file.spec.image_size)} px. Leave --image-size out, or "
            "export the checkpoint again with it."
        )
    if s.chosen("ema") and s.ema is None:
        log.warning("--no-ema has no effect on an ONNX model. Give it to --mode export.")
    runtime = start_runtime(s, ranks, s.deterministic)
    with ranks.together():
        return OnnxModel(file, replace(file.spec, **{name: getattr(s, name) for name in SPEC_SETTINGS}), runtime), s


def model_of(settings: Settings, file: Checkpoint | OnnxFile, ranks: Ranks) -> tuple[Model, Settings]:
    if isinstance(file, OnnxFile):
        return onnx_model(settings, file, ranks)
    network, s = trained_network(settings, file)
    return Inference(network, start_runtime(s, ranks, s.deterministic), bool(s.compile), s.cuda_graph), s


def trained_model(settings: Settings, ranks: Ranks) -> tuple[Model, Settings]:
    """The model of --checkpoint, of either kind, with its runtime started; and the settings as it completes them."""
    return model_of(settings, trained_file(settings, ranks), ranks)
