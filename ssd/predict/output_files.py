"""What --mode predict writes while its results come: detections.json, pictures, videos and pre-labels."""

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
    """What was found in an image, a page or a video's frame. It is small enough to send to another rank."""

    file: str
    size: tuple[int, int]
    found: Found
    number: int | None = None  # in its video
    seconds: float | None = None
    page: int | None = None
    jpeg: bytes = b""  # an image with its boxes drawn
    thumbnail: bytes = b""  # for pre-labels: what `thumbnail_of` gives, by which nearly identical images are grouped


class VideoPiece(NamedTuple):
    """Bytes of a video with its boxes drawn. An empty piece ends it."""

    file: str
    content: bytes


def found_marks(found: Found, classes: tuple[str, ...], threshold: float) -> list[Mark]:
    rows = zip(*(column[found.scores >= threshold].tolist() for column in found))
    return [Mark(box, label, f"{classes[label - 1]} {score:.2f}") for box, score, label in rows]


class DetectionsFile:
    """A JSON list that is complete again after each frame, so that it can be read however the run ends."""

    def __init__(self, folder: RunFolder, classes: tuple[str, ...]) -> None:
        self.path, self._classes, self.rows = folder.file("detections.json"), classes, 0
        self._file = folder.growing(self.path, start="[", ending="\n]\n")

    def add(self, result: FrameResult) -> None:
        source: dict[str, object] = {"file": result.file}
        if result.seconds is not None:
            source |= {"frame": result.number, "seconds": round(result.seconds, 6)}
        if result.page is not None:
            source["page"] = result.page
        rows = [source | as_row(item) for item in as_detections(result.found, self._classes)]
        if rows:
            self._file.append(("," if self.rows else "") + "\n" + json.dumps(rows, allow_nan=False)[1:-1])
            self.rows += len(rows)


class Tally:
    """The images, each video's frames, and the detections that reach their threshold."""

    def __init__(self, classes: tuple[str, ...], keep: ScoreFilter) -> None:
        self._classes, self._keep, self._images = classes, keep, 0
        self._frames, self._counts = Counter[str](), Counter(dict.fromkeys(keep.thresholds, 0))

    def add(self, result: FrameResult) -> None:
        self._counts.update(self._classes[label - 1] for label in self._keep.above_threshold(result.found).labels)
        if result.number is None:
            self._images += 1
        else:
            self._frames[result.file] += 1

    def show(self) -> None:
        amounts = {"image": self._images, "video frame": self._frames.total()}
        sources = " and ".join(f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in amounts.items() if n)
        log.info(f"Found {self._counts.total():,} in {sources}, with {self._keep.describe()} (--draw-threshold).")
        if rows := [(name, f"{number:,}") for name, number in self._counts.most_common() if number]:
            show_table(["class", "count"], rows)

    def summary(self, inputs_by_rank: Sequence[Inputs], seconds: float) -> dict[str, Any]:
        """Only the rank that read a file knows its fault."""
        videos = [
            {"file": file, "frames": frames, "fault": max(inputs.videos[file].fault for inputs in inputs_by_rank)}
            for file, frames in self._frames.items()
        ]
        return {
            "images": self._images, "videos": videos, "counts": dict(self._counts), "thresholds": self._keep.thresholds,
            "unreadable": sorted({file for inputs in inputs_by_rank for file in inputs.unreadable}),
            "seconds": seconds, "images_per_second": (self._images + self._frames.total()) / seconds,
        }  # fmt: skip


class Pictures:
    """Saves what was drawn. A picture keeps its input's name and folders, so that no two collide."""

    def __init__(self, common_folder: str, folder: RunFolder) -> None:
        self._common_folder, self._folder = common_folder, folder
        self.path = folder.empty_subfolder("pictures")
        self._taken: set[str] = set()

    def _target(self, file: str, suffixes: tuple[str, ...], page: int | None = None) -> Path:
        name = os.path.relpath(file, self._common_folder)
        if page is not None:
            folder, base = os.path.split(name)
            name = os.path.join(folder, f"{os.fsdecode(os.fsencode(base)[: MAX_NAME_BYTES - 20])}.page-{page}")
        while not name.lower().endswith(suffixes) or name.casefold() in self._taken:
            if len(os.fsencode(os.path.basename(name) + suffixes[0])) > MAX_NAME_BYTES:
                name = f"{name[:-20]}~{len(self._taken)}"
            name += suffixes[0]
        self._taken.add(name.casefold())
        return self.path / name

    def _save_image(self, task: tuple[FrameResult, Path | None]) -> FrameResult:
        result, target = task
        if target:
            self._folder.write(target, result.jpeg)
        return result

    def saving(self, items: Iterable[Any], workers: int) -> Iterator[FrameResult]:
        """From results and pieces of videos. It passes the results on, each once it is saved."""
        for video, run in groupby(items, lambda item: isinstance(item, VideoPiece) and item.file):
            if video:
                with self._folder.replacing(self._target(video, (".mp4",))) as scratch, scratch.open("wb") as file:
                    file.writelines(takewhile(bool, (piece.content for piece in run)))
            else:
                tasks = (
                    (one, self._target(one.file, (".jpg", ".jpeg"), one.page) if one.jpeg else None) for one in run
                )
                yield from prefetch_map(self._save_image, tasks, lambda task: len(task[0].jpeg), workers)


def catalog_without_boxes(root: str, names: Sequence[str], sizes: Sequence[Any]) -> Catalog:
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


def doubts(scores: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
    """For each detection: 1 on its threshold, and 0 at a score of 0 or 1."""
    below, above = scores / np.maximum(thresholds, 1e-9), (1 - scores) / np.maximum(1 - thresholds, 1e-9)
    return np.where(scores < thresholds, below, above) ** 3


class Prelabels:
    """The columns are flat arrays, so that an image costs little more than its boxes."""

    def __init__(self, root: str, classes: tuple[str, ...], keep: ScoreFilter) -> None:
        self._root, self._classes, self._keep = root, classes, keep
        self.files: list[str] = []
        self._sizes, self._counts, self._labels = array("q"), array("q"), array("q")
        self._boxes, self._uncertainties = array("d"), array("d")
        self._doubted_labels, self._thumbnails = array("q"), bytearray()

    def add(self, result: FrameResult) -> None:
        if result.page == 0:
            log.warning(f"{result.file} is not pre-labelled: no label format can name its pages. Save each as a file.")
        if result.page is not None or result.number is not None:
            return
        found, sure = result.found, self._keep.above_threshold(result.found)
        boxes = sure.boxes.clip(0, result.size * 2).round(2)
        kept = (sides(boxes) >= 1).all(axis=1)
        self.files.append(result.file)
        self._sizes.extend(result.size)
        self._counts.append(int(kept.sum()))
        self._boxes.extend(boxes[kept].ravel().tolist())
        self._labels.extend(sure.labels[kept].tolist())
        by_label = np.bincount(found.labels, doubts(found.scores, self._keep.threshold_of(found.labels)), minlength=1)
        self._uncertainties.append(by_label.sum())
        self._doubted_labels.append(int(by_label.argmax()))
        self._thumbnails += result.thumbnail or bytes(SIDE**2)

    def catalog(self) -> Catalog:
        """It lists only the classes that were asked for."""
        boxes, classes = np.array(self._boxes).reshape(-1, 4), tuple(self._keep.thresholds)
        new_labels = np.cumsum([False, *(name in self._keep.thresholds for name in self._classes)])
        names = [os.path.relpath(file, self._root) for file in self.files]
        return replace(
            catalog_without_boxes(self._root, names, self._sizes),
            classes=classes,
            category_ids=tuple(range(1, len(classes) + 1)),
            starts=np.append(0, np.cumsum(self._counts)),
            boxes=boxes,
            labels=new_labels[np.array(self._labels)],
            kinds=np.full(len(boxes), PLAIN),
            areas=area(boxes),
            by_model=np.ones(len(names), bool),
        )

    def ranking(self) -> list[dict[str, object]]:
        pairs = similar_pairs(
            np.frombuffer(self._thumbnails, np.uint8).reshape(-1, SIDE, SIDE), natural_order(self.files)
        )
        photos = first_occurrences(
            np.array([hash_to_int64(os.fsencode(name)) if name else 0 for name in map(roboflow_photo, self.files)])
        )
        groups = connected(len(photos), [(np.arange(len(photos)), photos), (pairs[:, 0], pairs[:, 1])])
        order = varied_order(np.array(self._uncertainties), np.array(self._doubted_labels), groups)
        return [
            {
                "file": self.files[image],
                "uncertainty": round(self._uncertainties[image], 3),
                "boxes": self._counts[image],
                "class": self._classes[label - 1] if (label := self._doubted_labels[image]) else None,
                "group": int(groups[image]),
            }
            for image in order.tolist()
        ]
