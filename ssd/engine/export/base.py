"""What an export format must provide, and what the formats share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch

from ssd.choices import ExportPrecision
from ssd.detection.exported_model import LoadedModel
from ssd.engine.storage.checkpoint_reader import read_checkpoint
from ssd.engine.storage.origin import Origin, as_metadata
from ssd.model.deployable import Deployable
from ssd.model.network import SSD
from ssd.spec import ModelSpec


@dataclass(frozen=True)
class ExportOptions:
    nms: bool = True
    origin: Origin = field(default_factory=Origin)
    precision: ExportPrecision = "fp32"
    calibration: np.ndarray | None = None  # for int8: uint8 pictures (count, height, width, 3)


@dataclass(frozen=True)
class Exporter:
    file_name: str
    write: Callable[[SSD, ExportOptions, Path], None]
    load: Callable[[Path], LoadedModel]
    check: Callable[[ModelSpec], None] = lambda spec: None  # raises UserError if this model can't be exported
    can_hold_nms: bool = True
    precisions: tuple[ExportPrecision, ...] = ("fp32",)
    score_tolerance: float = 2e-3
    box_tolerance: float = 2e-3  # on the corners, as fractions of the image


def metadata(spec: ModelSpec, options: ExportOptions) -> dict[str, object]:
    width, height = spec.size
    pixels = f"uint8 RGB, (batch, {height}, {width}, 3), resized bilinearly"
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
