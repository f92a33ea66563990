"""An export for Tencent's ncnn, made by its converter pnnx: the fastest runtime on a Raspberry Pi or a phone.

The graph ends at each anchor's offsets and scores. Boxes are decoded outside it, since ncnn computes in fp16 on ARM.
"""

import importlib.util
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ssd.errors import UserError
from ssd.export.base import Exporter, ExportOptions, describe_input, exported_spec, metadata
from ssd.model.deployable import Deployable
from ssd.model.network import SSD
from ssd.predict.export_file import NCNN_CHECKSUM_KEY, ncnn_checksum, read_ncnn, require_libraries
from ssd.predict.exported_model import LoadedModel, NcnnSession
from ssd.spec import SIDE_MULTIPLE, ModelSpec


class _BeforeDecoding(Deployable):
    """The model without box decoding and NMS.

    It takes one float RGB image from 0 to 255, (1, 3, height, width), and returns offsets (1, anchors, 4) and scores
    (1, anchors, classes).
    """

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        offsets, logits = self.network((images - self.mean) / self.std)
        return offsets, self.network.head.scores(logits)


def _check(spec: ModelSpec) -> None:
    require_libraries("An ncnn export", "ncnn", ("pnnx", "ncnn"))


def _pnnx_executable() -> Path:
    """Find pnnx's executable. Its Python API would import the code that it generates, and print its whole log."""
    package = importlib.util.find_spec("pnnx")
    assert package and package.origin
    return next(path for path in Path(package.origin).parent.glob("pnnx*") if path.suffix in ("", ".exe"))


def _write(network: SSD, options: ExportOptions, path: Path) -> None:
    """Trace the network to TorchScript, and convert that with pnnx to ncnn's .param and .bin files."""
    width, height = network.spec.padded_size(network.spec.size) if options.any_shape else network.spec.size
    shapes = [f"inputshape=[1,3,{height},{width}]"]
    if options.any_shape:  # pnnx makes a dimension dynamic if a second example shape differs in it
        shapes.append(f"inputshape2=[1,3,{height + 4 * SIDE_MULTIPLE},{width + 8 * SIDE_MULTIPLE}]")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        traced = torch.jit.trace(
            _BeforeDecoding(network, None).eval(), torch.zeros(1, 3, height, width), check_trace=False
        )
        traced.save(f"{scratch}/model.pt")
        command = [str(_pnnx_executable()), "model.pt", *shapes, f"fp16={int(options.precision == 'fp16')}"]
        process = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if process.returncode or not Path(scratch, "model.ncnn.bin").exists():
            cause = process.stderr.strip().rpartition("\n")[2]
            raise UserError(f"pnnx can't convert {network.spec.describe()} ({cause}). Use --export-format onnx.")
        for suffix in (".param", ".bin"):
            path.with_suffix(suffix).write_bytes(Path(scratch, f"model.ncnn{suffix}").read_bytes())


def _describe(network: SSD, options: ExportOptions, path: Path) -> dict[str, object]:
    """Return the usual metadata, and the anchors that decoding needs.

    A fixed input shape gets every anchor as (cx, cy, w, h) in pixels. A free one gets each level's stride and anchor
    sizes.
    """
    spec = exported_spec(network.spec, options)
    width, height = (f"a multiple of {SIDE_MULTIPLE}",) * 2 if spec.any_shape else spec.size
    described = metadata(network.spec, options) | {
        "input": f"in0: float32 RGB from 0 to 255, (3, {height}, {width}), {describe_input(spec)}",
        "outputs": "out0: each anchor's offsets, (anchors, 4); out1: its scores, (anchors, classes)",
        NCNN_CHECKSUM_KEY: ncnn_checksum(path.read_bytes(), path.with_suffix(".bin").read_bytes()),
    }
    if not spec.any_shape:
        return described | {"anchors": (network.anchors.double().numpy() * (spec.size * 2)).round(3).tolist()}
    levels = network.head.anchor_levels(network.spec)
    sizes = [{"stride": stride, "sizes": (shapes * spec.size).round(3).tolist()} for stride, shapes in levels]
    return described | {"anchor_levels": sizes}


def _load(path: Path) -> LoadedModel:
    return NcnnSession(read_ncnn(str(path), lambda name: Path(name).read_bytes()), torch.get_num_threads())


EXPORTER = Exporter(
    "model.ncnn.param", _write, _load, _check, can_hold_nms=False, can_take_any_shape=True, precisions=("fp32", "fp16"),
    describe=_describe,
)  # fmt: skip
