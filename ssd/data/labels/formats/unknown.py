"""What to say about text that is in no known label format."""

import re
from pathlib import Path

from ssd.data.labels.formats.sniffing import head

_TABLE = "A table's first line should look like `filename,class,xmin,ymin,xmax,ymax`, or `a.jpg,10,20,110,90,cat`."
EXPECTED = {
    ".txt": "A line should look like `0 0.5 0.5 0.2 0.3`, which is YOLO's class number, centre and size in fractions "
    "of the image, or like KITTI's `Car 0 0 0 10 20 110 90 0 0 0 0 0 0 0`.",
    ".csv": _TABLE,
    ".tsv": _TABLE,
    ".jsonl": 'A line should look like `{"file_name": "a.jpg", '
    '"objects": {"bbox": [[1, 2, 30, 40]], "category": [0]}}`.',
    ".json": 'It should look like COCO\'s `{"images": [...], "annotations": [...], "categories": [...]}`, or be an '
    "export of LabelMe, Label Studio or CreateML.",
    ".xml": "It should start with Pascal VOC's `<annotation>` or CVAT's `<annotations>`.",
}
_CONVERT = "Convert it to COCO JSON, or to a table whose first line is `filename,class,xmin,ymin,xmax,ymax`."
# Formats that are only recognised: their name, a pattern of their text, and what to do instead.
_OTHER_TOOLS = (
    ("VGG Image Annotator (VIA)", r'shape_attributes\b|"_via_|"vid"\s*:', "In VIA 2, export the annotations as COCO."),
    ("Supervisely", r'"(classTitle|geometryType|geometry_config)"', "Export the project as COCO, Pascal VOC or YOLO."),
    ("Edge Impulse", r'"boundingBoxes"\s*:', _CONVERT),
    ("SageMaker Ground Truth", r'"source-ref"\s*:', _CONVERT),
    ("Vertex AI's JSON Lines", r'"imageGcsUri"\s*:', "Give the CSV file that Vertex AI imports instead."),
    ("Labelbox's NDJSON", r'"data_row"\s*:', _CONVERT),
    ("Ultralytics' NDJSON", r'^\{.*"type"\s*:\s*"(dataset|image)"', "Export the data set as YOLO or COCO."),
)
OTHER_TOOLS_SUFFIXES = (".ndjson", ".manifest", ".labels", ".jsonl", ".json", ".csv")


def other_tools_format(path: Path) -> str:
    """What to say about a file in a known format that is not read. Empty for any other file."""
    text = head(path, with_tail=True) if path.suffix.lower() in OTHER_TOOLS_SUFFIXES else ""
    known = [(name, remedy) for name, pattern, remedy in _OTHER_TOOLS if re.search(pattern, text)]
    known += [("NDJSON", _CONVERT)] * (path.suffix.lower() == ".ndjson")
    return f"{path} is in the format of {known[0][0]}, which is not read. {known[0][1]}" if known else ""


def unknown_text(path: Path) -> str:
    if refusal := other_tools_format(path):
        return refusal
    line = next(iter(head(path).splitlines()), "").strip()
    shown = "".join(letter if letter.isprintable() else " " for letter in line[:100]) + "..." * (len(line) > 100)
    start = f"Its first line is `{shown}`." if line else "It is empty, or can't be read."
    expected = EXPECTED.get(path.suffix.lower(), EXPECTED[".txt"])
    return f"{path} is in no known label format. {start} {expected}"
