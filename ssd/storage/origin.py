"""The facts about a model's training run that checkpoints and exports carry for evaluation and prediction."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ssd.data.splits.record import SplitRecord, record_of_version_3
from ssd.settings.migrations import READING_OF_VERSION_2, VERSION_KEY, current_version, migrate
from ssd.settings.resolution import RESTORED_FOR_SCORING
from ssd.settings.validation import validate

PATH_SETTINGS = ("images", "train_split", "val_split", "test_split")
READING_SETTINGS = ("format", "box_format", "unlabelled_images", "unlabelled_classes", "split_by", *PATH_SETTINGS)
_EXPORTED_SETTINGS = (*RESTORED_FOR_SCORING, *READING_SETTINGS)


@dataclass(frozen=True)
class Origin:
    """The settings, data split and validation results of the run that trained a model."""

    settings: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    labels_fingerprint: str | None = None
    split: SplitRecord | None = None
    withheld_paths: tuple[str, ...] = ()  # the path settings that an export left out, as they are machine-specific
    class_thresholds: dict[str, float] = field(default_factory=dict)  # only for classes with a true positive

    @property
    def was_split_by_name(self) -> bool:
        """Whether the run held out images by their names, without recording in the model's file which ones."""
        return not self.split and "/" in (self.labels_fingerprint or "/")


def _portable_path(location: str, data: Sequence[str]) -> str | None:
    """Return a path relative to the data set's folder, or None if it has a meaning only on the training machine."""
    path = Path(location).expanduser()
    for data_path in data:
        folder = Path(os.path.abspath(Path(data_path).expanduser()))
        if Path(os.path.abspath(path)).is_relative_to(folder):
            return Path(os.path.relpath(path, folder)).as_posix()
    return None if path.is_absolute() or ".." in path.parts else location


def as_metadata(origin: Origin) -> dict[str, Any]:
    """Return an origin as JSON-ready metadata for an export. Exports get shared, so local paths are left out."""
    settings = {name: origin.settings[name] for name in _EXPORTED_SETTINGS if origin.settings.get(name) is not None}
    data = origin.settings.get("data") or []
    for name in settings.keys() & PATH_SETTINGS:
        settings[name] = _portable_path(settings[name], [data] if isinstance(data, str) else data)
    training = {
        "settings": {VERSION_KEY: current_version()} | {k: v for k, v in settings.items() if v is not None},
        "withheld_paths": [name for name, value in settings.items() if value is None],
        "split": origin.split and origin.split.as_json(),
        "labels_fingerprint": origin.labels_fingerprint,
    }
    if not origin.metrics.get("F1"):  # the model was never validated, or had no true positive
        return {"training": training}
    best_f1 = {name: origin.metrics[name] for name in ("F1", "F1_threshold")}
    return {"training": training, "class_thresholds": origin.class_thresholds} | best_f1


def _split_record(training: dict[str, Any]) -> SplitRecord | None:
    if training.get("split"):
        return SplitRecord.from_json(training["split"])
    return record_of_version_3(None, training["held_out"]) if training.get("held_out") else None


def from_metadata(metadata: dict[str, Any], source: str) -> Origin:
    """Read the origin that `as_metadata` wrote. `source` names the file in error messages.

    Exports of early releases have no such metadata, and give defaults. Malformed metadata raises a TypeError or the
    like.
    """
    training = metadata.get("training", {})
    stored = migrate(training.get("settings", {}), source)
    if not {"held_out", "split"} & set(training):
        stored = READING_OF_VERSION_2 | stored
    checked = validate({name: stored[name] for name in _EXPORTED_SETTINGS if name in stored}, f"{source}: ")
    return Origin(
        {name: getattr(checked, name) for name in checked.model_fields_set},
        {name: float(metadata[name]) for name in ("F1", "F1_threshold") if "F1" in metadata},
        training.get("labels_fingerprint"),
        _split_record(training),
        withheld_paths=tuple(name for name in PATH_SETTINGS if name in training.get("withheld_paths", ())),
        class_thresholds={name: float(value) for name, value in metadata.get("class_thresholds", {}).items()},
    )
