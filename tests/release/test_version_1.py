"""What the first release promised: its flags, its Python interface, its files' keys, and its stored runs.

The folder version_1 was written by that release, commit 2043ff3. Never edit it. Its checkpoints hold frozen,
repeating weights so that they compress well, and were trained on `write_shapes` and stopped at step 4.
"""

import inspect
import json
import lzma
import operator
import shutil
from pathlib import Path

import pytest
from helpers import TINY, load, read_json, rows

import ssd as package
from ssd.cli import build_parser
from ssd.settings.resolution import resolve

STORED = Path(__file__).parent / "version_1"
INTERFACE = read_json(STORED / "interface.json")
each_recipe = pytest.mark.parametrize("recipe", ["reference", "finetune"])


def test_every_flag_still_sets_its_setting_and_takes_its_choices():
    actions = build_parser()._option_string_actions
    assert {flag: actions[flag].dest for flag in INTERFACE["flags"]} == INTERFACE["flags"]
    for action in actions.values():
        assert action.choices is None or set(action.choices) >= set(INTERFACE["choices"].get(action.dest, ()))


@pytest.mark.parametrize("recipe", ["reference", "finetune", "demo"])
def test_the_defaults(recipe):
    expected = INTERFACE["defaults"] | INTERFACE["recipes"].get(recipe, {})
    settings = resolve({"recipe": recipe}).plain()
    del expected["learning_rate"]  # its scaling has a name now, so the next test pins the rate that results
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize("batch", [4, 8, 32, 1024])
def test_the_peak_rates(batch):
    def peak(**given):
        return resolve(given).peak_rate(batch)

    assert peak(recipe="reference") == pytest.approx(2.6e-3 * batch / 32)
    assert peak(recipe="demo") == pytest.approx(4e-3 * batch / 32)
    assert peak(recipe="finetune") == pytest.approx(4e-3 * (8 / batch) ** 0.5 * batch / 32)
    assert peak(recipe="reference", learning_rate=0.1) == pytest.approx(0.1 * batch / 32)


def test_the_python_interface():
    assert set(package.__all__) >= set(INTERFACE["names"]) and issubclass(package.UserError, Exception)
    for name, released in INTERFACE["signatures"].items():
        parameters = inspect.signature(operator.attrgetter(name)(package)).parameters.values()
        now = [[p.name, p.kind.name] + ([] if p.default is p.empty else [repr(p.default)]) for p in parameters]
        assert now[: len(released)] == released, name
        assert all(len(added) == 3 for added in now[len(released) :]), f"{name} has a new required parameter"


def keys_of(path):
    if path.suffix == ".jsonl":
        return {key for line in path.read_text().splitlines() for key in json.loads(line)}
    content = load(path) if path.suffix == ".pt" else read_json(path)
    return set(content[0] if isinstance(content, list) else content)


@pytest.mark.parametrize("mode", INTERFACE["files"])
def test_each_mode_writes_its_files_with_their_keys(ssd, trained, shapes, mode):
    model = ["--checkpoint", trained / "last.pt", "--no-cuda"]
    benchmark = [*TINY, "--data", shapes, "--benchmark-warmup", 1, "--benchmark-iterations", 1, "--ebs", 2]
    flags = {
        "evaluation": [*model, "--data", shapes],
        "predict": [*model, "--input", shapes / "val"],
        "check-data": ["--data", shapes],
        "export": [*model, "--export-format", "pt2", "--no-export-nms"],
    }
    if mode != "training":
        ssd("--mode", mode, *flags.get(mode, benchmark), "--save", "run")
    for name, keys in INTERFACE["files"][mode].items():
        path = (trained if mode == "training" else Path("run")) / name
        assert path.exists() and (not keys or keys_of(path) >= set(keys)), name


def assert_same_rows(expected_file):
    expected = [json.loads(line) for line in expected_file.read_text().splitlines()]
    got = rows(having="epoch")
    assert len(got) == len(expected)
    for row, released in zip(got, expected):
        # Losses differ by rounding between processors; the schedules don't.
        for key, tolerance in (("loss", 5e-3), ("val_loss", 2e-2), ("lr", 1e-9), ("weight_decay", 1e-9)):
            assert row.get(key, -1) == pytest.approx(released.get(key, -1), rel=tolerance), (key, row)


@each_recipe
def test_a_stopped_run_resumes_with_the_same_losses(ssd, shapes, recipe):
    shutil.copytree(shapes, "shapes")
    shutil.copytree(STORED / recipe, "run", ignore=shutil.ignore_patterns("*.xz"))
    Path("run/last.pt").write_bytes(lzma.decompress((STORED / recipe / "last.pt.xz").read_bytes()))
    output = ssd("--resume", "--save", "run", "--no-cuda")
    assert "afresh" not in output and [line for line in output.splitlines() if " is now " in line][1:] == []
    assert_same_rows(STORED / recipe / "unbroken.jsonl")
    assert ["box_loss" in row for row in rows()][3:5] == [False, True] and "parts" in Path(
        "run/report.html"
    ).read_text()


@each_recipe
def test_a_config_repeats_its_run(ssd, shapes, recipe):
    shutil.copytree(shapes, "shapes")
    ssd("--config", STORED / recipe / "config.yaml", "--save", "run")
    assert_same_rows(STORED / recipe / "from_config.jsonl")
