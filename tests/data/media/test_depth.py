"""A model sees deep images in the range that it was trained in, however they reach it."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import LIGHT, TINY, load, read_json, table
from PIL import Image

import ssd as package
from ssd.data.datasets import read_request
from ssd.data.loading.decoders import Decoding
from ssd.data.loading.loader import load as load_batches
from ssd.data.loading.pixels import LoaderConfig, as_pictures
from ssd.data.loading.plan import BatchSharding, evaluation_plans
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec


def frame(ground, block):
    values = np.full((128, 128), ground, np.uint16)
    values[32:96, 32:64] = block
    return values


@pytest.fixture
def thermal():
    """The training frames span the counts from 7000 to 7510, so two counts are one grey level."""
    for split, levels in {"train": [(7000, 7200), (7100, 7510), (7050, 7300)], "val": [(7100, 7300)]}.items():
        Path("data", split).mkdir(parents=True)
        for number, (ground, block) in enumerate(levels):
            Image.fromarray(frame(ground, block)).save(f"data/{split}/{number}.png")
            Path(f"data/{split}/{number}.txt").write_text("0 0.375 0.5 0.25 0.5\n")
    return "data"


@pytest.mark.parametrize("executor", ["cpu-window", "pillow"])
def test_both_executors_use_the_training_images_range(thermal, executor):
    catalog = read_request(resolve({}), [thermal]).read().split("val")
    job = LoaderConfig(catalog, ModelSpec(image_size=128), torch.device("cpu"), 1, 0)
    with closing(load_batches(job, evaluation_plans(catalog, BatchSharding(1)), Decoding(executor), False)) as batches:
        assert (as_pictures(next(batches).images, job.spec)[0, ..., 0] == frame(50, 150)).all()


def test_the_data_check_names_an_image_that_the_range_does_not_suit(ssd, thermal):
    Image.fromarray(frame(9000, 9300)).save("data/val/0.png")
    assert "from 7000 to 7510 (1): val/0.png" in ssd("--mode", "check-data", "--data", thermal, "--save", "out")


def test_a_model_keeps_its_range(ssd, thermal, caplog):
    ssd(*TINY, *LIGHT, "--data", thermal, "--save", "run", "--score-threshold", 0.001, "--max-detections", 5)
    content = load()
    assert content["spec"]["pixel_range"] == [7000, 7510]
    detector = package.load_detector("run/last.pt", device="cpu", score_threshold=0.001)
    assert detector("data/val/0.png") == detector(frame(7100, 7300)) == detector(np.uint8(frame(50, 150))) != []
    assert "little contrast" not in caplog.text
    detector(frame(9000, 9300))
    assert "little contrast" in caplog.text

    tifffile.imwrite("stack.tif", np.stack([frame(9000, 9300), frame(7100, 7300)]))
    flags = ["--checkpoint", "run/last.pt", "--no-cuda", "--no-amp", "--save", "out"]
    output = ssd("--mode", "predict", "--input", "stack.tif", *flags)
    assert "little contrast in the model's range" in output and Path("out/pictures/stack.tif.page-1.jpg").exists()
    second_page = table(row for row in read_json("out/detections.json") if row["page"] == 1)
    ssd("--mode", "evaluation", *flags[:-1], "scored")
    np.testing.assert_allclose(table(read_json("scored/detections.json"))[:, 0], second_page[:, 0], rtol=1e-5)

    del content["spec"]["pixel_range"]
    torch.save(content | {"format_version": 2}, "earlier.pt")
    earlier = package.load_detector("earlier.pt", device="cpu", score_threshold=0.001)
    assert earlier("data/val/0.png") == earlier(np.uint8(frame(round(7100 / 257), round(7300 / 257))))
