"""Reading data for a trained model: with its own run's flags, and with what it knows of its images."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ssd.data.datasets import Reading, reading_of
from ssd.data.labels.reading import DataSet
from ssd.data.splits.make_splits import Purpose
from ssd.data.splits.record import SplitRecord
from ssd.errors import UserError
from ssd.settings.resolution import on_data, with_stored
from ssd.settings.schema import DataSettings, Settings
from ssd.settings.validation import flag_name
from ssd.storage.origin import READING_SETTINGS, Origin

log = logging.getLogger(__name__)


def _with_the_runs_labels(reading: Reading, origin: Origin) -> DataSet | None:
    """Read the data, and return it if it has the training labels of the model's run."""
    try:
        data = reading.read()
    except UserError:
        return None
    return data if data.labels_fingerprint == origin.labels_fingerprint else None


def reading_as_trained(settings: Settings, origin: Origin) -> Settings:
    """Restore the flags that say how to read the model's own data, if that is what --data names, here or elsewhere."""
    if missing := [flag_name(name) for name in origin.withheld_paths if not settings.chosen(name)]:
        log.warning(
            f"The model was trained with {' and '.join(missing)}, and an export keeps no path outside the data set. "
            "If this is the same data, give that again, or other images may be scored."
        )
    if origin.was_split_by_name:  # only drawing them again tells the held-out images
        settings = with_stored(settings, origin.settings, ["split_by"])
    stored = {name: origin.settings.get(name) for name in READING_SETTINGS if not settings.chosen(name)}
    stored = {name: value for name, value in stored.items() if value not in (None, getattr(settings, name))}
    if not (stored and settings.data):
        return settings
    restored = with_stored(settings, stored, READING_SETTINGS)
    given, trained = (
        [Path(path).expanduser().resolve() for path in s.data_paths]
        for s in (settings, on_data(settings, origin.settings.get("data")))
    )
    if given != trained and not _with_the_runs_labels(reading_of(restored, restored.data_paths), origin):
        return settings
    log.info(f"Reading the data as training did: {' '.join(f'{flag_name(k)} {v}' for k, v in stored.items())}")
    return restored


def split_record(origin: Origin, paths: Sequence[str]) -> SplitRecord | None:
    """Return what a model knows of its images.

    This is also the migration for format versions 1 and 2, whose files may name no image: if `paths` hold the run's
    labels, reading them as it did gives its record.
    """
    if origin.split or origin.settings.get("split_by") != "name":
        return origin.split
    stored = {name: value for name, value in origin.settings.items() if name in DataSettings.model_fields}
    data = _with_the_runs_labels(reading_of(DataSettings(**stored), paths), origin)
    return data.record if data else None


def _for_model(reading: Reading, purpose: Purpose, record: SplitRecord | None) -> Reading:
    return reading._replace(rule=replace(reading.rule, purpose=purpose, record=record))


def reading_to_train(s: Settings, paths: Sequence[str], origin: Origin, is_resumed: bool) -> Reading:
    """Prepare to read a run's data. `origin` is the starting model's. A resumed run keeps its split."""
    if is_resumed:
        return _for_model(reading_of(s, paths), "resume", origin.split)
    return _for_model(reading_of(s, paths), "train", split_record(origin, paths))


def reading_to_score(s: Settings, paths: Sequence[str], origin: Origin, split: str = "val") -> Reading:
    """Prepare to read the data on which a model is scored.

    Without a validation split, all that it has not seen is scored, unless the user asks for another share or seed.
    """
    # The checkpoint's names for classes need not all occur in other data.
    reading = reading_of(s, paths, is_strict=s.chosen("classes") or s.chosen("rename_classes"))
    reading = reading._replace(rule=replace(reading.rule, share=s.val_share or DataSettings().val_share))
    asks_for_share = bool(s.val_share) and any(
        s.chosen(name) and getattr(s, name) != origin.settings.get(name) for name in ("val_share", "split_seed")
    )
    purpose: Purpose = "score a share" if asks_for_share else "score" if split == "val" else "other split"
    return _for_model(reading, purpose, split_record(origin, paths))
