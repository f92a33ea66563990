"""Loading a model of any kind: a checkpoint, an ONNX or ncnn export, or a Hugging Face repository.

A program may have only NumPy, Pillow and an export's runtime. So all else is imported where it is needed.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ssd.choices import is_export, is_repository
from ssd.errors import UserError, brief
from ssd.predict.export_file import ExportFile, read_export
from ssd.predict.exported_model import ExportInRuntime
from ssd.predict.model import Model
from ssd.predict.thresholds import ValidatedThresholds
from ssd.runtime.hardware import BareRuntime, allowed_threads, usable_cores
from ssd.spec import size_text

if TYPE_CHECKING:
    from ssd.model.network import SSD
    from ssd.predict.transformers_model import TransformersModel
    from ssd.runtime.ranks import Ranks
    from ssd.runtime.runtime import Runtime
    from ssd.settings.schema import Settings
    from ssd.storage.checkpoint import Checkpoint
    from ssd.storage.origin import Origin

    ModelFile = ExportFile | Checkpoint | TransformersModel

log = logging.getLogger(__name__)
MOST_WORKERS = 4  # more would mostly wait for Python's lock


def _read_bytes(location: str, flag: str) -> bytes:
    if "://" in location:
        from ssd.storage.remote import fetch

        return fetch(location, flag)
    try:
        return Path(location).expanduser().read_bytes()
    except OSError as error:
        cause = "is not there" if isinstance(error, FileNotFoundError) else f"can't be read: {error.strerror}"
        raise UserError(f"{flag} {location} {cause}. Check the path.") from None


def read_model(location: str, flag: str = "--checkpoint") -> ModelFile:
    """Read what a path, a URL or a name stands for. `flag` is what an error calls it."""
    if is_export(location):
        return read_export(location, lambda place: _read_bytes(place, flag))
    if is_repository(location):
        from ssd.predict.transformers_model import TransformersModel

        return TransformersModel(location)
    from ssd.storage.checkpoint_reader import read_checkpoint

    return read_checkpoint(location, flag)


def load_model(
    file: ModelFile, changes: Mapping[str, Any], runtime: BareRuntime, use_ema: bool = True, **tuning: Any
) -> Model:
    """Make a model ready to run.

    Args:
        changes: To its spec, such as another `image_size`.
        runtime: Where it runs. Anything but an export needs torch's `Runtime`.
        tuning: `compiled` and `cuda_graph`, for a checkpoint.
    """
    if isinstance(file, ExportFile):
        return ExportInRuntime(file, replace(file.spec, **changes), runtime.threads)
    from ssd.predict.torch_model import TorchModel
    from ssd.runtime.runtime import Runtime
    from ssd.storage.origin import as_metadata

    assert isinstance(runtime, Runtime)
    if isinstance(file, Model):
        return file.ready(runtime.device, dict(changes))
    model = TorchModel(file.network(use_ema, **changes), runtime, **tuning)
    model.validated = ValidatedThresholds.from_metadata(as_metadata(file.origin), model.spec)
    return model


def _origin_of(file: ModelFile) -> Origin:
    from ssd.storage.origin import Origin, from_metadata

    if not isinstance(file, ExportFile):
        return Origin() if isinstance(file, Model) else file.origin
    try:
        return from_metadata(file.metadata, file.source)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise file.damaged(brief(error)) from None


def _completed(given: Settings, file: ModelFile, origin: Origin) -> Settings:
    """Complete a command's settings from its model. Those that don't suit the model get an error or a warning."""
    from ssd.settings.resolution import for_trained_model, with_stored

    s, spec = for_trained_model(given, origin.settings, file.spec, origin.metrics), file.spec
    if s.backbone != spec.backbone:
        raise UserError(f"{file.source} holds a {spec.backbone}, not a {s.backbone}. Leave --backbone out.")
    for part in ("neck", "head"):
        if (wanted := getattr(s, part)) != (stored := getattr(spec, part)):
            raise UserError(f"{file.source} has the {part} {stored}, not {wanted}. Leave --{part} out.")
    if isinstance(file, ExportFile):
        if not _uses_ema(s):
            log.warning("--no-ema has no effect on an exported model. Give it to --mode export.")
    elif isinstance(file, Model):
        if s.image_size != spec.image_size:
            raise UserError(f"{file.source} resizes images in its own way. Leave --image-size out.")
        s = with_stored(s, {"draw_threshold": file.validated.usual}, ["draw_threshold"])
    else:
        if s.image_size != spec.image_size and not s.keep_aspect:
            trained, now = size_text(spec.image_size), size_text(s.image_size)
            log.warning(
                f"The model was trained at {trained} px and now runs at {now} px, which usually costs accuracy."
            )
        if s.ema is not None and s.ema != file.settings.get("ema"):
            log.warning("--ema has no effect on a trained model. Only --no-ema has: it takes the raw weights.")
        if _uses_ema(s) and file.ema_weights:
            log.info("Using its EMA weights; --no-ema takes the raw ones.")
    return s


def _uses_ema(s: Settings) -> bool:
    return not s.chosen("ema") or s.ema is not None


def _changes(s: Settings) -> dict[str, Any]:
    from ssd.settings.resolution import SPEC_SETTINGS

    return {name: getattr(s, name) for name in SPEC_SETTINGS}


def _location(s: Settings) -> str:
    if not s.checkpoint:
        raise UserError(f"--mode {s.mode} needs a model. Give one with --checkpoint, such as runs/NAME/best.pt.")
    return s.checkpoint


def trained_network(given: Settings, ranks: Ranks) -> tuple[SSD, Settings, Checkpoint]:
    """Return the network of --checkpoint for a command that takes no export, and the completed settings."""
    from ssd.storage.checkpoint_reader import read_checkpoint

    location = _location(given)
    checkpoint = ranks.from_first(lambda: read_checkpoint(location))
    log.info(f"Loaded {checkpoint.describe()}")
    s = _completed(given, checkpoint, checkpoint.origin)
    return checkpoint.network(_uses_ema(s), **_changes(s)), s, checkpoint


class Loaded(NamedTuple):
    """The model of a command."""

    model: Model
    runtime: Runtime
    settings: Settings  # as the model completes them
    origin: Origin


def _count_workers(file: ModelFile, runtime: BareRuntime, s: Settings) -> int:
    """Count the batches to run side by side. A small network's layers are too brief to be shared well among cores."""
    holds_the_gil = isinstance(file, Model) or (isinstance(file, ExportFile) and file.ncnn_weights is not None)
    if runtime.on_gpu or s.compile or s.tile or holds_the_gil:  # with tiles, memory is what is scarce
        return 1
    return min(runtime.threads or usable_cores(), MOST_WORKERS)


def load_for_command(given: Settings, ranks: Ranks, is_prediction: bool = False) -> Loaded:
    """Load the model of --checkpoint on every rank.

    For prediction, an export may get a `BareRuntime`, which needs no torch, and a CPU runs several batches at once.
    """
    location = _location(given)
    if ranks.from_first(lambda: is_repository(location)):
        with ranks.together():
            file = read_model(location)
    else:
        file = ranks.from_first(lambda: read_model(location))
    log.info(f"Loaded {file.describe()}")
    origin = _origin_of(file)
    s = _completed(given, file, origin)

    runtime: Any
    if isinstance(file, ExportFile) and is_prediction and ranks.size == 1:
        runtime = BareRuntime(workers=min(s.num_workers, usable_cores()), threads=allowed_threads())
    else:
        from ssd.runtime.runtime import start_runtime

        runtime = start_runtime(s, ranks, s.deterministic)
    if isinstance(file, ExportFile | Model):
        runtime = replace(runtime, precision=file.precision)
    workers = _count_workers(file, runtime, s) if is_prediction else 1
    if workers > 1:
        runtime = runtime.with_threads(max((runtime.threads or usable_cores()) // workers, 1))
    with ranks.together():
        model = load_model(file, _changes(s), runtime, _uses_ema(s), compiled=bool(s.compile), cuda_graph=s.cuda_graph)
    model.workers = workers
    return Loaded(model, runtime, s, origin)
