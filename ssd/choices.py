"""The tables of label formats, necks, heads, losses and exports. Each name is a flag's choice and a module's name.

They stand apart from their modules so that --help can list them without importing torch.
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
    """Whether it is a Hugging Face model: a folder of one, or an OWNER/NAME that can't be a mistyped path."""
    if os.path.isfile(os.path.join(os.path.expanduser(location), "config.json")):
        return bool(location)
    names_a_file = location.lower().endswith((".pt", ".pth", ".onnx", ".safetensors", ".pt2", ".ckpt", ".bin"))
    name = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", location)
    return bool(name and not names_a_file and name[1] != "runs" and not os.path.exists(name[1]))


def is_export(location: str) -> bool:
    """Tell by its name whether a file is an ONNX or ncnn export, which runs without torch. A URL may have a query."""
    return (location.partition("?")[0] if "://" in location else location).lower().endswith((".onnx", *NCNN_SUFFIXES))
