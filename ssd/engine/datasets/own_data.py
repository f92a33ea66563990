"""Evaluating a model on the data that it was trained on: reading that as training did, and noticing trained images."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from ssd.data.catalog import Catalog
from ssd.engine.datasets.catalogs import reading_of
from ssd.engine.storage.origin import READING_SETTINGS, Origin
from ssd.errors import UserError
from ssd.settings.resolution import on_data, with_stored
from ssd.settings.schema import Settings
from ssd.settings.validation import flag_name

log = logging.getLogger(__name__)


def image_digests(catalog: Catalog) -> torch.Tensor:
    """A number for each image, from its file's name and size and its sides. It does not depend on the folder."""
    facts = zip(map(os.path.basename, catalog.files), catalog.file_sizes.tolist(), catalog.sizes.tolist())
    digests = b"".join(hashlib.blake2b(repr((bytes(n), s, wh)).encode(), digest_size=8).digest() for n, s, wh in facts)
    return torch.from_numpy(np.frombuffer(digests, "<i8").copy())


def _is_own_data(settings: Settings, origin: Origin) -> bool:
    """It has the run's path, or it has the run's training labels when it is read in the run's way."""
    trained = on_data(settings, origin.settings.get("data"))
    given, stored = ([Path(path).expanduser().resolve() for path in s.data_paths] for s in (settings, trained))
    if given == stored:
        return True
    with suppress(UserError):
        return reading_of(settings, settings.data_paths).read().labels_fingerprint == origin.labels_fingerprint
    return False


def reading_as_trained(settings: Settings, origin: Origin) -> Settings:
    """For the model's own data, restore the flags that say how to read it. Other data has other files and splits."""
    if missing := [flag_name(name) for name in origin.withheld_paths if not settings.chosen(name)]:
        log.warning(
            f"The model was trained with {' and '.join(missing)}, and an export keeps no path outside the data set. "
            "If this is the same data, give that again, or other images may be scored."
        )
    stored = {name: origin.settings.get(name) for name in READING_SETTINGS if not settings.chosen(name)}
    stored = {name: value for name, value in stored.items() if value not in (None, getattr(settings, name))}
    restored = with_stored(settings, stored, READING_SETTINGS)
    if not (stored and settings.data and _is_own_data(restored, origin)):
        return settings
    log.info(f"Reading the data as training did: {' '.join(f'{flag_name(k)} {v}' for k, v in stored.items())}")
    return restored


def warn_of_trained_images(name: str, catalog: Catalog, origin: Origin) -> None:
    if origin.trained_images is not None:
        trained = int(torch.isin(image_digests(catalog), origin.trained_images).sum())
    else:  # an export keeps only a fingerprint of the whole split
        as_trained = catalog.for_training(bool(origin.settings.get("background_images")))
        trained = len(as_trained) if as_trained.fingerprint() == origin.catalog_fingerprint else 0
    if trained:
        log.warning(
            f"The model was trained on {trained:,} of the {len(catalog):,} images of {name}, so the score overstates "
            "how well it does on new ones."
        )
