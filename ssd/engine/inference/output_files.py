"""What --mode predict writes while its results come: detections.json, pictures, videos and pre-labels."""

import json
import logging
import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from ssd.boxes import Found, area, sides
from ssd.data.catalog import PLAIN, Catalog
from ssd.data.loading.prefetch import ahead
from ssd.data.media.video import LONGEST_H264_SIDE, VideoWriter
from ssd.detection.inputs import Inputs
from ssd.detection.model import Frame
from ssd.detection.results import named
from ssd.engine.storage.run_folder import RunFolder
from ssd.files import MAX_NAME_BYTES
from ssd.pages.drawing import Mark, draw_marks

log = logging.getLogger(__name__)
Result = tuple[Frame, Found]
LONGEST_JPEG_SIDE = 65_500


def found_marks(found: Found, classes: tuple[str, ...], threshold: float) -> list[Mark]:
    rows = zip(*(column[found.scores >= threshold].tolist() for column in found))
    return [Mark(box, label, f"{classes[label - 1]} {score:.2f}") for box, score, label in rows]


class DetectionsFile:
    """A JSON list that is complete again after each frame, so that it can be read however the run ends."""

    def __init__(self, folder: RunFolder, classes: tuple[str, ...]) -> None:
        self.path, self._classes, self.rows = folder.file("detections.json"), classes, 0
        self._file = folder.growing(self.path, start="[", ending="\n]\n")

    def add(self, frame: Frame, found: Found) -> None:
        source: dict[str, object] = {"file": frame.file}
        if frame.seconds is not None:
            source |= {"frame": frame.number, "seconds": round(frame.seconds, 6)}
        if frame.page is not None:
            source["page"] = frame.page
        rows = [
            source | {"class": item.class_name, "score": item.score, "bbox": [round(value, 3) for value in item.bbox]}
            for item in named(found, self._classes)
        ]
        if rows:
            self._file.append(("," if self.rows else "") + "\n" + json.dumps(rows, allow_nan=False)[1:-1])
            self.rows += len(rows)


class Pictures:
    """Draws the results. A picture keeps its input's name and folders, so that no two collide."""

    def __init__(self, inputs: Inputs, folder: RunFolder, classes: tuple[str, ...], threshold: float) -> None:
        self._inputs, self._folder, self._classes, self._threshold = inputs, folder, classes, threshold
        self.path = folder.empty_subfolder("pictures")
        self._taken: set[str] = set()

    def _target(self, file: str, suffixes: tuple[str, ...], page: int | None = None) -> Path:
        name = os.path.relpath(file, self._inputs.common_folder)
        if page is not None:
            folder, base = os.path.split(name)
            name = os.path.join(folder, f"{os.fsdecode(os.fsencode(base)[: MAX_NAME_BYTES - 20])}.page-{page}")
        while not name.lower().endswith(suffixes) or name.casefold() in self._taken:
            if len(os.fsencode(os.path.basename(name) + suffixes[0])) > MAX_NAME_BYTES:
                name = f"{name[:-20]}~{len(self._taken)}"
            name += suffixes[0]
        self._taken.add(name.casefold())
        return self.path / name

    def _draw(self, result: Result) -> Result:
        frame, found = result
        draw_marks(frame.picture, found_marks(found, self._classes, self._threshold))
        return result

    def _save_image(self, task: tuple[Result, Path]) -> Result:
        result, target = task
        frame, _ = self._draw(result)
        if max(frame.picture.size) > LONGEST_JPEG_SIDE:
            log.warning(f"{frame.file} is not drawn: a JPEG's side can't exceed {LONGEST_JPEG_SIDE:,} pixels.")
            return result
        frame.picture.info.clear()  # it is upright now; the old orientation must not turn it again
        with self._folder.replacing(target) as scratch:
            frame.picture.save(scratch, "JPEG", quality=90)
        return result

    def _save_video(self, file: str, results: Iterator[Result]) -> Iterator[Result]:
        first, video = next(results), self._inputs.videos[file]
        shape = first[0].picture.size, video.rate / self._inputs.frame_stride, video.pixel_aspect
        with (
            self._folder.replacing(self._target(file, (".mp4",))) as scratch,
            closing(VideoWriter(scratch, *shape)) as writer,
        ):
            if writer.is_reduced:
                log.warning(f"{file} is drawn smaller: H.264 allows {LONGEST_H264_SIDE:,} pixels a side.")
            for frame, found in map(self._draw, chain([first], results)):
                writer.add(frame.picture, frame.seconds or 0)
                yield frame, found

    def drawing(self, results: Iterable[Result], workers: int) -> Iterator[Result]:
        """Pass the results on, each once it is drawn."""
        for video, run in groupby(results, lambda result: result[0].number is not None and result[0].file):
            if video:
                yield from self._save_video(video, run)
            else:
                tasks = ((result, self._target(result[0].file, (".jpg", ".jpeg"), result[0].page)) for result in run)
                yield from ahead(self._save_image, tasks, lambda task: task[0][0].pixels, workers)


def uncertainty(scores: np.ndarray, threshold: float) -> float:
    """A soft count of the detections near the threshold. One counts as 1 on it, and as 0 at a score of 0 or 1."""
    nearness = np.where(scores < threshold, scores / max(threshold, 1e-9), (1 - scores) / max(1 - threshold, 1e-9))
    return float((nearness**3).sum())


class Prelabels:
    """The columns are flat arrays, so that an image costs little more than its boxes."""

    def __init__(self, root: str, classes: tuple[str, ...], threshold: float) -> None:
        self._root, self._classes, self._threshold = root, classes, threshold
        self.files: list[str] = []
        self._sizes, self._counts, self._labels = array("q"), array("q"), array("q")
        self._boxes, self._uncertainties = array("d"), array("d")

    def add(self, frame: Frame, found: Found) -> None:
        boxes = found.boxes.clip(0, frame.picture.size * 2).round(2)
        kept = (found.scores >= self._threshold) & (sides(boxes) >= 1).all(axis=1)
        self.files.append(frame.file)
        self._sizes.extend(frame.picture.size)
        self._counts.append(int(kept.sum()))
        self._boxes.extend(boxes[kept].ravel().tolist())
        self._labels.extend(found.labels[kept].tolist())
        self._uncertainties.append(uncertainty(found.scores, self._threshold))

    def catalog(self) -> Catalog:
        boxes, images = np.array(self._boxes).reshape(-1, 4), len(self.files)
        return Catalog(
            root=self._root,
            classes=self._classes,
            category_ids=tuple(range(1, len(self._classes) + 1)),
            files=np.array([os.fsencode(os.path.relpath(file, self._root)) for file in self.files]),
            ids=np.array([json.dumps(number).encode() for number in range(1, images + 1)]),
            sizes=np.array(self._sizes).reshape(-1, 2),
            file_sizes=np.zeros(images, int),
            pillow_only=np.zeros(images, bool),
            starts=np.append(0, np.cumsum(self._counts)),
            boxes=boxes,
            labels=np.array(self._labels),
            kinds=np.full(len(boxes), PLAIN),
            areas=area(boxes),
            by_model=np.ones(images, bool),
        )

    def ranking(self) -> list[dict[str, object]]:
        """The most uncertain image first."""
        order = np.argsort(-np.array(self._uncertainties), kind="stable").tolist()
        return [
            {
                "file": self.files[image],
                "uncertainty": round(self._uncertainties[image], 3),
                "boxes": self._counts[image],
            }
            for image in order
        ]
