"""report.html, as a real browser sees it."""

import subprocess
from pathlib import Path

import lxml.html
import pytest
from helpers import CHROMIUM, LIGHT, TINY, chromium_command, write_shapes
from PIL import Image

NAMES = ["<img src=x onerror=alert(1)>", '"></text><script>document.title=1</script>', "猫 $\\frac{$ {{ 7*7 }}"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


def rendered(path):
    command = chromium_command("--screenshot=page.png", "--dump-dom", Path(path).resolve().as_uri())
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120)
    page = lxml.html.fromstring(dom.stdout.decode())
    assert not page.xpath("//script | //@onerror")
    assert all(url.startswith("data:") for url in page.xpath("//@src | //@href"))
    assert len(Image.open("page.png").convert("RGB").getcolors(2**24)) > 100
    return page, page.xpath("//h2/text()")


def test_a_training_report(trained):
    page, headings = rendered(trained / "report.html")
    assert headings == [
        "Curves", "COCO metrics", "AP per class", "Where the AP is lost", "Errors by class and kind",
        "Suggested thresholds", "Confusion matrix", "Best images",
        "Worst images", "An augmented training batch", "Where the time went",
    ]  # fmt: skip
    assert page.xpath("//img/@alt") == ["Validation", "Validation loss", "Loss", "The loss's parts", "Learning rate"]
    assert "threshold for all classes" in page.text_content()
    crops = page.xpath("//details[@class='errors']/details//figure")
    assert crops and all("val_000" in crop.text_content() for crop in crops)


def test_names_stay_text(ssd):
    write_shapes("<b>data", classes=NAMES)
    ssd(*TINY, *LIGHT, "--data", "<b>data", "--save", "run")
    ssd("--mode", "check-data", "--data", "<b>data", "--save", "checked")
    everything = ["--score-threshold", 0, "--draw-threshold", 0]
    ssd("--mode", "predict", "--checkpoint", "run/last.pt", "--input", "<b>data/val", *everything)
    ssd("--mode", "compare", "--runs", "run", "<b>data", "--save", "compared")
    for folder in ("run", "compared", "checked"):
        page, headings = rendered(f"{folder}/report.html")
        assert all(name in page.text_content() for name in [*NAMES, "<b>data"])
    assert headings == ["Findings", "Problems", "Boxes per class", "Box sizes against the anchors", "Samples"]


def test_a_report_with_80_classes(ssd, shared, nvidia_checkpoint):
    flags = ["--checkpoint", nvidia_checkpoint("resnet18"), "--data", shared / "data/coco-sample", "--image-size", 128]
    ssd("--mode", "evaluation", *flags, "--save", "out")
    page = lxml.html.parse("out/report.html")
    assert len(page.xpath("//polygon")) > 30
    assert len(page.xpath("//table[@class='confusion']//thead//span")) == 32
