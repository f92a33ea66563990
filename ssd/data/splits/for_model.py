"""Reading data for a trained model, with its run's data flags and its record of the images that it has seen."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ssd.data.datasets import ReadRequest, read_request
from ssd.data.labels.reading import DataSet
from ssd.data.splits.make_splits import Purpose
from ssd.data.splits.record import SplitRecord
from ssd.errors import UserError
from ssd.settings.resolution import for_training_data, with_stored
from ssd.settings.schema import DataSettings, Settings
from ssd.settings.validation import flag_name
from ssd.storage.origin import READING_SETTINGS, Origin

log = logging.getLogger(__name__)


def _read_if_same_labels(reading: ReadRequest, origin: Origin) -> DataSet | None:
    """Read the data, and return it if its training labels are those of the model's run, else None."""
    try:
        data = reading.read()
    except UserError:
        return None
    return data if data.labels_fingerprint == origin.labels_fingerprint else None


def reading_as_trained(settings: Settings, origin: Origin) -> Settings:
    """Return the settings with the data flags of the model's run restored, if --data is that run's data.

    The data is recognised by its path or, if it has moved, by its labels. Flags that the user gave are kept.
    """
    if missing := [flag_name(name) for name in origin.withheld_paths if not settings.chosen(name)]:
        log.warning(
            f"The model was trained with {' and '.join(missing)}, and an export keeps no path outside the data set. "
            "If this is the same data, give those flags again, or other images may be scored."
        )
    if origin.was_split_by_name:  # its held-out images can only be found by repeating the split
        settings = with_stored(settings, origin.settings, ["split_by"])
    stored = {name: origin.settings.get(name) for name in READING_SETTINGS if not settings.chosen(name)}
    stored = {name: value for name, value in stored.items() if value not in (None, getattr(settings, name))}
    if not (stored and settings.data):
        return settings
    restored = with_stored(settings, stored, READING_SETTINGS)
    trained_settings = for_training_data(settings, origin.settings.get("data"))
    given = [Path(path).expanduser().resolve() for path in settings.data_paths]
    trained = [Path(path).expanduser().resolve() for path in trained_settings.data_paths]
    if given != trained and not _read_if_same_labels(read_request(restored, restored.data_paths), origin):
        return settings
    log.info(f"Reading the data as training did: {' '.join(f'{flag_name(k)} {v}' for k, v in stored.items())}")
    return restored


def split_record(origin: Origin, paths: Sequence[str]) -> SplitRecord | None:
    """Return the record of the images that a model was trained and validated on, or None if it is unknown.

    This is also the migration for checkpoint formats 1 and 2, which may list no images. If `paths` hold the run's
    labels, the record is rebuilt by reading them with the run's settings.
    """
    if origin.split or origin.settings.get("split_by") != "name":
        return origin.split
    stored = {name: value for name, value in origin.settings.items() if name in DataSettings.model_fields}
    data = _read_if_same_labels(read_request(DataSettings(**stored), paths), origin)
    return data.record if data else None


def _with_purpose(reading: ReadRequest, purpose: Purpose, record: SplitRecord | None) -> ReadRequest:
    return reading._replace(rule=replace(reading.rule, purpose=purpose, record=record))


def reading_to_train(s: Settings, paths: Sequence[str], origin: Origin, is_resumed: bool) -> ReadRequest:
    """Return the `ReadRequest` for a training run. `origin` describes the starting model.

    A resumed run keeps its split.
    """
    if is_resumed:
        return _with_purpose(read_request(s, paths), "resume", origin.split)
    return _with_purpose(read_request(s, paths), "train", split_record(origin, paths))


def reading_to_score(s: Settings, paths: Sequence[str], origin: Origin, split: str = "val") -> ReadRequest:
    """Return the `ReadRequest` for evaluating the model that `origin` describes on one split.

    If the data has no validation split, all images that the model has not seen are scored, unless the user asks for
    another --val-share or --split-seed.
    """
    # The checkpoint's names for classes need not all occur in other data.
    reading = read_request(s, paths, is_strict=s.chosen("classes") or s.chosen("rename_classes"))
    reading = reading._replace(rule=replace(reading.rule, share=s.val_share or DataSettings().val_share))
    asks_for_share = bool(s.val_share) and any(
        s.chosen(name) and getattr(s, name) != origin.settings.get(name) for name in ("val_share", "split_seed")
    )
    purpose: Purpose
    if asks_for_share:
        purpose = "score a share"
    elif split == "val":
        purpose = "score"
    else:
        purpose = "other split"
    return _with_purpose(reading, purpose, split_record(origin, paths))
