"""From label files with known faults to the report and label_errors.json."""

import base64
import io
import json
from pathlib import Path

import lxml.html
import numpy as np
from helpers import read_json
from PIL import Image

from ssd.boxes import Found
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.evaluate.evaluator import Evaluation
from ssd.report.page import render_page
from ssd.report.run_pages import evaluation_view, score_summary, scored_data_digest, write_label_errors
from ssd.settings.resolution import resolve
from ssd.storage.run_folder import RunFolder

CLASSES = ["<i>red", "blue", "unseen"]
SQUARES = [([100, 100, 60, 60], 1), ([1200, 100, 60, 60], 2), ([100, 900, 60, 60], 2), ([1530, 1130, 60, 60], 1)]


def evaluate_with_faults():
    """The model sees all squares. The labels lack the last square of one image, and misname the first of the other."""
    Path("data").mkdir()
    picture, names = Image.new("RGB", (1600, 1200), "white"), ["<b>a.jpg", "b.jpg"]
    for (x, y, width, height), label in SQUARES:
        picture.paste("red" if label == 1 else "blue", (x, y, x + width, y + height))
    for name in names:
        picture.save(f"data/{name}")
    boxes = [{"image_id": image, "bbox": box, "category_id": label} for image in (7, 8) for box, label in SQUARES]
    boxes[4]["category_id"] = 2
    del boxes[3]
    content = {
        "images": [{"id": at, "file_name": name, "width": 1600, "height": 1200} for at, name in enumerate(names, 7)],
        "annotations": [box | {"id": at} for at, box in enumerate(boxes, 1)],
        "categories": [{"id": at, "name": name} for at, name in enumerate(CLASSES, 1)],
    }
    Path("data/val.json").write_text(json.dumps(content))
    catalog = read_dataset(LabelSource("data"), ("val",)).split("val")
    corners = np.array([[x, y, x + w, y + h] for (x, y, w, h), _ in SQUARES], float)
    found = [Found(corners, np.full(4, 0.75), np.array([label for _, label in SQUARES]))] * 2
    return Evaluation.of(catalog, found, resolve({}))


def test_the_faults_are_listed_with_their_files_and_shown_in_close_up():
    evaluation = evaluate_with_faults()
    counts = write_label_errors(evaluation, RunFolder(resolve({"mode": "evaluation", "save": "out"})))
    assert counts == {"label_errors": {"missing_box": 1, "wrong_class": 1}}
    common = {"predicted": "<i>red", "score": 0.75}
    assert read_json("out/label_errors.json") == [
        {"kind": "missing_box", "file": "<b>a.jpg", "image_id": 7, "bbox": SQUARES[3][0], "labelled": None} | common,
        {"kind": "wrong_class", "file": "b.jpg", "image_id": 8, "bbox": SQUARES[0][0], "labelled": "blue"} | common,
    ]

    page = lxml.html.fromstring(render_page("Evaluation", {}, evaluation=evaluation_view(evaluation)))
    assert page.xpath("//table[@class='label-errors']//td[1]/text()") == ["<b>a.jpg", "b.jpg"] and not page.xpath("//i")
    highlighted = page.xpath("//rect[contains(@class, 'highlighted')][not(ancestor::details[@class='errors'])]")
    assert len(highlighted) == 2
    for rect in highlighted:
        image = rect.getparent()[0]
        pixels = Image.open(io.BytesIO(base64.b64decode(image.get("href").partition(",")[2])))
        pixels = np.asarray(pixels.resize((int(image.get("width")), int(image.get("height"))))).astype(int)
        rows, columns = np.nonzero(pixels[..., 0] - pixels[..., 2] > 128)
        red = [columns.min(), rows.min(), np.ptp(columns), np.ptp(rows)]
        np.testing.assert_allclose([float(rect.get(key)) for key in ("x", "y", "width", "height")], red, atol=3)


def test_the_summarys_facts():
    evaluation = evaluate_with_faults()
    facts, catalog = score_summary(evaluation, evaluation.metrics, []).as_json(), evaluation.catalog
    thresholds = facts["class_thresholds"]
    assert thresholds["unseen"] is None and 0 < thresholds["<i>red"] < 0.75 and 0 < thresholds["blue"] < 0.75
    reordered = catalog.with_images(np.array([1, 0])).with_classes(["other", "blue"])
    assert facts["scored_data"] == {"images": 2, "boxes": 7, "digest": scored_data_digest(reordered)}
    assert scored_data_digest(catalog.with_boxes(np.arange(7) > 0)) != facts["scored_data"]["digest"]
