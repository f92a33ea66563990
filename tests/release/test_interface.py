"""What the releases promised: their flags, their Python interface and their files' keys.

Each version_N/interface.json was written by that release, and lists what it added. Never edit them.
"""

import inspect
import json
import operator
from pathlib import Path

import pytest
from helpers import LIGHT, TINY, load, read_json

import ssd as package
from ssd.cli import build_parser
from ssd.settings.resolution import resolve

RELEASES = [read_json(path) for path in sorted(Path(__file__).parent.glob("version_*/interface.json"))]
each_release = pytest.mark.parametrize("interface", RELEASES)


@each_release
def test_every_flag_still_sets_its_setting_and_takes_its_choices(interface):
    actions = build_parser()._option_string_actions
    assert {flag: actions[flag].dest for flag in interface["flags"]} == interface["flags"]
    for action in actions.values():
        assert action.choices is None or set(action.choices) >= set(interface["choices"].get(action.dest, ()))


@pytest.mark.parametrize("recipe", ["reference", "finetune", "demo"])
def test_the_defaults(recipe):
    expected = RELEASES[0]["defaults"] | RELEASES[0]["recipes"].get(recipe, {})
    settings = resolve({"recipe": recipe}).plain()
    del expected["learning_rate"]  # its scaling has a name now, so the next test pins the rate that results
    del expected["cache_images"]  # each run now decides; CHANGELOG.md says so
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize("batch", [4, 8, 32, 1024])
def test_the_peak_rates(batch):
    def peak(**given):
        return resolve(given).peak_rate(batch)

    assert peak(recipe="reference") == pytest.approx(2.6e-3 * batch / 32)
    assert peak(recipe="demo") == pytest.approx(4e-3 * batch / 32)
    assert peak(recipe="finetune") == pytest.approx(4e-3 * (8 / batch) ** 0.5 * batch / 32)
    assert peak(recipe="reference", learning_rate=0.1) == pytest.approx(0.1 * batch / 32)


@each_release
def test_the_python_interface(interface):
    assert set(package.__all__) >= set(interface["names"]) and issubclass(package.UserError, Exception)
    for name, released in interface["signatures"].items():
        parameters = inspect.signature(operator.attrgetter(name)(package)).parameters.values()
        now = [[p.name, p.kind.name] + ([] if p.default is p.empty else [repr(p.default)]) for p in parameters]
        assert now[: len(released)] == released, name
        assert all(len(added) == 3 for added in now[len(released) :]), f"{name} has a new required parameter"


def keys_of(path):
    if path.suffix == ".jsonl":
        return {key for line in path.read_text().splitlines() for key in json.loads(line)}
    content = load(path) if path.suffix == ".pt" else read_json(path)
    return set(content[0] if isinstance(content, list) else content)


@pytest.mark.parametrize("mode", RELEASES[0]["files"] | RELEASES[1]["files"])
def test_each_mode_writes_its_files_with_their_keys(ssd, trained, shapes, mode):
    model = ["--checkpoint", trained / "last.pt", "--no-cuda"]
    benchmark = [*TINY, *LIGHT, "--data", shapes, "--benchmark-warmup", 1, "--benchmark-iterations", 1, "--ebs", 2]
    flags = {
        "evaluation": [*model, "--data", shapes],
        "predict": [*model, "--input", shapes / "val"],
        "check-data": ["--data", shapes],
        "export": [*model, "--export-format", "pt2", "--no-export-nms"],
        "compare": ["--runs", trained],
    }
    if mode != "training":
        ssd("--mode", mode, *flags.get(mode, benchmark), "--save", "run")
    for release in RELEASES:
        for name, keys in release["files"].get(mode, {}).items():
            path = (trained if mode == "training" else Path("run")) / name
            assert path.exists() and (not keys or keys_of(path) >= set(keys)), name
