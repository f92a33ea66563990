"""The modes as Python functions. Each takes settings as the command line does, and returns what summary.json holds."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ssd.errors import UserError, require_count, requiring_dependencies, suggesting_keywords, without_secrets
from ssd.predict.detector import Detector
from ssd.predict.export_file import ExportFile
from ssd.predict.loading import load_model, read_model
from ssd.predict.thresholds import Threshold
from ssd.predict.tta import with_tta
from ssd.runtime.hardware import BareRuntime, allowed_threads
from ssd.spec import DETECTION_COUNTS, TILE_SIDES, parse_image_size

if TYPE_CHECKING:
    import torch

Config = str | os.PathLike[str] | None


def _paths_to_text(value: Any) -> Any:
    """Convert paths to strings, also inside lists, tuples and dicts."""
    if isinstance(value, list | tuple):
        return [_paths_to_text(item) for item in value]
    if isinstance(value, dict):
        return {key: _paths_to_text(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _run_mode(mode: str, config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    """Run a mode with the settings of a config file and of keyword arguments, and return its summary."""
    with requiring_dependencies(f"--mode {mode}"):  # imported here, since load_detector must work without them
        from ssd.launch import run
        from ssd.settings.resolution import given_values

    def read_values() -> dict[str, Any]:
        values = given_values(config, _paths_to_text(settings))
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
        **settings: Any flag, by its long name with underscores. They override the file. `callbacks` also takes
            a list of `ssd.Callback` objects.

    Returns:
        What summary.json holds, such as "mAP" and the run's "folder". A mistake raises `ssd.UserError`.

    Example:
        >>> ssd.train(data="bees.zip", epochs=30, save="runs/bees")["mAP"]
    """
    return _run_mode("training", config, settings)


def evaluate(config: Config = None, **settings: Any) -> dict[str, Any]:
    """Score `checkpoint` on a `split` of `data`, which defaults to the data set that it was trained with.

    Arguments and result are as in `train`.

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


def compare(runs: Iterable[str | os.PathLike[str]] = (), config: Config = None, **settings: Any) -> dict[str, Any]:
    """Compare the trainings or evaluations in the folders `runs`. The other arguments are as in `train`.

    Returns:
        What summary.json holds. "winner" is a run's folder, or None if the data can't tell the best runs apart.

    Example:
        >>> ssd.compare(["runs/bees", "runs/bees-large"])["winner"]
    """
    folders = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    return _run_mode("compare", config, settings | ({"runs": folders} if folders else {}))


def _runtime_for(file: object, device: "str | torch.device | None") -> BareRuntime:
    """Return the runtime for `load_detector`'s model. It uses fp32, and leaves torch's global settings alone."""
    if isinstance(file, ExportFile):
        if device and str(device).partition(":")[0] != "cpu":
            raise UserError(f"An exported model runs on the CPU, and not on {device}. Leave the device out.")
        return BareRuntime(threads=allowed_threads())
    from ssd.runtime.device import default_device, named_device
    from ssd.runtime.runtime import Runtime

    return Runtime(named_device(device) if device else default_device())


@suggesting_keywords
def load_detector(
    checkpoint: str | os.PathLike[str],
    *,
    device: "str | torch.device | None" = None,
    score_threshold: Threshold = None,
    max_detections: int | None = None,
    batch_size: int = 16,
    tile: int | None = None,
    image_size: int | str | tuple[int, int] | None = None,
    keep_aspect: bool | None = None,
    agnostic_nms: bool | None = None,
    tta: bool = False,
) -> Detector:
    """Load a model for your own program. An ONNX or ncnn export needs only NumPy, Pillow and its runtime.

    Args:
        checkpoint: The path or URL of a checkpoint, or of an ONNX, ncnn or weights export; or the name of a
            published detector or of a Hugging Face repository.
        device: Where a checkpoint runs, in fp32. By default that is a GPU, if there is one. An export runs on the CPU.
        score_threshold: The lowest score of a detection: a number, a mapping by class name, or "per-class" for each
            class's validated one. By default it is the one with the best F1 in validation, or else 0.3.
        max_detections: The most detections in an image, or in a tile.
        batch_size: The most images or tiles that the network gets at once.
        tile: The side of a window in source pixels. None takes the model's, and 0 uses whole images.
        image_size: The scale at which images are seen, as --image-size gives it. None takes the model's.
        keep_aspect: Whether images keep their shape. None takes the model's.
        agnostic_nms: Whether two classes on almost the same box count as one object. None takes the model's.
        tta: Merge a second view of each image, which is more accurate and takes 2.5 times as long.

    Example:
        >>> detector = ssd.load_detector("runs/bees/best.pt")
        >>> detector("hive.jpg").plot().save("bees.jpg")
    """
    changes: dict[str, Any] = {}
    require_count("batch_size", batch_size)
    if max_detections is not None:
        require_count("max_detections", max_detections, DETECTION_COUNTS)
        changes["max_detections"] = int(max_detections)
    if tile:
        require_count("tile", tile, TILE_SIDES)
    if tile is not None:
        changes["tile"] = int(tile or 0) or None
    if image_size is not None:
        try:
            changes["image_size"] = parse_image_size(image_size)
        except ValueError as error:
            raise UserError(f"image_size can't be {image_size!r}. {error}.") from None
    switches = {"keep_aspect": keep_aspect, "agnostic_nms": agnostic_nms}
    changes |= {name: bool(value) for name, value in switches.items() if value is not None}
    location = os.fspath(checkpoint)
    with requiring_dependencies(f"Loading {without_secrets(location)}"):
        file = read_model(location, "The checkpoint")
        model = load_model(file, changes, _runtime_for(file, device))
    return Detector(with_tta(model) if tta else model, int(batch_size), score_threshold)
