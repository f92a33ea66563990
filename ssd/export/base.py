"""The interface of an export format, and the helpers that the formats share."""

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
    """The choices for one export. `exporting.options_for` turns off those that a format can't support."""

    nms: bool = True  # put NMS into the graph
    origin: Origin = field(default_factory=Origin)  # what is known of the training, for the metadata
    precision: ExportPrecision = "fp32"
    calibration: np.ndarray | None = None  # for int8: uint8 RGB images (count, height, width, 3)
    any_shape: bool = True  # accept any input width and height, where the format and the model allow it


@dataclass(frozen=True)
class Exporter:
    """An export format: how to write its file, and how to load and run that file to verify it.

    Each format's module defines one, named `EXPORTER`. The tolerances say how far an fp32 export's outputs may be from
    the checkpoint's.
    """

    file_name: str
    write: Callable[[SSD, ExportOptions, Path], None]
    load: Callable[[Path], LoadedModel]
    check: Callable[[ModelSpec], None] = lambda spec: None  # raises UserError if this model can't be exported
    can_hold_nms: bool = True
    can_take_any_shape: bool = False
    precisions: tuple[ExportPrecision, ...] = ("fp32",)
    score_tolerance: float = 2e-3
    box_tolerance: float = 2e-3  # on the corners, as fractions of the image
    # Returns the metadata of the written file, for model.json.
    describe: Callable[[SSD, ExportOptions, Path], dict[str, object]] = lambda network, options, _: metadata(
        network.spec, options
    )


def exported_spec(spec: ModelSpec, options: ExportOptions) -> ModelSpec:
    """Return the spec of the exported model, which may have a fixed input shape where the checkpoint has none."""
    return replace(spec, any_shape=options.any_shape)


def describe_input(spec: ModelSpec) -> str:
    """Return a phrase for the metadata that says how to resize an image for the export."""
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
    """Return the arguments to trace a model with: two black images, uint8 (2, height, width, 3)."""
    width, height = spec.size
    return (torch.zeros(2, height, width, 3, dtype=torch.uint8),)


def load_as_checkpoint(path: Path) -> LoadedModel:
    """Load an export in one of the formats that --checkpoint reads as weights. The model runs without NMS."""
    loaded = Deployable(read_checkpoint(str(path)).network(), None)
    return lambda images: [output.numpy() for output in loaded(torch.from_numpy(images))]
