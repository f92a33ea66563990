"""The files of examples/extending, put into a copy of the source."""

import re
import shutil
from pathlib import Path

from helpers import ROOT, TINY, load, python, read_json


def replace_in(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def test_each_kind_of_part_takes_one_file_and_one_line(shapes):
    shutil.copytree(ROOT / "ssd", "ssd")
    for example in (ROOT / "examples/extending").glob("*.py"):
        shutil.copy(example, re.match(r"# Save this as (\S+)", example.read_text())[1])
    names = {"Format": "pipes", "Loss": "dense", "Export": "traced", "Neck": "plain", "Head": "pointwise"}
    for table, name in names.items():
        replace_in("ssd/choices.py", f"{table}Name = Literal[", f'{table}Name = Literal["{name}", ')
    table = "ssd/model/backbones/__init__.py"
    replace_in(table, "BACKBONES:", "from ssd.model.backbones.tiny import Tiny\nBACKBONES:")
    replace_in(table, "Backbone]] = {", 'Backbone]] = {"tiny": Tiny,')
    for image in Path(shutil.copytree(shapes / "train", "data")).glob("*.jpg"):
        image.with_suffix(".pipes").write_text("cat|10|20|110|90\ndog|50|60|150|170\n")

    flags = ["--backbone", "tiny", "--neck", "plain", "--head", "pointwise", "--loss", "dense", "--layer-decay", 0.5]
    flags += ["--export-best", "--export-format", "traced"]
    output = python("-m", "ssd.main", *TINY, *flags, "--data", "data", "--save", "run")
    assert "(pipes)" in output and "stem decay" in output and Path("run/model.traced.pt").exists(), output
    assert load()["spec"]["classes"] == ["cat", "dog"] and read_json("run/summary.json")["val_loss"] > 0
