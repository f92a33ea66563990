"""The image cache gives the same pixels whatever it holds, and never stale ones."""

import os
import resource
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import LIGHT, TINY, assert_same_run, filled_cache, python, read_json, signal_at, torchrun, write_shapes
from PIL import Image, ImageOps

from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading import setup
from ssd.data.loading.decoders import Decoding
from ssd.data.loading.image_cache import ImageCache
from ssd.data.loading.loader import load
from ssd.data.loading.pixels import LoaderConfig
from ssd.data.loading.plan import Augmentation, BatchSharding, training_plans
from ssd.files import read_yaml
from ssd.spec import ModelSpec

MOSAIC = Augmentation(mosaic=0.7, input_size=(128, 128))
CACHED = ["--mosaic", 0.5, "--deterministic", "--epochs", 2, "--eval-interval", 1]


@pytest.fixture
def catalog():
    return read_dataset(LabelSource(str(write_shapes("data")))).split("train")


def samples(cache, decoder="cpu-window"):
    job = LoaderConfig(cache.catalog, ModelSpec(image_size=128), torch.device("cpu"), 6, 1, cache=cache, in_pieces=True)
    plans = training_plans(cache.catalog, MOSAIC, 0, BatchSharding(6))
    with closing(load(job, plans, Decoding(decoder), training=True)) as batches:
        return torch.cat([images for _, images in islice(batches, 2)])


@pytest.mark.parametrize("decoder", ["cpu-window", "pillow"])
def test_the_pixels_are_the_same_in_memory_on_disk_in_part_and_without_room(catalog, decoder):
    sizes = catalog.sizes * 2 // 3
    rooms = [(2**30, True), (2**30, False), (5 * 128 * 128 * 3, True), (0, True)]
    caches = [filled_cache(catalog, sizes, *room) for room in rooms]
    assert [sum(cache.held(image) is not None for image in range(12)) for cache in caches] == [12, 12, 5, 0]
    assert all(samples(cache, decoder).equal(samples(caches[0], decoder)) for cache in caches[1:])
    assert not list(Path(os.environ["XDG_CACHE_HOME"], "ssd-dali/images").iterdir())  # so a kill leaves nothing


def test_an_image_that_changes_is_read_anew_even_with_its_old_size_and_time(catalog):
    path = Path(catalog.path(3))
    picture = Image.open(path).convert("RGB")
    picture.save(path, "BMP")
    cache, before = filled_cache(catalog, catalog.sizes), path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        ImageOps.invert(picture).save(path, "BMP")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    rows, _ = cache.window(3, np.array([0, 0, 192, 192]))
    assert path.stat().st_size == before.st_size and (rows == 255 - np.asarray(picture)).all()


def test_a_disk_that_fills_up_costs_only_time(catalog, caplog):
    cache, limits = ImageCache(catalog, catalog.sizes), resource.getrlimit(resource.RLIMIT_FSIZE)
    cache.open(2**30, in_memory=False)
    resource.setrlimit(resource.RLIMIT_FSIZE, (cache.needed_bytes // 2, limits[1]))
    try:
        cache.fill(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not be filled" in caplog.text and cache.contents() is None
    assert samples(cache).equal(samples(filled_cache(catalog, catalog.sizes)))


@pytest.mark.any_network
def test_a_run_decides_for_itself_and_resumes_exactly_where_there_is_less_room(train, monkeypatch):
    assert "small JPEGs" in train("--save", "plain") and read_yaml(Path("plain/config.yaml"))["cache_images"] == "false"
    output = train(*CACHED, "--save", "unbroken")
    assert "Keeping the training images" in output
    assert Path("unbroken/log.txt").read_text().count("Keeping the validation images") == 1
    train(*CACHED, *signal_at(3), status=143)
    monkeypatch.setattr(setup, "available_bytes", lambda: 0)
    monkeypatch.setattr(setup, "_free_disk", lambda: 10**6)
    assert "can be kept decoded, in a temporary file" in train(*CACHED, "--resume")
    assert_same_run("run", "unbroken")


@pytest.mark.any_network
def test_large_photos_are_cached_and_validation_scores_as_evaluation_does(train, ssd):
    write_shapes("photos", 8, 4)
    for path in Path("photos").rglob("*.jpg"):
        Image.open(path).resize((960, 960)).save(path)
    for split in ("train", "val"):
        labels = Path(f"photos/{split}.json")
        labels.write_text(labels.read_text().replace("192", "960"))
    assert "Keeping the training images" in train("--data", "photos", "--epochs", 2, "--eval-interval", 1)
    ssd("evaluate", "--checkpoint", "run/last.pt", "--save", "scored", "--no-cuda", "--precision", "fp32")
    assert read_json("scored/summary.json")["val_loss"] == read_json("run/summary.json")["last"]["val_loss"]


def test_the_ranks_of_a_node_share_one_copy(shapes):
    Path("watch.py").write_text(
        "import os, sys\n"
        "from ssd.data.loading.image_cache import ImageCache\n"
        "from ssd.main import main\n"
        "decode = ImageCache._decode\n"
        "ImageCache._decode = lambda *a: os.write(1, f'decoded by {os.environ[\"RANK\"]}\\n'.encode()) and decode(*a)\n"
        "sys.exit(main())\n"
    )
    output = python(*torchrun(), "watch.py", *TINY, *LIGHT, "--data", shapes, "--bs", 2, "--mosaic", 1, "--save", "run")
    assert (output.count("decoded by 0"), output.count("decoded by 1")) == (12, 0)
