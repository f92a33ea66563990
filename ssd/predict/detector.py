"""`Detector`, the Python interface for running a trained model on images, videos and cameras."""

import logging
import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from itertools import islice
from numbers import Integral
from typing import Any, BinaryIO, overload

import numpy as np
from PIL import Image

from ssd.data.media.depth import describe_range
from ssd.data.media.feeds import feed_frames, newest
from ssd.data.media.images import FLATTENED
from ssd.data.media.video import VideoFault
from ssd.errors import UserError, require_count, suggesting_keywords
from ssd.predict.inputs import Inputs
from ssd.predict.model import Frame, Model, find_objects
from ssd.predict.pictures import LazyPicture, is_batch, is_one_image, to_picture
from ssd.predict.results import Detections, SourcePosition, as_detections
from ssd.predict.thresholds import PER_CLASS, ScoreFilter, Threshold
from ssd.spec import ImageSize

log = logging.getLogger(__name__)
ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray
Classes = str | Iterable[str] | None
Frames = Generator[Frame, None, None]


class Detector:
    """A model that is ready to use, as `ssd.load_detector` makes it. Several threads may call it at once.

    Attributes:
        classes: The class names.
        image_size: The network's input: a square's side, or a width and a height.
        tile: The side of the windows that large images are cut into, or None.
        score_threshold: The score from which a detection is returned: a number, or one for each class.
        class_thresholds: The score that gave each class its best F1 in validation, if the model stores these.
    """

    def __init__(self, model: Model, batch_size: int, score_threshold: Threshold = None) -> None:
        self._model = model
        self._batch_size = batch_size
        self._has_warned_of_low_contrast = False
        self.classes: tuple[str, ...] = model.spec.classes
        self.image_size: ImageSize = model.spec.image_size
        self.tile: int | None = model.spec.tile
        self.class_thresholds: dict[str, float] = dict(model.validated.by_class)

        score_filter = ScoreFilter(self.classes, model.validated, score_threshold)
        is_default = score_threshold is None
        if is_default and score_filter.default < model.spec.score_threshold:  # an export may have a higher one built in
            score_filter = ScoreFilter(self.classes, model.validated, model.spec.score_threshold)
        is_by_class = isinstance(score_threshold, Mapping) or score_threshold == PER_CLASS
        is_by_class |= len(set(score_filter.thresholds.values())) > 1  # as with --keep-classes
        self.score_threshold: float | dict[str, float] = (
            score_filter.thresholds if is_by_class else score_filter.default
        )
        model.down_to(score_filter.lowest)  # an export with a higher threshold built in raises here, not later
        if is_default:  # as a warning, because Python shows no lower level unless it is told to
            log.warning(
                f"The detector returns detections with {score_filter.describe()}. score_threshold sets another."
            )

    def __repr__(self) -> str:
        return f"<Detector: {self._model.spec.describe()}, score_threshold={self.score_threshold}>"

    def _score_filter(self, threshold: Threshold, classes: Classes) -> ScoreFilter:
        """Return the filter for one call, in which that call's arguments override the detector's threshold."""
        validated = self._model.validated
        if isinstance(threshold, Mapping):  # the classes that it leaves out keep the detector's threshold
            threshold = ScoreFilter(self.classes, validated, self.score_threshold).thresholds | dict(threshold)
        if classes is not None and (isinstance(classes, str) or not isinstance(classes, Iterable)):
            classes = [classes]
        wanted = self.score_threshold if threshold is None else threshold
        return ScoreFilter(self.classes, validated, wanted, classes, self._model.spec.agnostic_nms)

    def _make_frame(self, picture: Image.Image, number: int | None = None, seconds: float | None = None) -> Frame:
        """Prepare an image as the model's input. Warn, once, if scaling it to 8 bits has left little contrast."""
        if FLATTENED in picture.info and not self._has_warned_of_low_contrast:
            self._has_warned_of_low_contrast = True
            limits = describe_range(self._model.spec.pixel_range)
            log.warning(
                f"An image of more than 8 bits shows little contrast in the model's range ({limits}), so objects may "
                "be missed."
            )
        return Frame(picture, self._model.prepare(picture), picture.size, number=number, seconds=seconds)

    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...], **options: Any) -> list[Detections]: ...
    @overload
    def __call__(self, images: ImageLike, **options: Any) -> Detections: ...
    @overload
    def __call__(self, images: Any, **options: Any) -> Any: ...
    @suggesting_keywords  # type: ignore[misc]
    def __call__(
        self, images: Any, *, score_threshold: Threshold = None, classes: Classes = None, bgr: bool = False
    ) -> Any:
        """Detect objects in one image, or in several.

        Args:
            images: A path, the bytes of a file, a binary file object, a Pillow image, an array (height, width, 3) or
                a tensor (3, height, width). Or several: a list, or an array or tensor with a batch dimension first.
            score_threshold: For this call: a number, a mapping by class name, or "per-class" for `class_thresholds`.
            classes: The names of the only classes to return.
            bgr: Arrays and tensors have OpenCV's order of colours.

        Returns:
            The image's `Detections`, or a list with each image's.

        Example:
            >>> detector(cv2.imread("street.jpg"), bgr=True, classes=["car", "bus"]).xyxy
        """
        score_filter = self._score_filter(score_threshold, classes)
        pixel_range = self._model.spec.pixel_range
        batch = images if is_batch(images) else [images]
        files = [LazyPicture(image, pixel_range) if isinstance(image, str | os.PathLike) else None for image in batch]
        frames = (self._make_frame(to_picture(image, pixel_range, bgr)) for image in batch)
        found = find_objects(self._model.down_to(score_filter.lowest), frames, self._batch_size)
        results = [
            Detections(as_detections(score_filter(boxes), self.classes), self.classes, file or frame.picture)
            for (frame, boxes), file in zip(found, files)
        ]
        return results if batch is images else results[0]

    @suggesting_keywords
    def stream(
        self,
        source: Any,
        *,
        score_threshold: Threshold = None,
        classes: Classes = None,
        bgr: bool = False,
        frame_stride: int = 1,
        live: bool | None = None,
    ) -> Generator[Detections, None, None]:
        """Yield each frame's `Detections` when it is asked for. Memory does not grow with the number of frames.

        Args:
            source: The path of a video, an image or a folder, or a pattern; a camera's number; a URL such as
                rtsp://...; or any iterable of images.
            score_threshold, classes, bgr: As in `__call__`.
            frame_stride: Use only every Nth frame of a video or an iterable.
            live: Drop the frames that come while your loop is busy, so that it never falls behind. By default,
                cameras and endless network streams are live. Files never are.

        Example:
            >>> for found in detector.stream("street.mp4", classes="car"):
            ...     print(found.seconds, len(found))
        """
        score_filter = self._score_filter(score_threshold, classes)
        model = self._model.down_to(score_filter.lowest)
        batch_size = 1  # a larger batch would wait for frames that are yet to come
        require_count("frame_stride", frame_stride)
        if isinstance(source, Integral) or (isinstance(source, str) and "://" in source):
            frames = self._frames_from_feed(source if isinstance(source, str) else int(source), frame_stride, live)
        elif isinstance(source, str | os.PathLike):
            frames = self._frames_from_files(os.fspath(source), frame_stride)
            batch_size = self._batch_size
        else:
            images = source if isinstance(source, Iterable) and not is_one_image(source) else [source]
            frames = self._frames_from_images(images, frame_stride, bgr, bool(live))
        return self._detect_in_frames(model, frames, batch_size, score_filter)

    def _detect_in_frames(
        self, model: Model, frames: Frames, batch_size: int, score_filter: ScoreFilter
    ) -> Generator[Detections, None, None]:
        """Yield each frame's `Detections`, and close `frames` when the caller stops."""
        with closing(frames):
            for frame, found in find_objects(model, frames, batch_size):
                place = SourcePosition(frame.file or None, frame.number, frame.seconds, frame.page)
                yield Detections(as_detections(score_filter(found), self.classes), self.classes, frame.picture, place)

    def _frames_from_files(self, location: str, stride: int) -> Frames:
        """Yield the frames of a file, a folder or a pattern. Raise a UserError if none can be read."""
        try:
            inputs = Inputs([location], stride, lambda path: False)
        except UserError as error:
            raise UserError(str(error).removeprefix("--input ")) from None
        is_empty = True
        for frame in inputs.frames(self._model, workers=1):
            is_empty = False
            yield frame
        if is_empty:
            raise UserError(f"No image or video in {location} can be read. The warnings above give the causes.")

    def _frames_from_feed(self, source: int | str, stride: int, live: bool | None) -> Frames:
        """Yield the frames of a camera or a URL."""
        try:
            with closing(feed_frames(source, stride, live, self._model.spec.pixel_range)) as frames:
                yield from (self._make_frame(*frame) for frame in frames)
        except VideoFault as fault:
            raise UserError(str(fault)) from None

    def _frames_from_images(self, images: Iterable[Any], stride: int, bgr: bool, live: bool) -> Frames:
        """Yield every `stride`th image as a frame. With `live`, drop those that come while the caller is busy."""

        def pictures() -> Generator[tuple[Image.Image, int], None, None]:
            for number, image in islice(enumerate(images), 0, None, stride):
                yield to_picture(image, self._model.spec.pixel_range, bgr), number

        with closing(newest(pictures()) if live else pictures()) as taken:
            yield from (self._make_frame(*picture) for picture in taken)
