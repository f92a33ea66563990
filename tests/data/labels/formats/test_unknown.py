from pathlib import Path

import pytest
from samples import photos, put, read

from ssd.errors import UserError


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("{}.txt", "bee|10|20|30|40", "0 0.5 0.5 0.2 0.3"),
        ("{}.txt", "a bee on a flower", "0 0.5 0.5 0.2 0.3"),
        ("{}.txt", "Apple 10.2 20.3 30 40", "0 0.5 0.5 0.2 0.3"),
        ("boxes.txt", "p00.jpg has a bee at 10 20", "0 0.5 0.5 0.2 0.3"),
        ("boxes.csv", "foto,art,a,b,c,d", "filename,class,xmin"),
        ("{}.xml", "<doc><outputs/></doc>", "<annotation>"),
        ("{}.json", '{"objects": []}', "COCO"),
        ("boxes.jsonl", '{"source-ref": "p00.jpg"}', "file_name"),
    ],
)
@pytest.mark.parametrize("lists_classes", [False, True])
def test_text_in_no_known_format_is_refused_with_its_first_line(name, line, expected, lists_classes):
    for item in photos()[:3]:
        put(f"data/{item.stem}.jpg", item)
        put(Path("data", name.format(item.stem)), f"{line}\n")
    if lists_classes:
        put("data/classes.txt", "bee\n")
    with pytest.raises(UserError) as refusal:
        read()
    assert f"first line is `{line}`" in str(refusal.value) and expected in str(refusal.value)
