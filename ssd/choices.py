"""The names of the label formats, necks, heads, losses and exports. Each is a flag's choice and a module's name.

They are kept apart from their modules so that --help can list them without importing torch.
"""

import os
import re
from typing import Literal

# ssd/data/labels/formats/NAME.py defines FORMAT
FormatName = Literal[
    "coco", "voc", "yolo", "labelme", "cvat", "labelstudio", "createml", "kitti", "dota", "visdrone", "csv",
    "huggingface",
]  # fmt: skip
BoxFormat = Literal["auto", "xywh", "xyxy", "cxcywh"]  # what four numbers mean where a label format leaves it open
NeckName = Literal["extras", "fpn", "pan"]  # ssd/model/necks/NAME.py defines NECK
HeadName = Literal["multibox", "yolox"]  # ssd/model/heads/NAME.py defines HEAD
LossName = Literal["multibox", "quality"]  # ssd/model/losses/NAME.py defines LOSS
# ssd/export/NAME.py, with _ for -, defines EXPORTER
ExportName = Literal["onnx", "onnx-plain", "ncnn", "pt2", "nvidia", "weights"]
ExportPrecision = Literal["fp32", "fp16", "int8"]
NCNN_SUFFIXES = (".ncnn.param", ".ncnn.bin")  # the graph, and the weights


def is_repository(location: str) -> bool:
    """Return whether a location names a Hugging Face model.

    That is a folder with a config.json, or an OWNER/NAME that does not look like a mistyped local path.
    """
    if os.path.isfile(os.path.join(os.path.expanduser(location), "config.json")):
        return bool(location)
    names_a_file = location.lower().endswith((".pt", ".pth", ".onnx", ".safetensors", ".pt2", ".ckpt", ".bin"))
    owner_and_name = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", location)
    if not owner_and_name or names_a_file:
        return False
    owner = owner_and_name[1]
    return owner != "runs" and not os.path.exists(owner)


def is_export(location: str) -> bool:
    """Return whether a path or URL names an ONNX or ncnn export, which runs without torch."""
    without_query = location.partition("?")[0] if "://" in location else location
    return without_query.lower().endswith((".onnx", *NCNN_SUFFIXES))
