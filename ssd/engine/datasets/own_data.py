"""Data for a trained model: reading its own as its run did, and keeping what it was trained on out of the score."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ssd.data.catalog import Catalog
from ssd.data.labels.reading import DataSet
from ssd.data.labels.splits import identities, with_seen_marked
from ssd.engine.datasets.catalogs import Reading, reading_of
from ssd.engine.storage.origin import READING_SETTINGS, Origin
from ssd.errors import UserError
from ssd.settings.resolution import on_data, with_stored
from ssd.settings.schema import DataSettings, Settings
from ssd.settings.validation import flag_name

log = logging.getLogger(__name__)


def _own_data(reading: Reading, origin: Origin) -> DataSet | None:
    """The data, if it has the run's training labels."""
    logging.disable(logging.INFO)  # what this trial holds out is not what will be scored
    try:
        data = reading.read()
    except UserError:
        return None
    finally:
        logging.disable(logging.NOTSET)
    return data if data.labels_fingerprint == origin.labels_fingerprint else None


def _is_own_data(settings: Settings, origin: Origin) -> bool:
    """It has the run's path, or it has the run's training labels when it is read in the run's way."""
    trained = on_data(settings, origin.settings.get("data"))
    given, stored = ([Path(path).expanduser().resolve() for path in s.data_paths] for s in (settings, trained))
    if given == stored:
        return True
    return _own_data(reading_of(settings, settings.data_paths), origin) is not None


def reading_as_trained(settings: Settings, origin: Origin) -> Settings:
    """For the model's own data, restore the flags that say how to read it. Other data has other files and splits."""
    if missing := [flag_name(name) for name in origin.withheld_paths if not settings.chosen(name)]:
        log.warning(
            f"The model was trained with {' and '.join(missing)}, and an export keeps no path outside the data set. "
            "If this is the same data, give that again, or other images may be scored."
        )
    had_own_split = origin.labels_fingerprint and "/" not in origin.labels_fingerprint
    if origin.trained_images is None and not had_own_split:  # only drawing them again tells the held-out images
        settings = with_stored(settings, origin.settings, ["split_by"])
    stored = {name: origin.settings.get(name) for name in READING_SETTINGS if not settings.chosen(name)}
    stored = {name: value for name, value in stored.items() if value not in (None, getattr(settings, name))}
    restored = with_stored(settings, stored, READING_SETTINGS)
    if not (stored and settings.data and _is_own_data(restored, origin)):
        return settings
    log.info(f"Reading the data as training did: {' '.join(f'{flag_name(k)} {v}' for k, v in stored.items())}")
    return restored


def trained_identities(origin: Origin, paths: Sequence[str]) -> np.ndarray | None:
    """What a model was trained on. If its file doesn't say, its own data is read again as its run read it."""
    if origin.trained_images is not None or origin.settings.get("split_by") != "name":
        return origin.trained_images
    stored = {name: value for name, value in origin.settings.items() if name in DataSettings.model_fields}
    data = _own_data(reading_of(DataSettings(**stored), paths), origin)
    return identities(data.split("train")) if data else None


def reading_to_train(s: Settings, paths: Sequence[str], origin: Origin, is_resumed: bool) -> Reading:
    """`origin` is the starting model's. A resumed run keeps its split, and so does one that knows no more than that."""
    reading = reading_of(s, paths)
    trained = origin.trained_images if is_resumed else trained_identities(origin, paths)
    held_out = origin.held_out if is_resumed or trained is None else ()
    return reading._replace(splitting=replace(reading.splitting, trained=trained, held_out=held_out))


def reading_to_score(s: Settings, paths: Sequence[str], origin: Origin, split: str = "val") -> Reading:
    """Data that the model has not seen is scored whole, unless the user asks for another share or seed."""
    # The checkpoint's names for classes need not all occur in other data.
    reading = reading_of(s, paths, is_strict=s.chosen("classes") or s.chosen("rename_classes"))
    asks_for_share = bool(s.val_share) and any(
        s.chosen(name) and getattr(s, name) != origin.settings.get(name) for name in ("val_share", "split_seed")
    )
    knows_unseen = origin.trained_images is not None and (split == "val" or asks_for_share)
    splitting = replace(
        reading.splitting,
        share=s.val_share or DataSettings().val_share,
        trained=origin.trained_images,
        held_out=() if knows_unseen else origin.held_out,
        validates="share" if asks_for_share else "unseen" if split == "val" else "nothing",
    )
    return reading._replace(splitting=splitting)


def with_trained_marked(catalog: Catalog, origin: Origin) -> Catalog:
    """Mark the images that the model has seen, and those that its run found to be nearly identical to such."""
    if (is_near := np.isin(catalog.digests, origin.near_training)).any():
        catalog = replace(catalog, is_near_training=catalog.is_near_training | is_near, is_compared=True)
    if origin.trained_images is not None:
        return with_seen_marked(catalog, origin.trained_images)
    as_trained = catalog.for_training(bool(origin.settings.get("background_images")))
    if as_trained.fingerprint() != origin.catalog_fingerprint:  # an export keeps no more than that
        return catalog
    return replace(catalog, is_seen=np.isin(catalog.files, as_trained.files))
