"""Baseline loaders with SSD's augmentation, from torchvision and DALI. Each is a function that loads one batch."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import io, tv_tensors
from torchvision.transforms import v2

from ssd.data.loading.pixels import LoaderConfig
from ssd.model.coder import corners
from ssd.model.network import SSD


class _AugmentedDataset(Dataset):
    """torchvision's "ssdlite" transforms with SSD's colour jitter, applied to uint8 tensors as its docs advise."""

    def __init__(self, job: LoaderConfig) -> None:
        self.catalog = job.catalog
        self.transform = v2.Compose([
            v2.RandomIoUCrop(),
            v2.SanitizeBoundingBoxes(),
            v2.RandomHorizontalFlip(),
            v2.Resize(job.spec.size[::-1]),
            v2.ColorJitter(brightness=0.125, contrast=0.5, saturation=0.5, hue=0.5 / 360),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(job.spec.mean, job.spec.std),
        ])  # fmt: skip

    def __getitem__(self, number: int) -> Any:
        image = tv_tensors.Image(io.decode_image(self.catalog.path(number), mode=io.ImageReadMode.RGB))
        truth = self.catalog.truth(number)
        boxes = tv_tensors.BoundingBoxes(torch.tensor(truth.boxes).float(), format="XYXY", canvas_size=image.shape[1:])
        return self.transform(image, {"boxes": boxes, "labels": torch.tensor(truth.labels)})


def _collate(samples: list[Any]) -> Any:
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


def torchvision_loader(job: LoaderConfig) -> Callable[[], object]:
    """Return a function that gives a DataLoader's next images: float32 (batch, 3, height, width) on the device."""
    order = itertools.cycle(range(len(job.catalog)))
    batches = iter(
        DataLoader(_AugmentedDataset(job), job.batch_size, sampler=order, num_workers=job.workers, collate_fn=_collate)
    )
    return lambda: next(batches)[0].to(job.device)


def dali_reader(job: LoaderConfig, scratch: Path) -> Callable[[], object]:
    """Return a function that gives the next images, matched boxes and labels from a plain DALI pipeline.

    It uses DALI's own COCO reader, `random_bbox_crop` and `box_encoder`. The labels are written into `scratch`.
    """
    from nvidia.dali import Pipeline, fn, types

    (scratch / "reader.json").write_text("".join(job.catalog.coco_json()))
    on_gpu = job.device.type == "cuda"
    size = job.spec.size[0]
    pipeline = Pipeline(job.batch_size, job.workers, 0 if on_gpu else None, exec_dynamic=True)
    with pipeline:
        files, boxes, labels = fn.readers.coco(
            file_root=job.catalog.root, annotations_file=str(scratch / "reader.json"), ratio=True, ltrb=True,
            random_shuffle=True, initial_fill=32,
        )  # fmt: skip
        origin, extent, boxes, labels = fn.random_bbox_crop(
            boxes, labels, aspect_ratio=[0.5, 2], thresholds=[0, 0.1, 0.3, 0.5, 0.7, 0.9], scaling=[0.3, 1],
            bbox_layout="xyXY", num_attempts=1,
        )  # fmt: skip
        images = fn.decoders.image_slice(files, origin, extent, device="mixed" if on_gpu else "cpu")
        images = fn.resize(images, size=[size] * 2)
        ranges = {"brightness": (0.875, 1.125), "contrast": (0.5, 1.5), "saturation": (0.5, 1.5), "hue": (-0.5, 0.5)}
        images = fn.color_twist(images, **{name: fn.random.uniform(range=span) for name, span in ranges.items()})
        flip = fn.random.coin_flip()
        mean = [255 * value for value in job.spec.mean]
        std = [255 * value for value in job.spec.std]
        images = fn.crop_mirror_normalize(images, mirror=flip, mean=mean, std=std, dtype=types.FLOAT)
        anchors = corners(SSD(job.spec).anchors).flatten().tolist()
        boxes = fn.bb_flip(boxes, ltrb=True, horizontal=flip)
        pipeline.set_outputs(images, *fn.box_encoder(boxes, labels, anchors=anchors))
    return lambda: [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]
