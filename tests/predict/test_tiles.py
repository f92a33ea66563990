"""--tile: the grid, joining boxes across seams, and a tiled model through every mode."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_run, filled_cache, load, read_json, signal_at, table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import ssd as package
from ssd.boxes import Found, area, iou
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading.decoders import Decoding
from ssd.data.loading.loader import load as load_batches
from ssd.data.loading.pixels import LoaderConfig, as_pictures
from ssd.data.loading.plan import NO_AUGMENTATION, BatchSharding, training_plans
from ssd.data.synthetic import write_coco
from ssd.data.tiles import Tiling, grid, views
from ssd.predict.tiles import join_views
from ssd.spec import ModelSpec
from ssd.storage.checkpoint_reader import read_checkpoint

sizes = st.tuples(st.integers(20, 1500), st.integers(20, 1500))
EXACT = ["--no-cuda", "--no-amp"]


@given(sizes, st.integers(64, 700))
def test_the_windows_cover_the_image_and_overlap_by_a_quarter(size, tile):
    windows = grid(size, (tile, tile))
    assert windows[0, 0, :2].tolist() == [0, 0] and windows[-1, -1, 2:].tolist() == list(size)
    assert (windows[..., 2:] - windows[..., :2] == np.minimum(size, tile)).all()
    assert (windows[0, :-1, 2] - windows[0, 1:, 0] >= tile / 4 - 1).all()
    assert (windows[:-1, 0, 3] - windows[1:, 0, 1] >= tile / 4 - 1).all()


@given(sizes, st.integers(100, 400), st.integers(0, 1000), st.booleans())
def test_a_perfect_detectors_parts_are_joined_to_the_true_boxes(size, tile, seed, whole_view_helps):
    shape = tile, tile * 3 // 4
    rng, truth = np.random.default_rng(seed), np.empty((0, 4))
    for _ in range(40):  # from a twentieth of a tile to several tiles long, and apart from each other
        extent = np.minimum(tile * np.exp(rng.uniform(-3, 1, 2)), size)
        box = np.append(corner := rng.uniform(0, size - extent), corner + extent)
        if not iou(truth, box).any():
            truth = np.vstack([truth, box])

    by_view = []
    for window in views(size, shape):
        parts = (truth - np.tile(window[:2], 2)).clip(0, np.tile(window[2:] - window[:2], 2))
        parts = parts[area(parts) > 0]
        by_view.append(Found(parts, -np.sort(-rng.uniform(0.6, 0.9, len(parts))), np.ones(len(parts), int)))
    if len(by_view) > 1 and not whole_view_helps:
        by_view[-1] = Found(*(column[:0] for column in by_view[-1]))
    found = join_views(by_view, size, shape)
    assert len(found.boxes) == len(truth) and (np.diff(found.scores) <= 0).all()
    np.testing.assert_allclose(found.boxes[iou(truth[:, None], found.boxes).argmax(axis=1)], truth, atol=0.02 * tile)


def paint_large(rng):
    """White squares on black, so that a box can be checked against the pixels."""
    picture, objects = Image.new("RGB", (500, 300)), []
    places = np.array([(x, y) for x in (20, 200, 400) for y in (30, 190)]) + rng.integers(0, 30, (6, 2))
    for x, y in places.tolist():
        ImageDraw.Draw(picture).rectangle((x, y, x + 49, y + 49), "white")
        objects.append((0, [x, y, 50, 50]))
    return picture, objects


@pytest.fixture
def large():
    write_coco(Path("large"), paint_large, ["square"], 2, 2)
    return "large"


@pytest.mark.parametrize("executor", ["cpu-window", "pillow"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_windows_boxes_sit_on_their_objects(large, executor, cached):
    images = read_dataset(LabelSource(large)).split("train")
    tiling, spec = Tiling.of(images, (200, 200)), ModelSpec(image_size=128)
    cache = filled_cache(images, images.sizes * 4 // 5) if cached else None
    job = LoaderConfig(images, spec, torch.device("cpu"), len(tiling.catalog), 1, cache=cache)
    plans = training_plans(
        tiling.catalog, replace(NO_AUGMENTATION, flip_probability=0.5), 0, BatchSharding(job.batch_size)
    )
    with closing(load_batches(job, map(tiling.in_source, plans), Decoding(executor), training=True)) as batches:
        plan, pixels = next(batches)
    assert sorted(map(tuple, plan.windows[:, 2:].tolist())) == [(200, 200)] * 12 + [(500, 300)] * 2
    for picture, boxes, labels in zip(as_pictures(pixels, spec), plan.boxes, plan.labels):
        is_bright = picture.mean(axis=2) > 128
        for x1, y1, x2, y2 in np.rint(boxes[labels > 0] * 128).astype(int):
            assert is_bright[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].all()
        assert area(boxes * 128).sum() == pytest.approx(is_bright.sum(), rel=0.25)


def test_a_tiled_run_resumes_exactly_and_its_checkpoint_remembers_the_tile(ssd, large):
    flags = [*TINY, "--backbone", "test_resnet", "--data", large, "--deterministic", "--score-threshold", 0.001]
    flags += ["--max-detections", 20]
    assert "14 views of 2 images" in ssd(*flags, "--tile", 200, "--save", "unbroken")
    ssd(*flags, "--tile", 200, "--save", "run", *signal_at(2), status=143)
    assert "another network" in ssd("--resume", "--save", "run", "--tile", 300, status=2)
    ssd("--resume", "--save", "run", "--no-cuda", "--num-workers", 1)
    assert_same_run("unbroken", "run")
    assert load()["iteration"] == 4
    assert "not --no-tile." in ssd("--resume", "--save", "run", "--no-tile", status=2)
    again = ssd(*flags, "--load-from", "run/last.pt", "--save", "again")
    assert load("again/last.pt")["settings"]["backbone_weights"] is None
    assert "14 views" in again and "Keeping the training images decoded" in again

    model, photo = ["--checkpoint", "run/last.pt", *EXACT], "large/val/val_0001.jpg"
    ssd("--mode", "evaluation", *model, "--save", "scored")
    ssd("--mode", "predict", *model, "--input", photo, "--save", "tiled")
    ssd("--mode", "predict", *model, "--input", photo, "--save", "whole", "--no-tile")
    tiled, whole = (table(read_json(f"{name}/detections.json")) for name in ("tiled", "whole"))
    assert len(tiled) > 20 >= len(whole)
    scored = table(row for row in read_json("scored/detections.json") if row["image_id"] == 1)
    np.testing.assert_allclose(scored[:20], tiled[:20], atol=0.05)
    floor = load()["spec"]["score_threshold"]
    for tile, expected in ((None, tiled), (0, whole)):
        found = package.load_detector("run/last.pt", device="cpu", tile=tile, score_threshold=floor)(photo)
        np.testing.assert_allclose(table(map(vars, found))[:20], expected[:20], atol=0.05)


def test_a_model_of_whole_images_gets_windows_of_their_shape(ssd, large):
    ssd(*TINY, "--backbone", "test_resnet", "--data", large, "--save", "run")
    assert read_checkpoint("run/last.pt").network(tile=250).spec.window == (250, 150)
    assert ModelSpec(image_size=(256, 128), tile=500).window == (500, 250)
