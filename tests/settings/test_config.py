import re
import shlex
import typing
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, load, python

from scripts.settings_page import reference_page
from ssd import __version__
from ssd.cli import build_parser, parse
from ssd.errors import UserError
from ssd.model.published import PUBLISHED
from ssd.settings import migrations
from ssd.settings.commands import unused_setting_warnings
from ssd.settings.migrations import stored_form
from ssd.settings.recipes import RECIPES, DataFacts, Hardware, WeightsFacts, recipe_of
from ssd.settings.resolution import for_resumed_run, for_run_from_weights, resolve
from ssd.settings.schema import Mode
from ssd.spec import ModelSpec
from ssd.storage.checkpoint_reader import read_checkpoint


def settings(line):
    return resolve(parse(shlex.split(line)))


def for_data(line, facts, on_gpu):
    s = settings(line)
    return RECIPES[s.recipe].for_data(s, facts, Hardware(on_gpu))


def test_the_reference_recipe_is_nvidias():
    expected = {
        "recipe": "reference", "epochs": 65, "batch_size": 32, "eval_batch_size": 32, "learning_rate": 2.6e-3,
        "momentum": 0.9, "weight_decay": 5e-4, "warmup": None, "multistep": [43, 54], "backbone": "resnet50",
        "evaluation": [21, 31, 37, 42, 48, 53, 59, 64], "amp": True, "allow_tf32": True, "num_workers": 8,
        "data_layout": "channels_last", "benchmark_warmup": 20, "benchmark_iterations": 20, "log_interval": 20,
        "torchvision_weights_version": "IMAGENET1K_V2", "score_threshold": 0.05, "max_detections": 200,
    }  # fmt: skip
    assert expected.items() <= settings("--recipe reference").plain().items()


def test_a_command_line_for_nvidias_trainer():
    s = settings(
        "-d /coco -e 3 --bs 64 --ebs 8 --no-cuda -s 7 --checkpoint a.pt --save out --mode training --evaluation "
        "--multistep 1 2 --lr 1e-2 -m 0.8 --wd 0 --warmup 300 --benchmark-iterations 5 --benchmark-warmup 1 "
        "--backbone resnet34 --backbone-path r.pth --num-workers 2 --no-amp --no-allow-tf32 --local_rank=1 "
        "--data-layout channels_first --log-interval 4 --json-summary log.json --torchvision-weights-version DEFAULT"
    )
    assert (s.data, s.epochs, s.batch_size, s.eval_batch_size, s.seed, s.local_rank) == ("/coco", 3, 64, 8, 7, 1)
    assert (s.evaluation, s.multistep, s.learning_rate, s.momentum, s.weight_decay) == ([], [1, 2], 0.01, 0.8, 0)
    assert not (s.cuda or s.amp or s.allow_tf32)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train -e 3", {"mode": "training", "epochs": "3"}),
        ("evaluate", {"mode": "evaluation"}),
        ("--local-rank=0 check-data", {"mode": "check-data", "local_rank": "0"}),
        ("predict a --checkpoint m.pt b", {"mode": "predict", "checkpoint": "m.pt", "input": ["a", "b"]}),
        ("predict train", {"mode": "predict", "input": ["train"]}),
        ("--mode predict train", {"mode": "predict", "input": ["train"]}),
        ("compare a b", {"mode": "compare", "runs": ["a", "b"]}),
    ],
)  # fmt: skip
def test_plain_words_name_the_mode_and_its_input(line, expected):
    assert parse(line.split()) == expected


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("predict a.jpg --conf 0.3", "--conf is not a flag. Did you mean --score-threshold"),
        ("predict imgsz=640", "Did you mean --image-size?"),
        ("--weights=best.pt", "--checkpoint, or --load-from"),
        ("--source a.mp4", "--input"),
        ("--device 0", "CUDA_VISIBLE_DEVICES"),
        ("--epoch 3", "Did you mean --epochs?"),
        ("--batch_size 3", "Did you mean --batch-size?"),
        ("--lerning-rate 1", "Did you mean --learning-rate?"),
        ("trian", "Did you mean train?"),
        ("train photos", "such as --data"),
        ("train --mode export", "two modes"),
    ],
)
def test_a_wrong_word_gets_the_right_one(line, says):
    with pytest.raises(UserError, match=re.escape(says)):
        parse(line.split())


def test_no_flag_is_one_that_torchrun_takes():
    assert not {"--log", "--run", "--max", "--start", "--local"} & set(build_parser()._option_string_actions)


@pytest.mark.parametrize(
    ("line", "recipe"),
    [
        ("", "demo"),
        ("--data mine", "accurate"),
        ("--data coco", "reference"),
        ("--data coco/annotations/instances_train2017.json", "reference"),
        ("--data coco mine", "accurate"),
        ("--mode download-weights", "accurate"),
        ("--mode download-weights --data coco", "reference"),
        ("--mode benchmark-training --data mine", "reference"),
    ],
)
def test_the_default_recipe(line, recipe):
    Path("coco/annotations").mkdir(parents=True)
    Path("coco/annotations/instances_train2017.json").touch()
    assert settings(line).recipe == recipe


def test_a_checkpoint_brings_its_recipe_along():
    mine, spec = settings("--data mine --multistep 3"), ModelSpec()
    second = for_run_from_weights(mine, {"recipe": "reference"}, spec, "")
    assert second.optimizer == "sgd" and unused_setting_warnings(second, mine) == [] != unused_setting_warnings(mine)
    assert for_run_from_weights(settings("--data x --recipe demo"), {"recipe": "finetune"}, spec, "").recipe == "demo"
    assert for_run_from_weights(mine, {}, spec, "").recipe == "accurate"
    assert for_resumed_run(mine, {}, spec, "a file of NVIDIA's").recipe == "reference"


def test_only_a_published_yolox_gets_a_size_from_the_data():
    def size(stored, spec):
        s = for_run_from_weights(settings("--data mine"), stored, spec, "")
        return recipe_of(s).for_data(s, DataFacts(400, 16 / 9, 0.02), Hardware()).image_size

    nano = PUBLISHED["yolox-nano"].spec
    assert size({}, nano)[0] > size({}, nano)[1] and size({"recipe": "accurate"}, nano) == 416
    assert size({}, ModelSpec()) == 300


@pytest.mark.parametrize(
    ("line", "on_gpu", "first_choice"),
    [
        ("", False, ("yolox-nano",)),
        ("", True, ("yolox-s",)),
        ("--backbone yolox-m --recipe finetune", False, ("yolox-m",)),
        ("--backbone resnet50", False, ()),
        ("--backbone-weights resnet18.a1_in1k", False, ()),
        ("--neck fpn", False, ()),
        ("--no-pretrained", False, ()),
        ("--recipe finetune", False, ()),
    ],
)
def test_accurate_starts_from_a_detector_unless_a_network_is_named(line, on_gpu, first_choice):
    s = settings(f"--data mine {line}")
    assert recipe_of(s).detectors(s, on_gpu)[:1] == first_choice


def test_a_flag_beats_the_file_which_beats_the_recipe():
    Path("c.yaml").write_text(
        "recipe: finetune\nepochs: 7\nlr: 1e-3\nbatch-size: 2\nsave: 007\nema: 0.9\nno_flip: true\nevaluation: 3"
    )
    s = settings("--config c.yaml --epochs 9 --no-ema")
    assert (s.optimizer, s.learning_rate, s.batch_size, s.epochs, s.ema) == ("adamw", 1e-3, 2, 9, None)
    assert (s.save, s.flip, s.evaluation) == ("007", False, [3])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("epohcs: 3", "epohcs is not a setting. Did you mean epochs"),
        ("epochs: many", "c.yaml: epochs can't be 'many'"),
        ("epochs: 1\nepochs: 2", "twice"),
        ("- epochs", "key: value"),
        ("data:", "data is empty"),
        ("recipe: best", "Choose from reference"),
        ("settings_version: 99", "Upgrade"),
        ("epochs: [", "line 1"),
        ("save: !!python/object/apply:os.getcwd []", "tag"),
        ("param_rules: [{match: '('}]", "regular expression"),
    ],
)
def test_faulty_config_files(text, says):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=says):
        settings("--config c.yaml")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--backbone vgg --mode benchmark-training", "resnet152"),
        ("--image-size 64", "--image-size can't be '64'"),
        ("--lr nan", "finite"),
        ("--bs 0", "--batch-size"),
        ("--frobnicate", "--help"),
        ("--data nowhere", "--data nowhere does not exist"),
        ("--config nowhere.yaml", "nowhere.yaml"),
        ("--mode evaluation", "--checkpoint"),
        ("--mode evaluation --checkpoint nowhere.pt", "not there"),
        ("--mode predict", "--input"),
        ("--resume", "--save"),
        ("--data=", "--data is empty"),
        ("--save=", "--save is empty"),
        ("--config=", "--config is empty"),
        ("--val-sets night", "NAME=PATH"),
    ],
)
def test_mistakes_end_with_status_2(ssd, line, says):
    output = ssd(*line.split(), status=2)
    assert says in output and "Traceback" not in output


def test_a_setting_without_effect_gets_a_warning():
    assert unused_setting_warnings(settings("--recipe finetune --multistep 3 --ema-end 1 --input x")) == [
        "--multistep has no effect with --scheduler cosine.",
        "--ema-end has no effect without --ema.",
        "--input has no effect in --mode training.",
    ]
    assert unused_setting_warnings(resolve(settings("--recipe finetune").plain())) == []


def test_finetune_suits_the_data_and_the_device_but_obeys_flags():
    small, large = (for_data("--recipe finetune", DataFacts(images), on_gpu=True) for images in (200, 50_000))
    assert (small.batch_size, large.batch_size) == (8, 32)
    assert small.epochs > large.epochs and small.backbone_weights == "resnet50.a1_in1k"
    chosen = for_data("--recipe finetune --bs 4 --lr 0.1 --warmup 3 -e 2", DataFacts(50_000), on_gpu=True)
    assert (chosen.batch_size, chosen.learning_rate, chosen.warmup, chosen.epochs) == (4, 0.1, 3, 2)


@pytest.mark.parametrize(
    ("facts", "on_gpu", "size"),
    [
        (DataFacts(400, 16 / 9, 0.02), False, (448, 256)),
        (DataFacts(400, 3 / 4, 0.02), True, (576, 768)),
        (DataFacts(400, 1.02, 0.5), False, 320),
        (DataFacts(400, 20, 0.02), False, (448, 160)),
    ],
)
def test_accurate_takes_the_images_shape_and_a_size_for_the_small_boxes(facts, on_gpu, size):
    assert for_data("--recipe accurate", facts, on_gpu).image_size == size
    assert for_data("--recipe accurate --image-size 200", facts, on_gpu).image_size == 200


def test_accurate_freezes_only_nanos_first_stages_and_obeys_a_flag():
    def frozen(flags):
        s = settings(f"--recipe accurate {flags}")
        return recipe_of(s).for_weights(s, WeightsFacts(0.1)).freeze_stages

    lines = ["--backbone yolox-nano", "--backbone yolox-s", "--backbone yolox-nano --freeze-stages 0"]
    assert list(map(frozen, lines)) == [2, 0, 0]


@pytest.mark.parametrize(("scale", "factor"), [(0.01, 1), (0.12, 4), (0.5, 8)])
def test_finetunes_backbone_rate_follows_the_size_of_the_weights(scale, factor):
    assert (
        RECIPES["finetune"].for_weights(settings("--recipe finetune"), WeightsFacts(scale)).backbone_lr_mult == factor
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--recipe accurate", ("resnet50", "fpn", "facebook/detr-resnet-50")),
        ("--recipe accurate --backbone resnet18", ("resnet18", "fpn", "resnet18.a1_in1k")),
        ("--recipe finetune --backbone convnext_tiny", ("convnext_tiny", "fpn", "convnext_tiny")),
        ("--data x --backbone-weights convnext_tiny.in12k", ("convnext_tiny", "fpn", "convnext_tiny.in12k")),
        ("--recipe reference --backbone resnet34", ("resnet34", "extras", None)),
    ],
)
def test_the_backbone_its_neck_and_its_weights_imply_each_other(line, expected):
    s = settings(line)
    assert (s.backbone, s.neck, s.backbone_weights) == expected


@pytest.mark.parametrize("text", ["640x384", "640 X 384", "640\u00d7384", "[640, 384]", "'640x384'"])
def test_an_image_size_as_people_write_it(text):
    Path("c.yaml").write_text(f"image_size: {text}")
    assert settings("--config c.yaml").image_size == (640, 384) and settings("--image-size 320x320").image_size == 320


def test_help_and_check_data_do_not_import_torch(shapes):
    for flags in (["--help"], ["--mode", "check-data", "--data", shapes]):
        imported = python("-X", "importtime", "-m", "ssd.main", *flags)
        assert " pydantic\n" in imported and " torch\n" not in imported


def test_help_fits_two_screens_and_help_all_has_every_flag(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    pages = {}
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit, match="0"):
            parse([flag])
        pages[flag] = capsys.readouterr().out
    assert len(pages["--help"].splitlines()) <= 60 and "--beta2" not in pages["--help"]
    assert all(f"\n  {mode} " in pages["--help"] for mode in typing.get_args(Mode))
    assert all(flag in pages["--help-all"] for flag in build_parser()._option_string_actions)


def test_the_reference_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference_page(), "see scripts/settings_page.py to renew it"


@pytest.mark.parametrize(("scaling", "factor"), [("linear", 4), ("sqrt", 2), ("none", 1)])
def test_the_rates_scaling(scaling, factor):
    assert settings(f"--lr 0.01 --lr-scaling {scaling}").peak_rate(128) == pytest.approx(0.01 * factor)


def test_giving_a_recipes_own_rate_changes_nothing():
    Path("c.yaml").write_text("lr: 2e-3")
    for more in ("", "--lr 2e-3", "--config c.yaml"):
        assert settings(f"--recipe finetune {more}").peak_rate(8) == pytest.approx(1e-3)


def test_stored_settings_come_back_the_same():
    first = settings("--recipe finetune --data x --bs 16 --param-rules '{match: conf, lr: 0.1}'")
    Path("c.yaml").write_text(yaml.safe_dump(stored_form(first)))
    assert settings("--config c.yaml").plain() == first.plain() and first.param_rules[0].lr == 0.1


def test_a_rule_that_version_2_stored_keeps_its_linearly_scaled_rate(trained):
    rules = [{"match": "conf", "lr": 0.01}, {"match": "loc", "lr_mult": 2}]
    stored = stored_form(resolve({"recipe": "finetune", "accumulate": 2, "param_rules": rules}))
    stored |= {"settings_version": 2}
    Path("c.yaml").write_text(yaml.safe_dump(stored))
    content = load(trained / "last.pt")
    torch.save(content | {"settings": stored, "run": content["run"] | {"world_size": 4}}, "old.pt")
    for s, batch in (settings("--config c.yaml"), 16), (resolve(read_checkpoint("old.pt").settings), 64):
        assert s.peak_rate(batch) * s.param_rules[0].lr / s.learning_rate == pytest.approx(0.01 * batch / 32)
        assert s.param_rules[1].lr is None


def test_a_migration_renames_a_setting_in_configs_and_checkpoints(monkeypatch, trained):
    def rename(values, ranks):
        return {"epochs" if name == "passes" else name: value for name, value in values.items()}

    stored = {"settings_version": migrations.current_version(), "passes": 7}
    Path("c.yaml").write_text(yaml.safe_dump(stored))
    torch.save(load(trained / "last.pt") | {"settings": stored}, "old.pt")
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, rename])
    assert settings("--config c.yaml").epochs == 7 and read_checkpoint("old.pt").settings == {"epochs": 7}


def test_main_runs_as_a_script():
    assert python(ROOT / "ssd/main.py", "--version", env={"PYTHONPATH": ""}) == f"ssd {__version__}\n"
