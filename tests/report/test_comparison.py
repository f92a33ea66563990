"""--mode compare."""

import json
import shutil
from pathlib import Path

import lxml.html
import numpy as np
import pytest
import yaml
from helpers import ROOT, load, python, read_json, rows

import ssd as package
from ssd.report.comparison_page import _epochs_done

RELEASED = ROOT / "tests/release/version_1"


def copy_run(source, name, summary=None, **settings):
    """Without its checkpoints, and with these changes."""
    folder = Path(shutil.copytree(source, name, ignore=shutil.ignore_patterns("*.pt", "*.xz")))
    config = yaml.safe_load((folder / "config.yaml").read_text()) | settings
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    if summary:
        (folder / "summary.json").write_text(json.dumps(read_json(folder / "summary.json") | summary))
    return folder


@pytest.fixture
def compare(ssd):
    def run(*folders):
        output = ssd("--mode", "compare", "--runs", *folders, "--save", "out")
        return output, lxml.html.parse("out/report.html").getroot(), read_json("out/summary.json")

    return run


def table(page, name):
    return {row[0].text_content(): [cell.text for cell in row[1:]] for row in page.xpath(f"//table[@id='{name}']/tr")}


def test_two_trainings_on_the_same_data(compare, trained):
    own = read_json(trained / "summary.json")
    better = {name: value + 0.125 for name, value in own["class_AP"].items() if value >= 0}
    copy_run(trained, "<b>other", {"class_AP": better}, data="moved/<script>", ema=None)
    output, page, summary = compare(trained, "<b>other")
    assert summary["same_data"] and not summary["warnings"] and "Warning" not in output
    assert summary["differing_settings"]["ema"] == {str(trained): 0.5, "<b>other": None}
    assert table(page, "settings") == {
        "--data": [load(trained / "last.pt")["settings"]["data"], "moved/<script>"],
        "--ema": ["0.5", "null"],
    }
    assert table(page, "classes") == {
        name: [f"{own['class_AP'][name]:.2f}", f"{ap:.2f}"] for name, ap in better.items()
    }
    assert summary["winner"] is None and not page.xpath("//td[@class='best']")
    assert table(page, "metrics")["mAP"] == [f"{own['mAP']:.2f}"] * 2
    assert page.xpath("//img/@alt") == [
        "mAP", "AP50", "Validation loss", "Loss", "Box loss", "Class loss", "Learning rate",
    ]  # fmt: skip
    weights = load(trained / "last.pt")["model"]
    parameters = sum(w.numel() for name, w in weights.items() if name.endswith(("weight", "bias")))
    assert summary["runs"][0]["parameters"] == parameters
    speed = table(page, "speed")
    assert speed["Model's file"] == [f"{(trained / 'best.pt').stat().st_size / 1e6:.1f} MB", "-"]
    assert speed["Training speed"][0] == f"{own['images_per_second']:.1f} images/s"
    assert not page.xpath("//b | //script") and table(page, "overview")["Folder"][1] == "<b>other"


def test_other_labels_under_the_same_path_get_a_warning_and_no_winner(compare, trained):
    own = read_json(trained / "summary.json")
    changes = {"scored_data": own["scored_data"] | {"digest": "0"}, "class_AP": dict.fromkeys(own["class_AP"], 1.0)}
    output, page, summary = compare(trained, copy_run(trained, "relabelled", changes))
    (warning,) = summary["warnings"]
    assert "different data" in warning and f"Warning: {warning}" in output and not summary["same_data"]
    assert page.xpath("//p[@class='warning']/text()") == [warning] and not page.xpath("//td[@class='best']")


def scored_run(trained, name, value, wobble=0, draws="same", summary=None, **settings):
    """A pretrained run on images whose choice moves its mAP by 0.05, and its lead over others by `wobble`."""
    common, own = np.random.default_rng(0).normal(size=(2, 200))
    scores = {"mAP": value, "mAP_interval": [value - 0.1, value + 0.1]} | (summary or {})
    folder = copy_run(trained, name, scores, **{"pretrained": True} | settings)
    resamples = (value + 0.05 * common + wobble * own).tolist()
    content = {"mAP": value, "units": 50, "draws": draws, "resampled_mAP": resamples}
    (folder / "resamples.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("value", "changes", "wins"),
    [
        (0.44, {}, True),  # although the intervals overlap widely
        (0.42, {}, False),  # another seed could give as much
        (0.44, {"wobble": 0.03}, False),  # the two are good on different images
        (0.44, {"draws": "other"}, False),
        (0.6, {"draws": "other"}, True),
        (0.44, {"pretrained": False}, False),
        (0.6, {"seed": 2}, False),  # this is what seeds do here
        (0.6, {"summary": {"images_seen_in_training": 3}}, False),
    ],
)
def test_a_winner_is_named_only_where_the_data_can_tell(trained, value, changes, wins):
    runs = [scored_run(trained, "weak", 0.1, epochs=1), scored_run(trained, "base", 0.4)]
    summary = package.compare([*runs, scored_run(trained, "new", value, **changes)], save="out")
    assert summary["winner"] == ("new" if wins else None) and summary == read_json("out/summary.json")
    assert len(lxml.html.parse("out/report.html").xpath("//td[@class='best']")) == wins


def test_evaluations_are_compared_by_their_own_settings(ssd, compare, trained):
    for split in ("val", "train"):
        ssd("--mode", "evaluation", "--checkpoint", trained / "best.pt", "--no-cuda", "--split", split, "--save", split)
    _, page, summary = compare("val", trained)
    assert summary["same_data"] and "epochs" not in summary["differing_settings"]
    assert table(page, "metrics")["mAP"][0] == f"{read_json('val/summary.json')['mAP']:.2f}"
    assert len(table(page, "speed")["Evaluation speed"]) == 2
    assert read_json("val/resamples.json") == read_json(trained / "resamples.json")
    _, page, summary = compare("val", "train")
    assert not summary["same_data"] and table(page, "settings") == {"--split": ["val", "train"]}


def test_released_and_unfinished_runs_are_read_without_torch_and_without_a_change(trained):
    copy_run(RELEASED / "finetune", "released")
    resumed = copy_run(trained, "resumed")  # and killed in the middle of a line, so its summary is out of date
    with (resumed / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 30, "epoch": 10, "loss": null}\n{"iteration": 31, "ep')
    (copy_run(trained, "just-started") / "summary.json").unlink()
    Path("just-started/metrics.jsonl").unlink()

    def state():
        return {path: path.stat().st_mtime_ns for name in names for path in [Path(name), *Path(name).iterdir()]}

    names = ["released", "resumed", "just-started"]
    before = state()
    program = "import sys; from ssd.main import main; assert main(sys.argv[1:]) == 0 and 'torch' not in sys.modules"
    output = python("-c", program, "--mode", "compare", "--runs", *names, "--save", "out")
    assert state() == before and "no run wrote" not in output
    assert "Not evaluated yet: just-started" in output and "judged only by the settings" in output
    summary = read_json("out/summary.json")
    assert [run["status"] for run in summary["runs"]] == ["unfinished"] * 3 and not summary["same_data"]
    assert [run["mAP"] for run in summary["runs"]] == [
        *(max(row["mAP"] for row in rows(name, "mAP")) for name in ("released", trained)),
        None,
    ]


def test_bad_folders_are_named_and_the_rest_is_compared(ssd, compare, trained):
    Path("empty").mkdir()
    Path("file").touch()
    Path("link").symlink_to(trained)
    copy_run(trained, "export", mode="export")
    copy_run(trained, "future", settings_version=99)
    copy_run(trained, "edited", {"class_AP": ["a"]})
    (copy_run(trained, "cut") / "summary.json").write_text("{")
    with (copy_run(trained, "damaged") / "metrics.jsonl").open("ab") as file:
        file.write(b'\xff\n[]\n{"loss": 1}\n')
    reasons = {
        "absent": "does not exist", "empty": "no config.yaml", "file": "is a file", "link": "same folder",
        "export": "--mode export", "future": "Upgrade", "edited": "not a summary", "cut": "not JSON",
    }  # fmt: skip
    output, page, summary = compare(trained, *reasons, "damaged")
    assert [run["folder"] for run in summary["runs"]] == [str(trained), "damaged"]
    assert "metrics.jsonl has damaged lines (3)" in output
    for name, reason in reasons.items():
        assert reason in summary["skipped"][name] and f"--runs {name} is left out" in output
        assert f"{name} is left out" in page.text_content()
    assert "None of the folders" in ssd("--mode", "compare", "--runs", "empty", status=2)
    assert "--runs A B" in ssd("--mode", "compare", status=2) and not Path("runs").exists()


@pytest.mark.parametrize(("steps_per_epoch", "interval"), [(100, 20), (7, 1), (26, 20), (3, 20)])
def test_steps_are_placed_on_the_axis_of_epochs(steps_per_epoch, interval):
    steps = range(0, int(30.5 * steps_per_epoch), interval)
    got = _epochs_done([{"iteration": step, "epoch": step // steps_per_epoch} for step in steps])
    assert got == pytest.approx([step / steps_per_epoch for step in steps], rel=0.02)
