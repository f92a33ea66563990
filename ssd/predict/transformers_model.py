"""Running a Hugging Face object detector, such as DETR, RT-DETR or D-FINE, through the `Model` interface."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image

from ssd.boxes import Found
from ssd.errors import NON_FINITE_OUTPUTS, UserError, brief, is_out_of_memory
from ssd.predict.model import Model
from ssd.predict.thresholds import ValidatedThresholds
from ssd.spec import COCO_CLASSES, COCO_NAMES_FOR_VOC, ModelSpec

MAX_GPU_BATCH_SIZE = 8  # attention over a large image takes much memory
# As in the examples of transformers. These model types score by a softmax, which is confident even of wrong boxes.
_USUAL_THRESHOLDS = dict.fromkeys(("detr", "yolos", "table-transformer"), 0.9)
PIPELINE_THRESHOLD = 0.5  # for all other model types


def _class_names(id2label: dict[int, str]) -> list[str]:
    """Return the class name of each label id, with "N/A" for the ids that have none."""
    names = [str(id2label.get(number, "N/A")) for number in range(max(id2label) + 1)]
    # Some repositories list COCO's classes under Pascal VOC's names, and would score 0 on those.
    as_coco = [COCO_NAMES_FOR_VOC.get(name, name) for name in names]
    return as_coco if set(as_coco) >= set(COCO_CLASSES) else names


class TransformersModel(Model):
    """A detector from a Hugging Face repository or a local copy of one.

    It runs in fp32, between the repository's own pre- and post-processing, and needs no NMS.
    """

    def __init__(self, repository: str) -> None:
        if not importlib.util.find_spec("transformers"):
            raise UserError(
                f"{repository} is not a checkpoint file. If it is a Hugging Face repository, install transformers with "
                'pip install "ssd-dali[transformers]".'
            )
        from transformers import AutoImageProcessor, AutoModelForObjectDetection, logging

        self.source = repository
        location = os.path.expanduser(repository)
        verbosity = logging.get_verbosity()
        try:
            logging.set_verbosity_error()  # its warnings are about harmless tensors; missing ones are refused below
            # A repository could name an attention kernel too, which would be downloaded and run.
            self._network, loading_info = AutoModelForObjectDetection.from_pretrained(
                location,
                trust_remote_code=False,
                attn_implementation="eager",
                dtype=torch.float32,
                output_loading_info=True,
            )
            self._processor = AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
        except Exception as error:  # errors of the connection, the hub and the library have no common base
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"{repository} is not a checkpoint file, and can't be loaded as a Hugging Face object detector without "
                f"remote code: {brief(error).split('. ')[0]}. Check the name and the network."
            ) from error
        finally:
            logging.set_verbosity(verbosity)
        if missing := sorted(loading_info["missing_keys"]):
            raise UserError(
                f"{repository} is not a trained detector: it has no weights for {missing[0]}. Name another."
            )

        names = _class_names(self._network.config.id2label)
        classes = tuple(name for name in dict.fromkeys(names) if name != "N/A")
        self._labels = np.array([classes.index(name) + 1 if name in classes else 0 for name in names])
        size = self._processor.size
        side = size.get("shortest_edge") or size.get("height") or size.get("max_height")
        kind = self._network.config.model_type
        self.spec = ModelSpec(kind, side, classes, score_threshold=0.01, max_detections=300)
        self.validated = ValidatedThresholds(usual=_USUAL_THRESHOLDS.get(kind, PIPELINE_THRESHOLD))

    precision = "fp32"

    def describe(self) -> str:
        """Return a line for the log that says which model this is."""
        return f"{self.source}: {self.spec.describe()}. It runs in transformers."

    def ready(self, device: torch.device, changes: dict[str, Any]) -> "TransformersModel":
        """Move the network to `device`, apply these changes to the spec, and return this model."""
        self._network.to(device)
        self.spec = replace(self.spec, **changes)
        return self

    def prepare(self, picture: Image.Image, size: tuple[int, int] | None = None, zoom: float = 1.0) -> np.ndarray:
        """Return the image at its full size, uint8 (height, width, 3). The repository's processor resizes it."""
        return np.array(picture)

    def least_scale(self, size: tuple[int, int]) -> float:
        return 1.0

    def batch_size(self, wanted: int) -> int:
        return min(wanted, MAX_GPU_BATCH_SIZE if self._network.device.type == "cuda" else 1)

    def _image_detections(self, result: dict[str, torch.Tensor]) -> Found:
        """Convert the processor's result for one image to our labels, best first, dropping unnamed classes."""
        boxes, scores, labels = (result[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        found = Found(boxes.clip(0, 1) if self.spec.clip_boxes else boxes, scores, self._labels[labels])
        order = np.argsort(-scores, kind="stable")
        return found.rows(order[found.labels[order] > 0][: self.spec.max_detections])

    @torch.no_grad()
    def __call__(self, inputs: Sequence[np.ndarray]) -> list[Found]:
        results = []
        for _, same_shape in groupby(inputs, np.shape):  # padding to a common size would change the results
            images = list(map(Image.fromarray, same_shape))
            outputs = self._network(**self._processor(images=images, return_tensors="pt").to(self._network.device))
            if outputs.logits.isnan().any() or not outputs.pred_boxes.isfinite().all():
                raise UserError(NON_FINITE_OUTPUTS)
            as_fractions = [(1, 1)] * len(images)
            results += self._processor.post_process_object_detection(outputs, self.spec.score_threshold, as_fractions)
        return list(map(self._image_detections, results))

    def summary(self) -> dict[str, Any]:
        return {"runner": "transformers", "runner_fallbacks": []}
