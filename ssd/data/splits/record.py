"""The record of the images that a model was trained and validated on, which checkpoints and exports store.

An image is identified by its digest, a 64-bit hash that ignores its name and metadata. A training image is also
identified by its sketch (see `sketches_of`), which survives resizing, mirroring and re-encoding.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from ssd.data.catalog import Catalog
from ssd.data.splits.migrations import earlier_identities
from ssd.data.splits.similarity import SAME_SKETCH, SKETCH_LENGTH, SKETCH_UNIT

_DISTANCES_AT_ONCE = 2**23


def _no_digests() -> np.ndarray:
    return np.zeros(0, np.int64)


def any_is_in(identities: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Return a mask (images,) of the images with any of their `identities` (kinds, images) among `digests`."""
    return np.asarray(np.isin(identities, digests).any(axis=0))


@dataclass(frozen=True)
class SplitRecord:
    """The images that a model has seen, and those that its run kept out of training.

    Each array except `sketches` is a set of int64 digests.
    """

    trained: np.ndarray = field(default_factory=_no_digests)  # trained on by this run or its ancestors
    # The sketches of the training images that were decoded: int16 (images, SKETCH_LENGTH).
    sketches: np.ndarray = field(default_factory=lambda: np.zeros((0, SKETCH_LENGTH), np.int16))
    held_out: np.ndarray = field(default_factory=_no_digests)  # this run's validation and test images
    left_out: np.ndarray = field(default_factory=_no_digests)  # images kept out of training, such as their copies
    near_training: np.ndarray = field(default_factory=_no_digests)  # held-out images with a near duplicate in training
    knows_trained: bool = True  # exports of format version 3 have only `held_out`
    has_earlier_identities: bool = False  # some of the digests are as format versions 2 and 3 made them
    is_earlier: bool = False  # the run itself is of such a version

    def identities(self, catalog: Catalog) -> np.ndarray:
        """Return int64 (kinds, images): each image's digest, and its older identities if this record uses them."""
        return np.vstack([catalog.digests, *(earlier_identities(catalog) if self.has_earlier_identities else ())])

    def _matches_a_sketch(self, sketches: np.ndarray) -> np.ndarray:
        """Return a mask of the images whose `sketches` (images, 8, SKETCH_LENGTH) match exactly one training image.

        An image that is close to several is a frame of a still scene, and need not be a copy of any.
        """
        stored = self.sketches.astype(np.float32) / SKETCH_UNIT
        squares = np.square(stored).sum(axis=1)
        marks = []
        for part in np.array_split(sketches, sketches[..., 0].size * len(stored) // _DISTANCES_AT_ONCE + 1):
            distances = (np.square(part).sum(axis=2, keepdims=True) - 2 * part @ stored.T + squares).min(axis=1)
            is_alone = (distances <= (2 * SAME_SKETCH) ** 2).sum(axis=1) == 1
            marks.append(is_alone & (distances.min(axis=1) <= SAME_SKETCH**2))
        return np.concatenate(marks)

    def is_trained(self, identities: np.ndarray, sketches: np.ndarray | None) -> np.ndarray:
        """Return a mask (images,) of the images that the model was trained on.

        `identities` (kinds, images) comes from `identities`. `sketches` is (images, 8, SKETCH_LENGTH), or None to go by
        the identities alone.
        """
        marks = any_is_in(identities, self.trained)
        # The run compared its own held-out images pixel by pixel, which is surer than a sketch.
        unknown = np.flatnonzero(~marks & ~any_is_in(identities, self.held_out))
        if sketches is not None and len(unknown) and len(self.sketches):
            marks[unknown] = self._matches_a_sketch(sketches[unknown])
        return marks

    def after_training_on(self, digests: np.ndarray, sketches: np.ndarray | None) -> "SplitRecord":
        """Return the record of a run that starts from this model and trains on the images with these `digests`.

        `sketches` (images, SKETCH_LENGTH) has a row for each distinct new image. The held-out sets start empty.
        """
        stored = self.sketches
        if sketches is not None:
            stored = np.vstack([stored, np.rint(sketches[sketches.any(axis=1)] * SKETCH_UNIT).astype(np.int16)])
        trained = np.union1d(self.trained, digests)
        return SplitRecord(trained, stored, has_earlier_identities=self.has_earlier_identities)

    def as_json(self) -> dict[str, Any]:
        """Return the record with each array as its little-endian bytes in Base64."""

        def encoded(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value
            return base64.b64encode(value.astype(value.dtype.newbyteorder("<")).tobytes()).decode()

        return {part.name: encoded(getattr(self, part.name)) for part in fields(self)}

    def as_checkpoint_keys(self) -> dict[str, Any]:
        """Return the record as a checkpoint holds it, where the trained images' digests are a tensor of their own."""
        import torch

        rest = replace(self, trained=_no_digests())
        return {"trained_images": torch.tensor(self.trained), "split": rest.as_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "SplitRecord":
        """Rebuild a record from `as_json`'s output. Malformed input raises a ValueError, TypeError or KeyError."""

        def decoded(name: str, default: Any) -> Any:
            if not isinstance(default, np.ndarray):
                return bool(stored[name])
            values = np.frombuffer(base64.b64decode(stored[name], validate=True), default.dtype.newbyteorder("<"))
            return values.reshape(-1, *default.shape[1:])

        return replace(cls(), **{name: decoded(name, default) for name, default in vars(cls()).items()})


def record_of_version_3(trained: Any, held_out: Any = (), near_training: Any = ()) -> SplitRecord:
    """Build a record from the lists of identities in format versions 2 and 3. `trained` is None for exports."""
    return SplitRecord(
        trained=np.array(() if trained is None else trained, np.int64),
        held_out=np.array(held_out, np.int64),
        near_training=np.array(near_training, np.int64),
        knows_trained=trained is not None,
        has_earlier_identities=True,
        is_earlier=True,
    )
