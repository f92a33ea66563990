"""One DALI graph for CPU and GPU that carries out a batch's plan. It draws nothing at random itself.

A sample is made of pieces. Each piece is a window of an image, which is decoded, resized, perhaps mirrored, and pasted
into its sample. Without mosaic or padding, each sample is one piece, and nothing is pasted.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from torch import Tensor

# Where a piece's pixels come from: a file that is decoded in one of three ways, or an array.
Input = Literal["gpu-window", "gpu-image", "cpu-window", "pixels"]
_COLOURS = ("brightness", "contrast", "saturation", "hue")


class Pieces(NamedTuple):
    """A batch's pieces. Points are (x, y) and sizes are (width, height), in pixels."""

    sources: list[np.ndarray]  # uint8: a file's path, or an image (height, width, 3)
    windows: np.ndarray  # (pieces, 4): x1, y1, x2, y2 of the part that is used, which may lie between pixels
    flips: np.ndarray  # (pieces,): whether it is mirrored
    samples: np.ndarray  # (pieces,): the sample that it belongs to, in rising order
    places: np.ndarray  # (pieces, 4): its x, y, width and height in that sample


class Samples(NamedTuple):
    """A batch's samples: what is done to each once its pieces are in place."""

    colours: np.ndarray  # (samples, 4): the factors of brightness, contrast and saturation, and the hue in degrees
    blanks: list[np.ndarray]  # (rectangles, 4) for each sample: x, y, width and height of what no piece covers


class Finishing(NamedTuple):
    """The settings with which a GPU turns samples into the network's input. Colours are on the scale 0 to 255."""

    changes_colours: bool
    blank_colour: Sequence[float]
    mean: Sequence[float]
    std: Sequence[float]
    dtype: torch.dtype  # float16 or float32
    channels_last: bool


def _windows(sources: Any, origins: Any, extents: Any, source: Input) -> Any:
    """Add the operators that read and decode each piece's image, if it is a file, and crop its window."""
    window = {"axis_names": "WH", "normalized_anchor": False, "normalized_shape": False}
    if source == "pixels":
        return fn.slice(sources, origins, extents, **window)
    # A memory-mapped file that is truncated while it is read would kill the process.
    files = fn.io.file.read(sources, dont_use_mmap=True)
    device = "cpu" if source == "cpu-window" else "mixed"
    # Fancy upsampling makes the GPU's chroma agree with the CPU's.
    options = {"device": device, "output_type": types.RGB, "jpeg_fancy_upsampling": True}
    if source == "gpu-image":
        return fn.slice(fn.decoders.image(files, **options), origins, extents, **window)
    return fn.decoders.image_slice(files, origins, extents, **window, **options)


def _to_yx(points: np.ndarray, dtype: type) -> np.ndarray:
    """Convert (n, 2) from (x, y) to DALI's (y, x)."""
    return points[:, ::-1].astype(dtype, order="C")


class DetectionPipeline:
    """Makes batches of samples of one size, two batches ahead of their use.

    Args:
        batches: The description of each batch.
        source: What `Pieces.sources` holds, and where it is decoded.
        most_pieces: The largest number of pieces in a batch.
        size: A sample's width and height.
        pastes: Whether a sample may be anything but one piece that fills it.
        device: Where the pieces are resized and pasted, and where the batches are returned.
        finishing: Without it, batches are uint8 (samples, height, width, 3), with black blanks and unchanged colours.
            With it, they are normalised, and of shape (samples, 3, height, width).
    """

    def __init__(
        self,
        batches: Iterator[tuple[Pieces, Samples]],
        *,
        source: Input,
        most_pieces: int,
        size: tuple[int, int],
        pastes: bool,
        threads: int,
        device: torch.device,
        finishing: Finishing | None,
    ) -> None:
        self._source = source
        self._size = size
        self._pastes = pastes
        self._device = device
        self._finishing = finishing
        names = self._input_names()
        named_inputs = (self._inputs(*batch) for batch in batches)
        feed = ([inputs[name] for name in names] for inputs in named_inputs)
        layouts = ["HWC" if name == "sources" and source == "pixels" else "" for name in names]
        self.pipeline = Pipeline(most_pieces, threads, device.index, exec_dynamic=True, prefetch_queue_depth=2)
        with self.pipeline:
            inputs = fn.external_source(feed, num_outputs=len(names), layout=layouts, no_copy=source == "pixels")
            self.pipeline.set_outputs(self._graph(dict(zip(names, inputs))))

    def _input_names(self) -> list[str]:
        """Return the names of the inputs that this configuration of the graph uses, in the order of feeding."""
        names = ["sources", "origins", "extents", "roi_start", "roi_end", "sizes"]
        if self._pastes:
            names += ["in_ids", "out_anchors", "output_size"]
        if self._finishing and self._finishing.changes_colours:
            names += _COLOURS
        if self._finishing and self._pastes:
            names += ["blank_origins", "blank_sizes"]
        return names

    def _inputs(self, pieces: Pieces, samples: Samples) -> dict[str, Any]:
        """Convert a batch's description into the graph's inputs, by name.

        All of DALI's operators need the same batch size, so the samples are padded with dummy outputs of one pixel
        until they are as many as the pieces.
        """
        # The crop takes whole pixels. The resize takes the exact window from it, and flips it if the ends are swapped.
        origins = np.floor(pieces.windows[:, :2]).astype(np.int32)
        extents = np.ceil(pieces.windows[:, 2:]).astype(np.int32) - origins
        start, end = pieces.windows[:, :2] - origins, pieces.windows[:, 2:] - origins
        start[pieces.flips, 0], end[pieces.flips, 0] = end[pieces.flips, 0], start[pieces.flips, 0]
        inputs = {
            "sources": pieces.sources,
            "origins": origins,
            "extents": extents,
            "roi_start": _to_yx(start, np.float32),
            "roi_end": _to_yx(end, np.float32),
            "sizes": _to_yx(pieces.places[:, 2:], np.float32),
        }
        count = len(samples.colours)
        dummies = len(pieces.sources) - count
        colours = np.pad(samples.colours.astype(np.float32), ((0, dummies), (0, 0)))
        inputs |= dict(zip(_COLOURS, colours.T.copy()))
        if self._pastes:
            first_pieces = np.searchsorted(pieces.samples, np.arange(1, count + dummies))
            inputs["in_ids"] = np.split(np.arange(count + dummies, dtype=np.int32), first_pieces)
            inputs["out_anchors"] = np.split(_to_yx(pieces.places[:, :2], np.int32), first_pieces)
            inputs["output_size"] = np.array([self._size[::-1]] * count + [(1, 1)] * dummies, np.int32)
        if self._pastes and self._finishing:
            # Each sample gets an empty rectangle too, so that none has an empty list.
            blanks = [np.vstack([rectangles, [0, 0, 0, 0]]).astype(np.float32) for rectangles in samples.blanks]
            blanks += [np.zeros((1, 4), np.float32)] * dummies
            inputs["blank_origins"] = [rectangles[:, :2].flatten() for rectangles in blanks]
            inputs["blank_sizes"] = [rectangles[:, 2:].flatten() for rectangles in blanks]
        return inputs

    def _graph(self, inputs: dict[str, Any]) -> Any:
        """Add the operators: decode, crop, resize and flip, paste, and then the finishing. Return the output node."""

        def arguments(*names: str) -> dict[str, Any]:
            return {name: inputs[name] for name in names}

        images = _windows(inputs["sources"], inputs["origins"], inputs["extents"], self._source)
        if self._device.type == "cuda":
            images = images.gpu()
        # A region that starts to the right of its end is mirrored.
        region = arguments("roi_start", "roi_end")
        images = fn.resize(images, size=inputs["sizes"], interp_type=types.INTERP_LINEAR, **region)
        if self._pastes:
            images = fn.multi_paste(images, **arguments("in_ids", "out_anchors", "output_size"))
        finishing = self._finishing
        if not finishing:
            return images

        if finishing.changes_colours:
            images = fn.color_twist(images, **arguments(*_COLOURS))
        if self._pastes:
            blanks = {"anchor": inputs["blank_origins"], "shape": inputs["blank_sizes"], "axis_names": "WH"}
            images = fn.erase(images, fill_value=list(finishing.blank_colour), **blanks)
        return fn.crop_mirror_normalize(
            images,
            mean=finishing.mean,
            std=finishing.std,
            dtype=types.FLOAT16 if finishing.dtype == torch.float16 else types.FLOAT,
            output_layout="HWC" if finishing.channels_last else "CHW",
        )

    def _next_outputs(self) -> tuple[Tensor, list[tuple[int, ...]]]:
        """Return the next outputs as one flat tensor in memory that torch owns, and each one's shape.

        Lending DALI's memory through DLPack would make one of its threads wait for the whole GPU at each release.
        """
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        (outputs,) = self.pipeline.run(stream)
        dtype = self._finishing.dtype if self._finishing else torch.uint8
        shapes = outputs.shape()
        values = torch.empty(sum(map(math.prod, shapes)), dtype=dtype, device=self._device)
        on_stream = {"cuda_stream": stream.cuda_stream, "non_blocking": True} if stream else {}
        outputs.copy_to_external(ctypes.c_void_p(values.data_ptr()), **on_stream)
        return values, shapes

    def next_pieces(self) -> list[Tensor]:
        """Return the next batch's resized pieces, which may differ in size, as uint8 (height, width, 3).

        The pipeline must have been built without `pastes` and `finishing`.
        """
        values, shapes = self._next_outputs()
        return [piece.view(shape) for piece, shape in zip(values.split(list(map(math.prod, shapes))), shapes)]

    def next_batch(self, samples: int) -> Tensor:
        """Return the next batch, which has `samples` samples. The class's docstring gives its shape and dtype."""
        finishing = self._finishing
        width, height = self._size
        values = self._next_outputs()[0][: samples * height * width * 3]
        if finishing and not finishing.channels_last:
            return values.view(samples, 3, height, width)
        images = values.view(samples, height, width, 3)
        return images.permute(0, 3, 1, 2) if finishing else images
