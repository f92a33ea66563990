"""The outputs that --mode predict builds as its results arrive: detections.json, pictures, videos and pre-labels."""

import json
import logging
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssd.arrays import first_occurrences, hash_to_int64, varied_order
from ssd.boxes import Found, area, sides
from ssd.console import show_table
from ssd.data.catalog import PLAIN, Catalog
from ssd.data.parallel import prefetch_map
from ssd.data.splits.duplicates import connected, natural_order, roboflow_photo, similar_pairs
from ssd.data.splits.similarity import SIDE
from ssd.files import MAX_NAME_BYTES
from ssd.predict.drawing import Mark
from ssd.predict.inputs import Inputs
from ssd.predict.results import as_detections, as_row
from ssd.predict.thresholds import ScoreFilter
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


class FrameResult(NamedTuple):
    """The detections in one image, TIFF page or video frame, small enough to send to another rank."""

    file: str
    size: tuple[int, int]  # the width and height of the upright picture
    found: Found  # with boxes as x1, y1, x2, y2 in pixels
    number: int | None = None  # the frame's index in its video, or None for an image
    seconds: float | None = None  # the frame's time in its video
    page: int | None = None  # the page's index in a TIFF with several
    jpeg: bytes = b""  # the image with its boxes drawn, or empty if it is not drawn
    thumbnail: bytes = b""  # grey uint8 (SIDE, SIDE), by which the pre-labels group nearly identical images


class VideoPiece(NamedTuple):
    """A chunk of an encoded video with its boxes drawn. `file` is the input video, and an empty chunk marks the end."""

    file: str
    content: bytes


def found_marks(found: Found, classes: tuple[str, ...], threshold: float) -> list[Mark]:
    """Return a mark to draw, with a text such as "cat 0.87", for each detection that scores `threshold` or more."""
    rows = zip(*(column[found.scores >= threshold].tolist() for column in found))
    return [Mark(box, label, f"{classes[label - 1]} {score:.2f}") for box, score, label in rows]


class DetectionsFile:
    """Writes detections.json, a list that is valid JSON after every frame, so it can be read however the run ends."""

    def __init__(self, folder: RunFolder, classes: tuple[str, ...]) -> None:
        self.path = folder.file("detections.json")
        self.rows = 0  # the number of detections written
        self._classes = classes
        self._file = folder.growing(self.path, start="[", ending="\n]\n")

    def add(self, result: FrameResult) -> None:
        """Append one row for each of a frame's detections."""
        source: dict[str, object] = {"file": result.file}
        if result.seconds is not None:
            source |= {"frame": result.number, "seconds": round(result.seconds, 6)}
        if result.page is not None:
            source["page"] = result.page
        rows = [source | as_row(item) for item in as_detections(result.found, self._classes)]
        if rows:
            separator = "," if self.rows else ""
            without_brackets = json.dumps(rows, allow_nan=False)[1:-1]
            self._file.append(separator + "\n" + without_brackets)
            self.rows += len(rows)


class DetectionCounter:
    """Counts the images, each video's frames, and each class's detections that reach their threshold."""

    def __init__(self, classes: tuple[str, ...], score_filter: ScoreFilter) -> None:
        self._classes = classes
        self._score_filter = score_filter
        self._images = 0
        self._frames = Counter[str]()  # by video file
        self._counts = Counter(dict.fromkeys(score_filter.thresholds, 0))  # by class name

    def add(self, result: FrameResult) -> None:
        """Count one frame and its detections."""
        labels = self._score_filter.above_threshold(result.found).labels
        self._counts.update(self._classes[label - 1] for label in labels)
        if result.number is None:
            self._images += 1
        else:
            self._frames[result.file] += 1

    def show(self) -> None:
        """Log the totals, and show a table of the counts by class."""
        amounts = {"image": self._images, "video frame": self._frames.total()}
        sources = " and ".join(f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in amounts.items() if n)
        total = self._counts.total()
        objects = f"{total:,} object{'s' * (total != 1)}"
        log.info(f"Found {objects} in {sources}, with {self._score_filter.describe()} (--draw-threshold).")
        if rows := [(name, f"{number:,}") for name, number in self._counts.most_common() if number]:
            show_table(["class", "count"], rows)

    def summary(self, inputs_by_rank: Sequence[Inputs], seconds: float) -> dict[str, Any]:
        """Return the counts, the unreadable files and the speed, as entries for summary.json.

        It takes every rank's `Inputs`, because only the rank that read a file knows what was wrong with it.
        """
        videos = [
            {"file": file, "frames": frames, "fault": max(inputs.videos[file].fault for inputs in inputs_by_rank)}
            for file, frames in self._frames.items()
        ]
        return {
            "images": self._images,
            "videos": videos,
            "counts": dict(self._counts),
            "thresholds": self._score_filter.thresholds,
            "unreadable": sorted({file for inputs in inputs_by_rank for file in inputs.unreadable}),
            "seconds": seconds,
            "images_per_second": (self._images + self._frames.total()) / seconds,
        }


class PictureWriter:
    """Saves the images and videos with their boxes drawn, in the subfolder `pictures`.

    Each keeps its input's path relative to `common_folder`, so that files of the same name do not collide.
    """

    def __init__(self, common_folder: str, folder: RunFolder) -> None:
        self._common_folder = common_folder
        self._folder = folder
        self.path = folder.empty_subfolder("pictures")
        self._used_names: set[str] = set()

    def _unique_path(self, file: str, suffixes: tuple[str, ...], page: int | None = None) -> Path:
        """Reserve and return the output path for an input file, or for one of its pages.

        The first of `suffixes` is appended until the name ends with one of them and is unused, ignoring case. A name
        that would grow too long for the file system is shortened.
        """
        name = os.path.relpath(file, self._common_folder)
        if page is not None:
            folder, base = os.path.split(name)
            name = os.path.join(folder, f"{os.fsdecode(os.fsencode(base)[: MAX_NAME_BYTES - 20])}.page-{page}")
        while not name.lower().endswith(suffixes) or name.casefold() in self._used_names:
            if len(os.fsencode(os.path.basename(name) + suffixes[0])) > MAX_NAME_BYTES:
                name = f"{name[:-20]}~{len(self._used_names)}"
            name += suffixes[0]
        self._used_names.add(name.casefold())
        return self.path / name

    def _save_image(self, task: tuple[FrameResult, Path | None]) -> FrameResult:
        """Write a result's JPEG to the path that comes with it, if there is one, and return the result."""
        result, target = task
        if target:
            # The file is not flushed to disk, because that would take longer than drawing the picture again.
            with self._folder.replacing(target, durable=False) as scratch:
                scratch.write_bytes(result.jpeg)
        return result

    def save_each(self, items: Iterable[Any], workers: int) -> Iterator[FrameResult]:
        """Save the pictures in a stream of `FrameResult`s and `VideoPiece`s, and yield the results in order.

        An image's result is yielded once its JPEG is saved. Images are written in `workers` threads.
        """

        def with_path(result: FrameResult) -> tuple[FrameResult, Path | None]:
            path = self._unique_path(result.file, (".jpg", ".jpeg"), result.page) if result.jpeg else None
            return result, path

        for video_file, group in groupby(items, lambda item: isinstance(item, VideoPiece) and item.file):
            if video_file:
                target = self._unique_path(video_file, (".mp4",))
                with self._folder.replacing(target) as scratch, scratch.open("wb") as file:
                    file.writelines(takewhile(bool, (piece.content for piece in group)))
            else:
                tasks = map(with_path, group)
                yield from prefetch_map(self._save_image, tasks, lambda task: len(task[0].jpeg), workers)


def catalog_without_boxes(root: str, names: Sequence[str], sizes: Sequence[Any]) -> Catalog:
    """Return a catalog of images without classes or boxes.

    `names` are paths relative to `root`. `sizes` holds each image's width and height, as pairs or as a flat sequence.
    """
    return Catalog(
        root=root,
        classes=(),
        category_ids=(),
        files=np.array(list(map(os.fsencode, names)), bytes),
        ids=np.array([json.dumps(number).encode() for number in range(1, len(names) + 1)]),
        sizes=np.array(sizes, int).reshape(-1, 2),
        file_sizes=np.zeros(len(names), int),
        pillow_only=np.zeros(len(names), bool),
        starts=np.zeros(len(names) + 1, int),
        boxes=np.zeros((0, 4)),
        labels=np.zeros(0, int),
        kinds=np.zeros(0, int),
        areas=np.zeros(0),
    )


def detection_uncertainty(scores: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    """Return each detection's uncertainty (n,): 1 if its score is on its threshold, and 0 at a score of 0 or 1.

    It is the cube of a linear ramp on each side of the threshold. `scores` is (n,), and `thresholds` is (n,) or one
    number.
    """
    below = scores / np.maximum(thresholds, 1e-9)
    above = (1 - scores) / np.maximum(1 - thresholds, 1e-9)
    return np.where(scores < thresholds, below, above) ** 3


class Prelabels:
    """Collects a model's detections as labels for a person to correct, and ranks the images for that review.

    The data is held in flat arrays, so that an image costs little more memory than its boxes.
    """

    def __init__(self, root: str, classes: tuple[str, ...], score_filter: ScoreFilter) -> None:
        self._root = root
        self._classes = classes
        self._score_filter = score_filter
        # For each image:
        self.files: list[str] = []
        self._sizes = array("q")  # width and height
        self._box_counts = array("q")
        self._uncertainties = array("d")  # the sum over all its detections
        self._most_uncertain_labels = array("q")  # the class that adds most to that sum, or 0 if none adds anything
        self._thumbnails = bytearray()  # SIDE x SIDE bytes
        # For each box:
        self._boxes = array("d")  # x1, y1, x2, y2 in pixels
        self._labels = array("q")  # the model's class numbers, counted from 1

    def add(self, result: FrameResult) -> None:
        """Record an image's uncertainty, and its boxes that reach their threshold. Ignore video frames and TIFF pages.

        Boxes are clipped to the image, and dropped if a side is then shorter than a pixel.
        """
        if result.page == 0:
            log.warning(f"{result.file} is not pre-labelled: no label format can name its pages. Save each as a file.")
        if result.page is not None or result.number is not None:
            return
        found = result.found
        confident = self._score_filter.above_threshold(result.found)
        boxes = confident.boxes.clip(0, result.size * 2).round(2)
        kept = (sides(boxes) >= 1).all(axis=1)
        self.files.append(result.file)
        self._sizes.extend(result.size)
        self._box_counts.append(int(kept.sum()))
        self._boxes.extend(boxes[kept].ravel().tolist())
        self._labels.extend(confident.labels[kept].tolist())
        uncertainties = detection_uncertainty(found.scores, self._score_filter.threshold_of(found.labels))
        by_label = np.bincount(found.labels, uncertainties, minlength=1)
        self._uncertainties.append(by_label.sum())
        self._most_uncertain_labels.append(int(by_label.argmax()))
        self._thumbnails += result.thumbnail or bytes(SIDE**2)

    def catalog(self) -> Catalog:
        """Return the images and boxes as a model-labelled catalog, which lists only the classes that were asked for."""
        boxes = np.array(self._boxes).reshape(-1, 4)
        classes = tuple(self._score_filter.thresholds)
        # This maps the model's class numbers to those among the listed classes. Both are counted from 1.
        new_labels = np.cumsum([False, *(name in self._score_filter.thresholds for name in self._classes)])
        names = [os.path.relpath(file, self._root) for file in self.files]
        return replace(
            catalog_without_boxes(self._root, names, self._sizes),
            classes=classes,
            category_ids=tuple(range(1, len(classes) + 1)),
            starts=np.append(0, np.cumsum(self._box_counts)),
            boxes=boxes,
            labels=new_labels[np.array(self._labels)],
            kinds=np.full(len(boxes), PLAIN),
            areas=area(boxes),
            by_model=np.ones(len(names), bool),
        )

    def ranking(self) -> list[dict[str, object]]:
        """Return the rows of label_next.json: one for each image, in the order in which to review them.

        The images are sorted by uncertainty, alternating between classes and between groups of duplicates. A group
        holds nearly identical images, and those that Roboflow augmented from one photo.
        """
        thumbnails = np.frombuffer(self._thumbnails, np.uint8).reshape(-1, SIDE, SIDE)
        pairs = similar_pairs(thumbnails, natural_order(self.files))
        photo_keys = [hash_to_int64(os.fsencode(name)) if name else 0 for name in map(roboflow_photo, self.files)]
        first_of_photo = first_occurrences(np.array(photo_keys))
        count = len(self.files)
        groups = connected(count, [(np.arange(count), first_of_photo), (pairs[:, 0], pairs[:, 1])])
        order = varied_order(np.array(self._uncertainties), np.array(self._most_uncertain_labels), groups)
        return [
            {
                "file": self.files[image],
                "uncertainty": round(self._uncertainties[image], 3),
                "boxes": self._box_counts[image],
                "class": self._classes[label - 1] if (label := self._most_uncertain_labels[image]) else None,
                "group": int(groups[image]),
            }
            for image in order.tolist()
        ]
