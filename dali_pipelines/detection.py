"""One graph for CPU and GPU that carries out a batch's plan. It draws nothing at random itself."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline, fn, types


class Rows(NamedTuple):
    """One batch of the graph's inputs."""

    sources: list[np.ndarray]  # uint8: a file's path, or with `decoded` the window's pixels (height, width, 3)
    origins: np.ndarray  # int32 (rows, 2): the window's x and y in the upright image
    extents: np.ndarray  # int32 (rows, 2): its width and height
    flips: np.ndarray  # int32 (rows,)
    brightness: np.ndarray  # float32 (rows,), as are the next three
    contrast: np.ndarray
    saturation: np.ndarray
    hue: np.ndarray


def _decode(paths: Any, origins: Any, extents: Any, on_gpu: bool) -> Any:
    return fn.decoders.image_slice(
        # A mapped file that is cut short meanwhile would kill the process.
        fn.io.file.read(paths, dont_use_mmap=True),
        origins,
        extents,
        axis_names="WH",
        normalized_anchor=False,
        normalized_shape=False,
        output_type=types.DALIImageType.RGB,
        device="mixed" if on_gpu else "cpu",
        jpeg_fancy_upsampling=True,  # as on the CPU
    )


def detection_pipeline(
    batches: Iterator[Rows],
    *,
    batch_size: int,
    image_size: int,
    mean: Sequence[float],
    std: Sequence[float],
    threads: int,
    gpu: int | None,
    coloured: bool = True,
    decoded: bool = False,
) -> Pipeline:
    """`run()` gives normalised float32 images (rows, size, size, 3). `mean` and `std` are on the scale 0 to 255."""
    pipeline = Pipeline(batch_size, threads, gpu, exec_dynamic=True, prefetch_queue_depth=2)
    with pipeline:
        inputs: Any = fn.external_source(
            batches, num_outputs=len(Rows._fields), layout=["HWC" if decoded else ""] + [""] * (len(Rows._fields) - 1)
        )
        images, origins, extents, flips, brightness, contrast, saturation, hue = inputs
        if not decoded:
            images = _decode(images, origins, extents, gpu is not None)
        elif gpu is not None:
            images = images.gpu()
        images = fn.resize(images, size=[image_size, image_size], interp_type=types.DALIInterpType.INTERP_LINEAR)
        if coloured:
            images = fn.color_twist(images, brightness=brightness, contrast=contrast, saturation=saturation, hue=hue)
        pipeline.set_outputs(fn.crop_mirror_normalize(images, mirror=flips, mean=mean, std=std, output_layout="HWC"))
    return pipeline
