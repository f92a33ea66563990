"""What to say about text that is in no known label format."""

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


def unknown_text(path: Path) -> str:
    line = next(iter(head(path).splitlines()), "").strip()
    shown = "".join(letter if letter.isprintable() else " " for letter in line[:100]) + "..." * (len(line) > 100)
    start = f"Its first line is `{shown}`." if line else "It is empty, or can't be read."
    expected = EXPECTED.get(path.suffix.lower(), EXPECTED[".txt"])
    return f"{path} is in no known label format. {start} {expected}"
