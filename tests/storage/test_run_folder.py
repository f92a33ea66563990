"""A run replaces only what it wrote itself, and only one run works in a folder."""

import errno
import fcntl
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import LIGHT, TINY, Process, callback_file, load, read_json, rows, signal_at

from ssd.settings.resolution import resolve
from ssd.storage.ledger import Ledger
from ssd.storage.logs import MetricsLog
from ssd.storage.run_folder import RunFolder, holding_locks


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def write_results(save, batch, in_use=()):
    """What a mode does with its folder: a set of labels, a growing list, a log and a summary."""
    with holding_locks():
        folder = RunFolder(resolve({"mode": "predict", "save": str(save)}))
        labels = folder.empty_subfolder("labels", in_use)
        for name in (f"{batch}.txt", f"deep/er/{batch}.txt"):
            folder.write(labels / name, batch)
        detections = folder.growing(folder.file("detections.json"), start="[0", ending="]")
        for number in (1, 2):
            detections.append(f",{number}")
        MetricsLog(folder, 0, 0).add({"epoch": 0, "mAP": 0.5})
        folder.write_summary({})
    return labels


def move_and_link(path):
    Path(path).symlink_to(Path(path).rename("elsewhere").resolve())


EDITS = {
    "changed": lambda: Path("out/labels/a.txt").write_text("corrected"),
    "added": lambda: Path("out/labels/deep/.notes").write_text("mine"),
    "removed": lambda: Path("out/labels/a.txt").unlink(),
    "removed folder": lambda: shutil.rmtree("out/labels/deep"),
    "linked": lambda: move_and_link("out/labels"),
    "linked inside": lambda: move_and_link("out/labels/deep/er"),
    "linked file": lambda: move_and_link("out/labels/a.txt"),
    "read": lambda: os.symlink("out/labels/deep/er/a.txt", "input"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_folder_of_results_stays_whole_after_any_edit(edit):
    write_results("out", "a")
    EDITS[edit]()
    before = {
        path: content for path, content in files(".").items() if path.suffix == ".txt" or path.name == "elsewhere"
    }
    for batch in "bc":
        assert write_results("out", batch, in_use=["input"]).name == "predict.labels"
    assert before and before.items() <= files(".").items()
    assert {path.name for path in files("out/predict.labels")} == {"c.txt"}


def test_a_folder_that_was_taken_away_frees_its_name_for_good():
    write_results("out", "a").rename("reviewed")
    assert [write_results("out", batch).name for batch in "bc"] == ["labels", "labels"]
    assert len(files("reviewed")) == len(files("out/labels")) == 2


def test_after_a_kill_at_any_moment_the_next_run_knows_every_file(monkeypatch, caplog):
    """A copy of the folder, taken before and after each change to it, is what a kill would leave."""
    write_results("out", "a")
    moments = itertools.count()

    def with_copies(change):
        def copying(*arguments, **options):
            shutil.copytree("out", f"killed-{next(moments)}")
            change(*arguments, **options)
            shutil.copytree("out", f"killed-{next(moments)}")

        return copying

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "_note", with_copies(Ledger._note))
        patch.setattr(Path, "replace", with_copies(Path.replace))
        write_results("out", "b")
    write_results("clean", "c")
    assert next(moments) > 40
    for killed in Path().glob("killed-*"):
        write_results(killed, "c")
        names = [sorted(path.relative_to(folder) for path in folder.rglob("*")) for folder in (killed, Path("clean"))]
        assert names[0] == names[1] and read_json(killed / "detections.json") == [0, 1, 2]
    assert not caplog.records


def test_a_growing_file_that_someone_changes_is_left_alone():
    folder = RunFolder(resolve({"save": "out"}))
    growing = folder.growing(folder.file("list"))
    Path("out/list").write_text("mine")
    with pytest.raises(OSError, match="changed or removed"):
        growing.append("more")
    assert Path("out/list").read_text() == "mine"


@pytest.fixture
def modes(trained, shapes):
    model = ["--checkpoint", trained / "best.pt", "--no-cuda"]
    return {
        "training": [*TINY, *LIGHT, "--data", shapes, "--resume"],
        "evaluation": [*model, "--data", shapes],
        "predict": [*model, "--input", shapes / "val"],
        "check-data": ["--data", shapes],
    }


@pytest.mark.parametrize("mode", ["training", "evaluation", "predict", "check-data"])
def test_no_mode_replaces_an_edited_file_or_a_users_file_of_the_same_name(ssd, modes, mode):
    command = ["--mode", mode, *modes[mode], "--save"]
    ssd(*command, "out")
    names = set(files("out"))
    assert "instead" not in ssd(*command, "out") and set(files("out")) == names  # its own are replaced

    outputs = [path for path in names if not (mode == "training" and path.suffix in (".pt", ".jsonl"))]
    for path in outputs:
        path.write_bytes(path.read_bytes() + b" ")
        (Path("mine") / path).parent.mkdir(parents=True, exist_ok=True)
        (Path("mine") / path).write_text("mine")
    for folder in ("out", "mine/out"):
        before = files(folder)
        assert "is written instead" in ssd(*command, folder)
        assert before.items() <= files(folder).items() and read_json(f"{folder}/{mode}.summary.json")["mode"] == mode


def test_predicting_into_the_folder_of_the_photos(ssd, trained, shapes):
    shutil.copytree(shapes / "val", "photos/pictures")
    shutil.copy(shapes / "train/train_0000.jpg", "photos/val_0000.jpg")
    before = files("photos")
    for _ in range(2):
        ssd("--mode", "predict", "--checkpoint", trained / "best.pt", "--input", "photos", "--save", "photos")
        assert before.items() <= files("photos").items() and read_json("photos/summary.json")["images"] == 6
        assert len(files("photos/predict.pictures")) == 6


def test_a_second_prediction_leaves_none_of_the_first_and_none_replaces_an_evaluations(ssd, trained, shapes):
    model = ["--checkpoint", trained / "best.pt", "--save", "out"]
    ssd("--mode", "evaluation", *model, "--data", shapes)
    evaluations = files("out")
    ssd("--mode", "predict", *model, "--input", shapes / "train")
    ssd("--mode", "predict", *model, "--input", shapes / "val")
    assert sorted(os.listdir("out/pictures")) == sorted(os.listdir(shapes / "val"))
    assert evaluations.items() <= files("out").items() and "file" in read_json("out/predict.detections.json")[0]


def test_logs_that_are_not_ours_are_refused(train):
    Path("run").mkdir()
    for path in ("run/metrics.jsonl", "notes.json"):
        Path(path).write_text("mine")
    assert "run/metrics.jsonl was not written by" in train(*LIGHT, status=2)
    assert "--json-summary notes.json" in train(*LIGHT, "--save", "new", "--json-summary", "notes.json", status=2)
    assert Path("run/metrics.jsonl").read_text() == Path("notes.json").read_text() == "mine"


def test_a_changed_checkpoint_is_neither_replaced_nor_pruned(train):
    train(*LIGHT, "--keep-last", 1, "--best-mode", "min")
    for name in ("epoch_0.pt", "last.pt"):
        with open(f"run/{name}", "ab") as file:
            file.write(b"\0")
    changed = Path("run/last.pt").read_bytes()
    train(*LIGHT, "--resume", "--epochs", 3)
    assert [path.read_bytes() for path in Path("run").glob("replaced-*/last.pt")] == [changed]
    assert sorted(path.name for path in Path("run").glob("epoch_*")) == ["epoch_0.pt", "epoch_2.pt"]


def test_going_back_keeps_what_it_would_replace(train):
    flags = [*LIGHT, "--epochs", 3, "--eval-interval", 1, "--best-metric", "val_loss"]
    train(*flags, "--lr", 0.02)
    before, best_epoch = files("run"), load("run/best.pt")["progress"]["best_epoch"]
    assert "goes back in time" in train(*flags, "--checkpoint", "run/epoch_0.pt", *signal_at(3), status=143)
    kept = {path.name: path.read_bytes() for path in Path("run").glob("replaced-*/*")}
    names = ["epoch_1.pt", "epoch_2.pt", "last.pt", "metrics.jsonl"] + ["best.pt"] * (best_epoch > 0)
    assert kept == {name: before[Path("run", name)] for name in names}
    assert Path("run/best.pt").read_bytes() == before[Path("run/epoch_0.pt")]


@pytest.mark.parametrize("copied", [["last.pt"], ["last.pt", "config.yaml"]])
def test_a_run_that_was_copied_without_its_ledger_resumes_and_destroys_nothing(train, copied):
    train(*LIGHT, "--save", "first")
    Path("run").mkdir()
    for name in copied:
        shutil.copy(f"first/{name}", "run")
    for name in ("summary.json", "report.html", "metrics.jsonl", "best.pt"):
        Path("run", name).write_text(json.dumps({"epoch": 0, "loss": 1, "mine": name}) + "\n")
    before = files("run")
    train(*LIGHT, "--resume", "--epochs", 2)
    assert set(before.values()) <= set(files("run").values()) and not rows(having="mine")
    assert read_json("run/summary.json" if "config.yaml" in copied else "run/training.summary.json")["finished"]


def test_a_second_run_is_refused_until_the_first_dies_but_evaluation_is_not(ssd, train, shapes):
    stall = callback_file(
        "def on_checkpoint(self, e):\n    if e.path.name == 'last.pt': print('saved'); time.sleep(600)"
    )
    flags = [*TINY, *LIGHT, "--data", shapes, "--save", "run", "--loader", "torch", "--epochs", 2]
    with Process("-u", "-m", "ssd.main", *flags, *stall) as first:
        first.wait_for("saved")
        assert "in use by another run" in ssd(*flags, "--resume", status=2)
        ssd("--mode", "evaluation", "--checkpoint", "run/last.pt", "--data", shapes, "--save", "run")
        first.popen.kill()
        first.popen.wait()
        assert "Resuming" in ssd(*flags, "--resume")


def test_a_file_system_without_locks_gets_a_warning(ssd, shapes, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert "can't be locked" in ssd("--mode", "check-data", "--data", shapes)


def test_a_run_goes_on_when_its_folder_is_removed(train):
    remove = callback_file("def on_step_end(self, e):\n    if e.iteration == 1: import shutil; shutil.rmtree('run')")
    assert "has been removed" in train(*LIGHT, "--epochs", 2, *remove)
    assert [row["iteration"] for row in rows()] == list(range(6)) and load()["epoch"] == 2
    assert {"config.yaml", "summary.json", "report.html"} < set(os.listdir("run"))
