"""Running an export of any format, and the sessions of ONNX Runtime and ncnn. It needs no torch."""

import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ssd.boxes import VOTING_IOU, VOTING_MARGIN, VOTING_SCORE, Found, iou
from ssd.errors import UserError, brief, is_out_of_memory
from ssd.model.anchors import anchor_grid, decode_in_numpy
from ssd.predict.export_file import EXPORT_AGAIN, ExportFile, require_libraries
from ssd.predict.model import Model, PaddingModel, padded_batch, size_of
from ssd.predict.thresholds import ValidatedThresholds
from ssd.spec import ModelSpec, size_text

MAX_BATCH_PIXELS = 8 * 300 * 300  # an export runs on the CPU, where a larger batch only takes more memory
# Takes uint8 images (batch, height, width, 3), and returns what `Deployable` does.
LoadedModel = Callable[[np.ndarray], Sequence[np.ndarray]]


def _apply_box_voting(found: Found, boxes: np.ndarray, scores: np.ndarray) -> Found:
    """Refine one image's detections by box voting, as `postprocess.vote` does in torch.

    The voters are all anchors' boxes (anchors, 4), as x1, y1, x2, y2, with their scores (anchors, classes).
    """
    voted = found.boxes.copy()
    for label in np.unique(found.labels):
        rows = np.flatnonzero(found.labels == label)
        voters = np.flatnonzero(scores[:, label - 1] > VOTING_SCORE)
        overlaps = iou(found.boxes[rows, None], boxes[voters])
        may_vote = scores[voters, label - 1] <= found.scores[rows, None] * VOTING_MARGIN
        weights = overlaps * (may_vote & (overlaps > VOTING_IOU)) * scores[voters, label - 1]
        totals = weights.sum(axis=1, keepdims=True)
        voted[rows] = np.where(totals > 0, weights @ boxes[voters] / np.maximum(totals, 1e-12), voted[rows])
    return found._replace(boxes=voted)


def _greedy_nms(boxes: np.ndarray, scores: np.ndarray, spec: ModelSpec) -> Found:
    """Run per-class NMS on one image, for an export without it, and then box voting if `spec` asks for that.

    `boxes` (anchors, 4) are x1, y1, x2, y2, and `scores` are (anchors, classes).
    """
    anchors, classes = np.divmod(np.flatnonzero(scores > spec.score_threshold), scores.shape[1])
    order = np.argsort(-scores[anchors, classes], kind="stable")
    found = Found(boxes[anchors[order]], scores[anchors[order], classes[order]], classes[order] + 1)
    if spec.limits_candidates:
        found = found.best_of_each_class(spec.max_detections)
    kept: list[int] = []
    remaining = np.arange(len(found.scores))
    while len(remaining) and len(kept) < spec.max_detections:
        best, remaining = remaining[0], remaining[1:]
        kept.append(best)
        same_class = np.flatnonzero(found.labels[remaining] == found.labels[best])
        overlaps = iou(found.boxes[best], found.boxes[remaining[same_class]])
        remaining = np.delete(remaining, same_class[overlaps > spec.nms_iou])
    found = found.rows(np.array(kept, int))
    return _apply_box_voting(found, boxes, scores) if spec.box_voting else found


class ExportedModel(PaddingModel):
    """A `Model` that runs an export of any format.

    An export without NMS gets it here. The detections of one with NMS are cut down to what `spec` allows.
    """

    def __init__(self, run: LoadedModel, source: str, spec: ModelSpec) -> None:
        self.run = run
        self.source = source
        self.spec = spec

    def batch_size(self, wanted: int) -> int:
        width, height = self.spec.size
        return min(wanted, max(MAX_BATCH_PIXELS // (width * height), 1))

    def _check_outputs(self, outputs: Sequence[np.ndarray]) -> None:
        """Raise a UserError if the outputs are not finite, or don't have the shapes and classes of the spec."""
        boxes, scores, *labels = outputs
        classes = len(self.spec.classes)
        if labels:
            fits = scores.shape == labels[0].shape == boxes.shape[:2] and labels[0].max() < classes
        else:
            fits = scores.shape == (*boxes.shape[:2], classes)
        if not (fits and boxes.shape[2:] == (4,)):
            raise UserError(f"{self.source} is damaged: its outputs don't fit its metadata. {EXPORT_AGAIN}")
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise UserError(
                f"The outputs of {self.source} are not finite. Export it again; if it is fp16, which can "
                "overflow, choose another --export-precision."
            )

    def _image_detections(self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray | None = None) -> Found:
        """Turn one image's outputs into detections. Only an export with NMS gives `labels`."""
        spec = self.spec
        if labels is None:
            return _greedy_nms(boxes, scores, spec)
        found = Found(boxes, scores, labels + 1).rows(np.flatnonzero(scores > spec.score_threshold))
        return found.rows(slice(spec.max_detections))

    def detect(self, inputs: Sequence[np.ndarray], size: tuple[int, int]) -> list[Found]:
        outputs = self.run(padded_batch(inputs, size))
        self._check_outputs(outputs)
        return [self._image_detections(*of_one_image) for of_one_image in zip(*outputs)]


def channels_first(pictures: np.ndarray) -> np.ndarray:
    """Convert uint8 images (batch, height, width, 3) to float32 (batch, 3, height, width), for plain ONNX and ncnn."""
    return np.ascontiguousarray(pictures.transpose(0, 3, 1, 2), np.float32)


class OnnxSession:
    """A `LoadedModel` of either ONNX format. With 0 threads, ONNX Runtime takes one for each of the machine's cores."""

    def __init__(self, content: bytes, source: str, threads: int) -> None:
        require_libraries(source, "onnx", ["onnxruntime"])
        import onnxruntime  # an optional dependency

        self._source = source
        self.version = onnxruntime.__version__
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # log only fatal errors, since the others are raised as well
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, decoding needs the cores
        try:
            self._session = onnxruntime.InferenceSession(
                content, options, ["CPUExecutionProvider"], enable_fallback=False, read_config_from_model=False
            )
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise self._translate_error(error) from None
        self.output_names = [output.name for output in self._session.get_outputs()]
        self.input_shapes = [images.shape[1:] for images in self._session.get_inputs()]
        self.is_plain = any(images.type == "tensor(float)" for images in self._session.get_inputs())

    def _translate_error(self, error: Exception) -> Exception:
        """Return the exception to raise for one of ONNX Runtime's: a MemoryError or a UserError."""
        if is_out_of_memory(error) or "bad_alloc" in str(error) or "Failed to allocate" in str(error):
            return MemoryError(brief(error))
        return UserError(
            f"ONNX Runtime can't run {self._source}: {brief(error)}. Export it again, or upgrade onnxruntime."
        )

    def __call__(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        """Run uint8 RGB images (batch, height, width, 3). A plain export takes them one at a time."""
        try:
            if not self.is_plain:
                return self._session.run(None, {"images": pixels})
            one_by_one = [self._session.run(None, {"images": image[None]}) for image in channels_first(pixels)]
            return [np.concatenate(parts) for parts in zip(*one_by_one)]
        except Exception as error:
            raise self._translate_error(error) from None


class NcnnSession:
    """A `LoadedModel` of an ncnn export. It decodes the boxes, and returns them with each one's scores."""

    def __init__(self, file: ExportFile, threads: int) -> None:
        require_libraries(file.source, "ncnn", ["ncnn"])
        import ncnn  # an optional dependency

        self._file = file
        self._ncnn = ncnn
        self.version = ncnn.__version__
        self._net = ncnn.Net()
        options = self._net.opt
        options.num_threads = threads or ncnn.get_physical_big_cpu_count()
        options.use_vulkan_compute = options.use_bf16_storage = False
        options.use_fp16_packed = options.use_fp16_storage = options.use_fp16_arithmetic = file.precision == "fp16"
        # ncnn copies weights only when it reads them from a file. Those in memory it would merely point to.
        with tempfile.TemporaryDirectory() as folder:
            weights = Path(folder, "model.bin")
            weights.write_bytes(file.ncnn_weights or b"")
            has_failed = self._net.load_param_mem(file.content.decode()) or self._net.load_model(str(weights))
        if has_failed:
            raise UserError(f"ncnn can't load {file.source}: it may lack one of the layers. Use an ONNX export.")

    def _anchors(self, width: int, height: int) -> np.ndarray:
        """Return the anchors (anchors, 4) of an input as centre, width and height in pixels."""
        if "anchors" in self._file.metadata:
            return np.array(self._file.metadata["anchors"], np.float32)
        levels = []
        for level in self._file.metadata["anchor_levels"]:
            stride = level["stride"]
            cells = math.ceil(width / stride), math.ceil(height / stride)
            levels.append(anchor_grid(cells, (stride, stride), np.array(level["sizes"])))
        return np.concatenate(levels)

    def _run(self, image: np.ndarray) -> list[np.ndarray]:
        """Return the offsets (anchors, 4) and scores (anchors, classes) of a float32 image (3, height, width)."""
        with self._net.create_extractor() as extractor:
            extractor.input("in0", self._ncnn.Mat(image).clone())
            results = [extractor.extract(name) for name in ("out0", "out1")]
            if any(status for status, _ in results):
                raise UserError(f"ncnn can't run {self._file.source}. Use an ONNX export.")
            return [np.array(output) for _, output in results]

    def __call__(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        """Run uint8 RGB images (batch, height, width, 3), and return the outputs of a `Deployable` without NMS."""
        spec = self._file.spec
        size = size_of(pixels[0])
        size = spec.padded_size(size) if spec.any_shape else size
        images = channels_first(padded_batch(list(pixels), size))
        offsets, scores = (np.stack(parts) for parts in zip(*map(self._run, images)))
        return decode_in_numpy(offsets, self._anchors(*size)), scores


def _refuse_looser_post_processing(file: ExportFile, wanted: ModelSpec) -> None:
    """Raise a UserError if `wanted` needs boxes that the file's built-in post-processing has dropped or changed."""
    built_in = file.spec
    conflicts = {
        f"--score-threshold {built_in.score_threshold:g}": wanted.score_threshold < built_in.score_threshold,
        f"--nms-iou {built_in.nms_iou:g}": wanted.nms_iou != built_in.nms_iou,
        f"--max-detections {built_in.max_detections}": wanted.max_detections > built_in.max_detections,
        "--box-voting" if built_in.box_voting else "--no-box-voting": wanted.box_voting != built_in.box_voting,
        "--clip-boxes": built_in.clip_boxes and not wanted.clip_boxes,
    }
    for setting, conflicting in conflicts.items():
        if conflicting:
            raise UserError(
                f"{file.source} has {setting} built in, which can't be undone. Leave that flag out, or export the "
                "checkpoint again with the value that you want, or with --no-export-nms."
            )


def _onnx_session(file: ExportFile, threads: int) -> OnnxSession:
    """Open an ONNX file, and check that its inputs and outputs are those that its metadata describes."""
    session = OnnxSession(file.content, file.source, threads)
    spec = file.spec
    width, height = ("width", "height") if spec.any_shape else spec.size
    if session.input_shapes != [[3, height, width] if session.is_plain else [height, width, 3]]:
        raise file.damaged("its input is not the one that its metadata describes")
    if session.output_names != ["boxes", "scores", "labels"][: 3 if file.has_nms else 2]:
        raise file.damaged("its outputs are not those that its metadata describes")
    return session


class ExportInRuntime(ExportedModel):
    """An ONNX file in ONNX Runtime, or an ncnn export in ncnn.

    `spec` is the file's own, perhaps with other post-processing settings.
    """

    def __init__(self, file: ExportFile, spec: ModelSpec, threads: int) -> None:
        if file.has_nms:
            _refuse_looser_post_processing(file, spec)
        if spec.size != file.spec.size and not file.spec.any_shape:
            raise UserError(
                f"{file.source} takes only images of {size_text(file.spec.image_size)} px. Leave --image-size out, or "
                "export the checkpoint again with it."
            )
        session = _onnx_session(file, threads) if file.ncnn_weights is None else NcnnSession(file, threads)
        self._runner = "onnxruntime" if file.ncnn_weights is None else "ncnn"
        super().__init__(session, file.source, spec)
        self._built_in_threshold = file.spec.score_threshold if file.has_nms else 0
        self._version = session.version
        self.validated = ValidatedThresholds.from_metadata(file.metadata, spec)

    def down_to(self, score: float) -> Model:
        if score < self._built_in_threshold:
            raise UserError(
                f"{self.source} has the score threshold {self._built_in_threshold:g} built in, and can't go down to "
                f"{score:g}. Export the checkpoint again with a lower --score-threshold."
            )
        return super().down_to(score)

    def summary(self) -> dict[str, Any]:
        return {"runner": self._runner, "runner_fallbacks": [], self._runner: self._version}
