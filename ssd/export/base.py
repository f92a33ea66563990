"""What an export format must provide, and what the formats share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from ssd.choices import ExportPrecision
from ssd.model.deployable import Deployable
from ssd.model.network import SSD
from ssd.predict.exported_model import LoadedModel
from ssd.spec import PADDING_GREY, ModelSpec
from ssd.storage.checkpoint_reader import read_checkpoint
from ssd.storage.origin import Origin, as_metadata


@dataclass(frozen=True)
class ExportOptions:
    nms: bool = True
    origin: Origin = field(default_factory=Origin)
    precision: ExportPrecision = "fp32"
    calibration: np.ndarray | None = None  # for int8: uint8 pictures (count, height, width, 3)
    any_shape: bool = True  # where the format and the model allow it


@dataclass(frozen=True)
class Exporter:
    file_name: str
    write: Callable[[SSD, ExportOptions, Path], None]
    load: Callable[[Path], LoadedModel]
    check: Callable[[ModelSpec], None] = lambda spec: None  # raises UserError if this model can't be exported
    can_hold_nms: bool = True
    can_take_any_shape: bool = False
    precisions: tuple[ExportPrecision, ...] = ("fp32",)
    score_tolerance: float = 2e-3
    box_tolerance: float = 2e-3  # on the corners, as fractions of the image
    # What model.json says of the written file.
    describe: Callable[[SSD, ExportOptions, Path], dict[str, object]] = lambda network, options, _: metadata(
        network.spec, options
    )


def exported_spec(spec: ModelSpec, options: ExportOptions) -> ModelSpec:
    """Describe the model as its export runs, which may be at a fixed shape."""
    return replace(spec, any_shape=options.any_shape)


def describe_input(spec: ModelSpec) -> str:
    """Say how an image becomes an export's input."""
    width, height = spec.size
    if spec.runs_at_own_shape:
        return f"resized bilinearly, in its own shape, to about {width * height:,} pixels"
    if spec.keep_aspect:
        return f"resized bilinearly to fit, and padded with {PADDING_GREY} at the right and the bottom"
    return "resized bilinearly"


def metadata(spec: ModelSpec, options: ExportOptions) -> dict[str, object]:
    """Return what an export stores beside its graph: the spec, the input, and what is known of its training."""
    spec = exported_spec(spec, options)
    width, height = ("width", "height") if spec.any_shape else spec.size
    pixels = f"uint8 RGB, (batch, {height}, {width}, 3), {describe_input(spec)}"
    return (
        asdict(spec)
        | {"nms": options.nms, "input": pixels, "precision": options.precision}
        | as_metadata(options.origin)
    )


def example_batch(spec: ModelSpec) -> tuple[torch.Tensor]:
    width, height = spec.size
    return (torch.zeros(2, height, width, 3, dtype=torch.uint8),)


def load_as_checkpoint(path: Path) -> LoadedModel:
    """For the formats that --checkpoint reads."""
    loaded = Deployable(read_checkpoint(str(path)).network(), None)
    return lambda images: [output.numpy() for output in loaded(torch.from_numpy(images))]
