"""The catalog: the in-memory form of a data set, which every label format is read into."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ssd.arrays import concatenated_ranges, first_occurrences
from ssd.boxes import Found, GroundTruth, to_xywh
from ssd.data.media.images import ImageFault, read_upright
from ssd.spec import PixelRange

# Kinds of box. Evaluation ignores difficult and crowd boxes. Training leaves out only the crowds.
PLAIN, DIFFICULT, CROWD = 0, 1, 2
# The per-image columns that default to zeros, with their dtypes.
_OPTIONAL = {
    "digests": np.int64,
    "group_keys": np.int64,
    "sets": np.int32,
    "by_model": bool,
    "is_seen": bool,
    "is_near_training": bool,
}
_PER_IMAGE = ("files", "ids", "sizes", "file_sizes", "pillow_only", *_OPTIONAL)
_PER_BOX = ("boxes", "labels", "kinds", "areas")
_empty_column = partial(np.zeros, 0)


@dataclass(frozen=True)
class Catalog:
    """The images and boxes of one split. An image is addressed by its index.

    Everything is stored in flat arrays, because forked workers share arrays but would copy a list of objects. Sizes and
    boxes are in pixels of the upright image, which is the image after its EXIF orientation is applied.
    """

    root: str
    classes: tuple[str, ...]
    category_ids: tuple[int | str | None, ...]  # each class's id in the data set; None if it is not listed there
    files: np.ndarray  # (images,): paths as bytes, relative to root
    ids: np.ndarray  # the data set's image ids, as JSON because they may be text or exceed 64 bits
    sizes: np.ndarray  # (images, 2): width, height
    file_sizes: np.ndarray  # (images,): in bytes
    pillow_only: np.ndarray  # (images,): True where DALI would decode the file to different pixels than Pillow
    starts: np.ndarray  # (images + 1,): image i has the boxes from starts[i] to starts[i + 1]
    boxes: np.ndarray  # (boxes, 4): x1, y1, x2, y2
    labels: np.ndarray  # (boxes,): from 1, so the name is classes[label - 1]
    kinds: np.ndarray  # (boxes,): PLAIN, DIFFICULT or CROWD
    areas: np.ndarray  # (boxes,): COCO's small, medium and large go by the mask's area, not the box's
    is_voc: bool = False  # whether it is also scored as the Pascal VOC devkit does
    pixel_range: PixelRange = None  # the values that are scaled to 0 and 255 in images with over 8 bits
    # These columns have a value for each image, which is 0 unless given.
    digests: np.ndarray = field(default_factory=_empty_column)  # a hash of the encoded pixels, without any metadata
    group_keys: np.ndarray = field(default_factory=_empty_column)  # equal among nearly identical images
    sets: np.ndarray = field(
        default_factory=_empty_column
    )  # the index of its merged data set; sorted in the training split
    by_model: np.ndarray = field(default_factory=_empty_column)  # its boxes are a model's, and nobody has checked them
    is_seen: np.ndarray = field(default_factory=_empty_column)  # the model at hand, or an ancestor, was trained on it
    is_near_training: np.ndarray = field(default_factory=_empty_column)  # it is nearly identical to training images
    knows_seen: bool = True  # otherwise the model's file names no images, and `is_seen` says nothing
    unreadable: int = 0  # how many more images could not be read when the split was scored
    lost_images: int = 0  # how many more were unusable when it was read
    lost_boxes: int = 0  # how many boxes were unusable when it was read
    is_compared: bool = False  # whether it was compared with the training images, so `is_near_training` is valid
    unlabelled: tuple[frozenset[str], ...] = ()  # for each merged set, the classes that only the others label

    def __post_init__(self) -> None:
        for name, kind in _OPTIONAL.items():
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.zeros(len(self), kind))

    def __len__(self) -> int:
        return len(self.files)

    @property
    def box_counts(self) -> np.ndarray:
        """The number of boxes in each image, (images,)."""
        return np.diff(self.starts)

    @property
    def owners(self) -> np.ndarray:
        """The index of the image that each box belongs to, (boxes,)."""
        return np.repeat(np.arange(len(self)), self.box_counts)

    @property
    def most_of_one_class(self) -> np.ndarray:
        """The number of boxes of each image's commonest class, (images,)."""
        stride = len(self.classes) + 1
        pairs, counts = np.unique(self.owners * stride + self.labels, return_counts=True)
        most = np.zeros(len(self), int)
        np.maximum.at(most, pairs // stride, counts)
        return most

    @property
    def groups(self) -> np.ndarray:
        """The index of the first image in each image's group of duplicates, (images,).

        The groups follow `group_keys` where those are set, and otherwise the digests.
        """
        return first_occurrences(np.where(self.group_keys == 0, self.digests, self.group_keys))

    def name(self, image: int) -> str:
        """Return an image's path relative to `root`."""
        return os.fsdecode(self.files[image])

    def path(self, image: int) -> str:
        """Return an image's full path."""
        return os.path.join(self.root, self.name(image))

    def picture(self, image: int, least_scale: float = 1.0) -> Image.Image:
        """Decode an image upright. To save time, a JPEG may be reduced to no less than `least_scale` of its size."""
        return read_upright(self.path(image), least_scale, self.pixel_range)

    def reduced_picture(self, image: int, least_scale: float) -> tuple[Image.Image, int]:
        """Decode an image as `picture` does, and return it with the power of two by which it was reduced.

        Raises an ImageFault if its size does not match the catalog's.
        """
        picture = self.picture(image, least_scale)
        width, height = self.sizes[image].tolist()
        reduction = 2 ** max(round(math.log2(max(width, height) / max(picture.size))), 0)
        if picture.size != (math.ceil(width / reduction), math.ceil(height / reduction)):
            raise ImageFault("its size has changed since the run began")
        return picture, reduction

    def image_id(self, image: int) -> int | str:
        """Return an image's id in the data set, as COCO JSON files refer to it."""
        return json.loads(self.ids[image])

    def truth(self, image: int) -> GroundTruth:
        """Return an image's ground truth, with boxes (n, 4) as x1, y1, x2, y2 in pixels."""
        rows = slice(self.starts[image], self.starts[image + 1])
        kinds = self.kinds[rows]
        return GroundTruth(self.boxes[rows], self.labels[rows], kinds != PLAIN, self.areas[rows], kinds == CROWD)

    def with_images(self, images: np.ndarray) -> "Catalog":
        """Return a catalog of the images with these indices, in this order. Indices may repeat."""
        counts = self.box_counts[images]
        boxes = concatenated_ranges(self.starts[images], counts)
        columns: dict[str, Any] = {name: getattr(self, name)[images] for name in _PER_IMAGE}
        columns |= {name: getattr(self, name)[boxes] for name in _PER_BOX}
        return replace(self, starts=np.append(0, np.cumsum(counts)), **columns)

    def with_boxes(self, keep: np.ndarray) -> "Catalog":
        """Return a catalog with all images, but only the boxes in the bool mask `keep` (boxes,)."""
        columns: dict[str, Any] = {name: getattr(self, name)[keep] for name in _PER_BOX}
        return replace(self, starts=np.append(0, np.cumsum(keep))[self.starts], **columns)

    def followed_by(self, *others: "Catalog") -> "Catalog":
        """Concatenate this catalog and `others`, which must have the same classes and root."""
        parts = self, *others
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in (*_PER_IMAGE, *_PER_BOX)
        }
        columns |= {name: sum(getattr(part, name) for part in parts) for name in ("lost_images", "lost_boxes")}
        box_counts = np.concatenate([part.box_counts for part in parts])
        return replace(self, starts=np.append(0, np.cumsum(box_counts)), **columns)

    def unlabelled_in(self, images: np.ndarray) -> np.ndarray | None:
        """Return a mask (images, 1 + classes) of the classes that were not annotated in each of these images.

        Their objects may be there without a box. The result is None if all merged sets label all classes.
        """
        if not any(self.unlabelled):
            return None
        by_set = [[False, *(name in names for name in self.classes)] for names in self.unlabelled]
        return np.array(by_set)[self.sets[images]]

    def scorable(self, found: Sequence[Found]) -> list[Found]:
        """Return each image's detections without those of the classes that were not annotated in it."""
        unlabelled = self.unlabelled_in(np.arange(len(self)))
        if unlabelled is None:
            return list(found)
        return [
            detections.rows(~is_unlabelled[detections.labels]) for detections, is_unlabelled in zip(found, unlabelled)
        ]

    def caveat_counts(self) -> dict[str, int | None]:
        """Count the images and boxes that distort a score, under the run summary's keys. None means unknown."""
        return {
            "images_seen_in_training": int(self.is_seen.sum()) if self.knows_seen else None,
            "images_near_training": int(self.is_near_training.sum()) if self.is_compared else None,
            "images_scored_as_blank": 0,
            "images_left_out": self.unreadable + self.lost_images,
            "boxes_left_out": self.lost_boxes,
        }

    def caveats(self) -> list[str]:
        """Return a sentence for each thing that distorts a score on these images, such as leaks from training."""
        seen = self.is_seen.sum()
        near = self.is_near_training.sum()
        lost_images = self.unreadable + self.lost_images
        lost_boxes = self.lost_boxes
        images = f"of the {len(self):,} images"
        sentences = {
            f"The model was trained on {seen:,} {images}, so the score overstates how well it does on new ones.": seen,
            f"{near:,} {images} are nearly identical to training images, so other scenes will score lower.": near,
            f"{lost_images:,} more images could not be used, and are left out of the score.": lost_images,
            f"{lost_boxes:,} unusable boxes are left out, so detections of their objects count as false.": lost_boxes,
        }
        return [sentence for sentence, count in sentences.items() if count]

    def for_training(self, background_images: bool) -> "Catalog":
        """Return the catalog without crowd boxes. Images without a box are kept only with `background_images`."""
        catalog = self.with_boxes(self.kinds != CROWD)
        return catalog if background_images else catalog.with_images(np.flatnonzero(catalog.box_counts))

    def with_classes(self, classes: Sequence[str]) -> "Catalog":
        """Renumber the labels to match a model's `classes`. Classes that the model lacks are numbered after those."""
        names = tuple(dict.fromkeys([*classes, *self.classes]))
        own_ids = dict(zip(self.classes, self.category_ids))
        numbers = {name: number for number, name in enumerate(names, 1)}
        labels = np.array([0, *map(numbers.get, self.classes)])[self.labels]
        return replace(self, classes=names, category_ids=tuple(map(own_ids.get, names)), labels=labels)

    def fingerprint(self) -> str:
        """Return a hash of the classes, image sizes and boxes. It does not depend on where the folder is."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for column in (self.sizes, self.file_sizes, self.starts, self.boxes, self.labels, self.kinds):
            digest.update(column.tobytes())
        return digest.hexdigest()

    def coco_json(self, description: str = "") -> Iterator[str]:
        """Yield the split as COCO JSON in pieces, so that a large set is not held in memory twice."""
        categories = [{"id": own, "name": name} for own, name in zip(self.category_ids, self.classes)]
        info = {"description": description} if description else {}
        yield f'{{"info": {json.dumps(info)}, "categories": {json.dumps(categories)},\n"images": ['
        for image, (width, height) in enumerate(self.sizes.tolist()):
            entry = {"id": self.image_id(image), "file_name": self.name(image), "width": width, "height": height}
            yield ("," if image else "") + "\n" + json.dumps(entry)
        yield '],\n"annotations": ['
        for image in np.flatnonzero(self.box_counts).tolist():
            first, end = int(self.starts[image]), self.starts[image + 1]
            image_id = self.image_id(image)
            boxes = to_xywh(self.boxes[first:end]).round(4)
            columns = boxes, self.labels[first:end], self.kinds[first:end], self.areas[first:end]
            rows = zip(*(column.tolist() for column in columns))
            annotations = [
                {"id": number, "image_id": image_id, "category_id": self.category_ids[label - 1], "bbox": box}
                | {"area": round(area, 4), "iscrowd": int(kind != PLAIN)}
                | ({"difficult": 1} if kind == DIFFICULT else {})
                for number, (box, label, kind, area) in enumerate(rows, first + 1)
            ]
            yield ("," if first else "") + "\n" + json.dumps(annotations)[1:-1]
        yield "]}\n"
