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
        ("boxes.jsonl", '{"photo": "p00.jpg"}', "file_name"),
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


@pytest.mark.parametrize(
    ("name", "text", "tool"),
    [
        ("via.json", '{"a.jpg9": {"regions": [{"shape_attributes": {"name": "rect"}}]}}', "VIA"),
        ("via.csv", "filename,file_size,region_count,region_id,region_shape_attributes,region_attributes", "VIA"),
        ("ann/a.jpg.json", '{"objects": [{"classTitle": "bee"}]}', "Supervisely"),
        ("info.labels", '{"files": [{"path": "a.jpg", "boundingBoxes": []}]}', "Edge Impulse"),
        ("output.manifest", '{"source-ref": "s3://bees/a.jpg"}', "SageMaker"),
        ("set.ndjson", '{"type": "dataset", "task": "detect"}', "NDJSON"),
    ],
)
def test_other_tools_formats_are_refused_by_name(name, text, tool):
    put("data/a.jpg", photos()[0])
    put(f"data/{name}", text)
    for given in ("data", f"data/{name}"):
        with pytest.raises(UserError, match=f"{tool}.* is not read.*COCO"):
            read(given)
