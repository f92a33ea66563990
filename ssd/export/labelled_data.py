"""The parts of an export that need a data set: int8 calibration images, and the mAP comparison with the checkpoint."""

import logging
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ssd.data.catalog import Catalog
from ssd.data.datasets import crowding, log_caveats, read_on_each_node, with_model_classes
from ssd.data.media.images import ImageFault, cropped, read_upright, resized
from ssd.data.splits.for_model import reading_as_trained, reading_to_score
from ssd.data.synthetic import DEMO_CLASSES, demo_set
from ssd.data.tiles import Tiling
from ssd.errors import UserError
from ssd.evaluate.evaluator import Evaluator
from ssd.export.base import ExportOptions, exported_spec
from ssd.export.exporting import exporter_of, options_for
from ssd.model.network import SSD
from ssd.predict.exported_model import ExportedModel
from ssd.predict.model import padded_batch
from ssd.predict.torch_model import TorchModel
from ssd.runtime.hardware import usable_cores
from ssd.runtime.memory import check_batch_fits
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime
from ssd.settings.resolution import for_crowding, for_training_data
from ssd.settings.schema import Settings
from ssd.spec import ModelSpec
from ssd.storage.origin import Origin

log = logging.getLogger(__name__)
CALIBRATION_IMAGES = 64
NOTABLE_MAP_DROP = 0.01


def with_calibration_data(settings: Settings, origin: Origin, spec: ModelSpec) -> Settings:
    """Return the settings with a data set for int8 calibration. Without --data, it is the model's training data."""
    if settings.data or settings.export_precision != "int8":
        return settings
    is_demo = bool(origin.settings) and spec.classes == DEMO_CLASSES
    training_data = origin.settings.get("data") or (str(demo_set()) if is_demo else None)
    settings = for_training_data(settings, training_data)
    missing = [path for path in settings.data_paths if not Path(path).expanduser().exists()]
    if missing or not training_data:
        cause = f"the model's own, {missing[0]}, is not there" if missing else "the checkpoint names none"
        raise UserError(f"--export-precision int8 is calibrated on a data set, and {cause}. Name one with --data.")
    log.info("Without --data, the export is calibrated and scored on the data set that the model was trained with.")
    return settings


def read_splits(
    settings: Settings, origin: Origin, spec: ModelSpec, ranks: Ranks
) -> tuple[Catalog | None, Catalog, Settings]:
    """Return the training split (None unless int8 needs it), the validation split and the settings that read them.

    A data set without a training split is calibrated on its validation split.
    """
    s = reading_as_trained(settings, origin)
    calibrates = settings.export_precision == "int8"
    reading = reading_to_score(s, s.data_paths, origin)
    data = read_on_each_node(reading, ("train", "val") if calibrates else ("val",), ranks)
    validation = with_model_classes(data.split("val"), spec.classes, str(reading))
    log_caveats({"": validation})
    training = data.splits.get("train", validation) if calibrates else None
    return training, validation, s


def _fit_to_input(picture: Image.Image, spec: ModelSpec) -> np.ndarray:
    """Resize an image as the model would, then crop or pad it to the model's size, so that all can be stacked."""
    width, height = spec.size
    pixels = resized(picture, spec.resized_size(picture.size))
    return padded_batch([pixels[:height, :width]], spec.size)[0]


def calibration_pictures(catalog: Catalog, spec: ModelSpec) -> np.ndarray:
    """Return images for int8 calibration, uint8 RGB (count, height, width, 3). A tiled model gets tiles.

    They are spread evenly over the split, since neighbouring images are often alike.
    """
    tiling = Tiling.of(catalog, spec.window).without_empty_views()  # those would narrow the activation ranges
    count = len(tiling.catalog)
    chosen = np.linspace(0, count - 1, min(CALIBRATION_IMAGES, count)).round().astype(int)
    windows = np.hstack([tiling.origins, tiling.origins + tiling.catalog.sizes])
    pictures = []
    for image, views in groupby(chosen, lambda view: int(tiling.sources[view])):
        try:
            with read_upright(catalog.path(image), pixel_range=spec.pixel_range) as picture:
                pictures += [_fit_to_input(cropped(picture, windows[view]), spec) for view in views]
        except ImageFault as fault:
            log.warning(f"{catalog.path(image)} can't be read ({fault}), so it is left out of the calibration.")
    if not pictures:
        raise UserError(f"No training image in {catalog.root} can be read. Check them with --mode check-data.")
    log.info(f"Calibrating int8 on {len(pictures)} training {'tiles' if spec.tile else 'images'}.")
    return np.stack(pictures)


def compare_map(
    network: SSD, path: Path, options: ExportOptions, catalog: Catalog, s: Settings, ranks: Ranks
) -> dict[str, float]:
    """Evaluate the checkpoint and its export on `catalog`, and return the number of images and both mAPs.

    Both models run on the CPU and get the same pixels. The checkpoint runs in fp32.
    """
    s = for_crowding(s, crowding([catalog]))
    runtime = Runtime(torch.device("cpu"), workers=min(s.num_workers, usable_cores()))
    check_batch_fits(network, runtime, min(s.eval_batch_size, len(catalog)), 1, training=False)
    evaluator = Evaluator({"": catalog}, s, runtime, ranks, decoding=None, criterion=None)
    exporter = exporter_of(s.export_format)
    spec = exported_spec(network.spec, options_for(exporter, network.spec, options))
    original = TorchModel(network, runtime)
    original.spec = spec
    exported = ExportedModel(exporter.load(path), str(path), spec)
    checkpoint_map, export_map = (evaluator(model).metrics["mAP"] for model in (original, exported))
    log.info(f"On {len(catalog):,} validation images: checkpoint mAP {checkpoint_map:.4f}, export mAP {export_map:.4f}")
    if checkpoint_map - export_map > NOTABLE_MAP_DROP:
        remedy = " --export-precision fp16 loses less." if s.export_precision == "int8" else ""
        log.warning(f"The export's mAP is {checkpoint_map - export_map:.3f} below the checkpoint's.{remedy}")
    return {"images": len(catalog), "checkpoint_mAP": checkpoint_map, "export_mAP": export_map}
