"""The modes as Python functions. Each takes settings as the command line does, and returns what summary.json holds."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ssd.detection.detector import Detector
from ssd.detection.exported_model import OnnxModel
from ssd.detection.onnx_file import parse_onnx
from ssd.engine.storage.remote import read_location
from ssd.errors import UserError, suggesting_keywords, without_secrets
from ssd.files import is_onnx
from ssd.modes import run
from ssd.settings.resolution import given_values

if TYPE_CHECKING:
    import torch

Config = str | os.PathLike[str] | None


def _plain(value: Any) -> Any:
    """Paths as text, also inside a list or a mapping."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _run_mode(mode: str, config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    def read_values() -> dict[str, Any]:
        values = given_values(config, _plain(settings))
        # A training's config.yaml also serves to evaluate it, but another mode's must not start a training.
        named = (values if mode == "training" else settings).get("mode", mode)
        if named != mode:
            raise UserError(f"This function runs --mode {mode}, and was given the mode {named}. Leave that out.")
        return values | {"mode": mode}

    return run(read_values)


def train(config: Config = None, **settings: Any) -> dict[str, Any]:
    """Train a model, as the command line does.

    Args:
        config: A YAML file of settings.
        **settings: Any flag, by its long name with underscores. They beat the file. `callbacks` also takes
            a list of `ssd.Callback` objects.

    Returns:
        What summary.json holds, such as "mAP" and the run's "folder". A mistake raises `ssd.UserError`.

    Example:
        >>> ssd.train(data="bees.zip", epochs=30, save="runs/bees")["mAP"]
    """
    return _run_mode("training", config, settings)


def evaluate(config: Config = None, **settings: Any) -> dict[str, Any]:
    """Score `checkpoint` on a `split` of `data`, by default its own. Arguments and result are as in `train`.

    Example:
        >>> ssd.evaluate(checkpoint="runs/bees/best.pt", data="bees.zip", split="test")["class_AP"]
    """
    return _run_mode("evaluation", config, settings)


def predict(config: Config = None, **settings: Any) -> dict[str, Any]:
    """Run `checkpoint` on `input`: a file, folder or pattern, or a list. Arguments and result are as in `train`.

    Example:
        >>> ssd.predict(checkpoint="runs/bees/best.pt", input="photos")["folder"]  # detections.json is there
    """
    return _run_mode("predict", config, settings)


def export(config: Config = None, **settings: Any) -> dict[str, Any]:
    """Write `checkpoint` in `export_format`, by default ONNX. Arguments and result are as in `train`.

    Example:
        >>> ssd.export(checkpoint="runs/bees/best.pt", export_precision="int8")["model"]  # the file's path
    """
    return _run_mode("export", config, settings)


def check_data(config: Config = None, **settings: Any) -> dict[str, Any]:
    """Describe `data`, and list its problems. Arguments and result are as in `train`.

    Example:
        >>> ssd.check_data(data="bees.zip")["classes"]
    """
    return _run_mode("check-data", config, settings)


@suggesting_keywords
def load_detector(
    checkpoint: str | os.PathLike[str],
    *,
    device: "str | torch.device | None" = None,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    batch_size: int = 16,
    tile: int | None = None,
) -> Detector:
    """From a checkpoint of this trainer or of NVIDIA's, or from an ONNX export, by path or URL.

    A checkpoint runs in fp32, on a GPU if there is one.
    `tile` is the side of a window in source pixels. None takes the checkpoint's, and 0 uses whole images.
    """
    import torch

    from ssd.engine.inference.torch_model import TorchModel
    from ssd.engine.runtime.device import default_device, named_device
    from ssd.engine.runtime.runtime import Runtime
    from ssd.engine.storage.checkpoint_reader import read_checkpoint
    from ssd.settings.validation import validate

    given = {"score_threshold": score_threshold, "max_detections": max_detections}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if tile is not None:
        changes["tile"] = tile or None
    validate(changes | {"batch_size": batch_size})
    location = os.fspath(checkpoint)
    if is_onnx(location):
        if device and named_device(device).type != "cpu":
            raise UserError(f"An ONNX model runs on the CPU, and not on {device}. Leave the device out.")
        file = parse_onnx(read_location(location, "The checkpoint"), without_secrets(location))
        return Detector(OnnxModel(file, replace(file.spec, **changes), torch.get_num_threads()), batch_size)
    network = read_checkpoint(location, "The checkpoint").network(**changes)
    runtime = Runtime(named_device(device) if device else default_device())
    return Detector(TorchModel(network, runtime), batch_size)
