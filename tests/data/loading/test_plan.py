from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading.plan import Augmentation, BatchSharding, evaluation_plans, training_plans
from ssd.data.loading.setup import augmentation_of
from ssd.settings.resolution import resolve
from ssd.spec import ModelSpec


@pytest.fixture(scope="module")
def catalog(shapes):
    return read_dataset(LabelSource(str(shapes))).split("train")


def described(plans):
    """Row by row, whatever the batches and their padding."""
    return [
        (image, window.tolist(), flip, colour.tolist(), boxes[labels > 0].tolist())
        for plan in plans
        for image, window, flip, colour, boxes, labels in zip(
            plan.images, plan.windows, plan.flips, plan.colours, plan.boxes, plan.labels
        )
    ]


@given(st.integers(0, 2**63 - 1), st.floats(0.05, 1))
def test_windows_are_inside_the_image_and_keep_a_box(catalog, seed, least):
    plan = next(training_plans(catalog, Augmentation(min_scale=least), seed, BatchSharding(24)))
    origin, extent, sizes = plan.windows[:, :2], plan.windows[:, 2:], catalog.sizes[plan.images]
    assert (origin >= 0).all() and (origin + extent <= sizes).all() and (extent >= least * sizes - 0.5).all()
    assert (plan.labels[:, 0] > 0).all()
    boxes = plan.boxes[plan.labels > 0]
    assert (boxes >= 0).all() and (boxes <= 1).all() and (boxes[:, 2:] > boxes[:, :2]).all()


@given(st.integers(0, 1000), st.sampled_from([(1, 1, 6), (2, 1, 3), (1, 3, 2), (3, 2, 1)]))
def test_a_step_is_the_same_however_it_is_shared(catalog, seed, parts):
    batch_size, accumulate, ranks = parts
    shares = [training_plans(catalog, Augmentation(), seed, BatchSharding(*parts, rank), 3, 6) for rank in range(ranks)]
    shared = [row for plans in shares for row in described(islice(plans, accumulate))]
    whole = training_plans(catalog, Augmentation(), seed, BatchSharding(batch_size * accumulate * ranks))
    assert shared == described(islice(whole, 7, 8))


def test_an_epoch_shows_every_image_and_epochs_differ(catalog):
    images = [row[0] for row in described(islice(training_plans(catalog, Augmentation(), 0, BatchSharding(5)), 6))]
    assert sorted(images[:12]) == sorted(images[15:27]) == list(range(12))
    assert images[:12] != images[15:27]


@given(st.integers(1, 20), st.integers(1, 7))
def test_evaluation_takes_each_image_once(catalog, ranks, batch_size):
    plans = [
        plan for rank in range(ranks) for plan in evaluation_plans(catalog, BatchSharding(batch_size, 1, ranks, rank))
    ]
    assert sorted(row[0] for row in described(plans)) == list(range(12))


def test_flips_and_colours_have_ssds_ranges(catalog):
    plan = next(training_plans(catalog, Augmentation(), 0, BatchSharding(4000)))
    assert plan.flips.mean() == pytest.approx(0.5, abs=0.03)
    np.testing.assert_allclose(plan.colours.min(axis=0), [0.875, 0.5, 0.5, -0.5], atol=0.01)
    np.testing.assert_allclose(plan.colours.max(axis=0), [1.125, 1.5, 1.5, 0.5], atol=0.01)


@pytest.mark.parametrize("boxes", [1, 3])
def test_crops_are_distributed_like_dalis(catalog, boxes):
    dali = pytest.importorskip("nvidia.dali")
    one = catalog.with_images(np.flatnonzero(catalog.box_counts == boxes)[:1])
    with (pipeline := dali.Pipeline(6000, 1, None, seed=1)):
        inputs = np.float32(one.boxes / np.tile(one.sizes, 2)), np.int32(one.labels)
        crops = dali.fn.random_bbox_crop(
            *map(dali.types.Constant, inputs), aspect_ratio=[0.5, 2], thresholds=[0, 0.1, 0.3, 0.5, 0.7, 0.9],
            scaling=[0.3, 1], bbox_layout="xyXY", allow_no_crop=True, num_attempts=1,
        )  # fmt: skip
        pipeline.set_outputs(*crops)
    origins, extents, _, labels = pipeline.run()
    theirs = np.hstack([np.array(origins.as_tensor()), np.array(extents.as_tensor())])
    plan = next(training_plans(one, Augmentation(), 0, BatchSharding(6000)))
    ours = plan.windows / np.tile(one.sizes, 2)
    np.testing.assert_allclose(ours.mean(axis=0), theirs.mean(axis=0), atol=0.015)
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), atol=0.015)
    assert (plan.labels > 0).sum() / 6000 == pytest.approx(np.mean(labels.shape()), abs=0.05)


@given(st.integers(0, 2**63 - 1), st.integers(128, 1536), st.integers(128, 1536))
def test_a_mosaics_pieces_tile_its_sample_and_lie_inside_their_images(catalog, seed, width, height):
    augmentation = Augmentation(mosaic=0.5, zoom_out=0.5, input_size=(width, height))
    plan = next(training_plans(catalog, augmentation, seed, BatchSharding(12)))
    assert (plan.windows[:, :2] >= 0).all() and (plan.windows[:, 2:] > 0).all()
    assert (plan.windows[:, :2] + plan.windows[:, 2:] <= catalog.sizes[plan.images]).all()
    whole = next(training_plans(catalog, Augmentation(), seed, BatchSharding(12)))
    for sample in range(12):
        cover, alone = np.zeros((height, width), int), plan.rows(np.array([sample]))
        for x, y, w, h in alone.rectangles((width, height)):
            assert x + w <= width and y + h <= height
            cover[y : y + h, x : x + w] += 1
        assert cover.max() == 1 and (len(alone.images) == 1 or cover.min() == 1)
        assert whole.images[sample] in alone.images  # so an epoch still shows every image
        if len(alone.images) == 1:  # the other random streams are as they were
            assert (alone.windows[0] == whole.windows[sample]).all()
    assert (plan.boxes >= 0).all() and (plan.boxes <= 1).all()


def test_mirroring_swaps_the_classes_that_name_a_side(catalog):
    s = resolve({"mosaic": 0.5})
    sided, plain = (augmentation_of(s, ModelSpec(classes=(name, "RightArrow", "sign"))) for name in ("left_arrow", "a"))
    assert (sided.mirrored_labels, plain.mirrored_labels) == ((0, 2, 1, 3), ())
    assert not augmentation_of(resolve({"swap_sides": False}), ModelSpec(classes=("left", "right"))).mirrored_labels
    swapped, kept = (next(training_plans(catalog, a, 0, BatchSharding(32))) for a in (sided, plain))
    x, y = (swapped.boxes[..., :2] + swapped.boxes[..., 2:]).transpose(2, 0, 1) * 150
    for (sample, left, top, width, height), is_flipped in zip(swapped.places, swapped.flips):
        own = (left < x[sample]) & (x[sample] < left + width) & (top < y[sample]) & (y[sample] < top + height)
        table = np.array([0, 2, 1, 3] if is_flipped else [0, 1, 2, 3])
        assert (swapped.labels[sample, own] == table[kept.labels[sample, own]]).all()
    assert (swapped.labels != kept.labels).any()


def test_a_plan_says_which_classes_are_unlabelled_in_each_sample(catalog):
    merged = replace(catalog, sets=np.arange(12) // 8, unlabelled=(frozenset(), frozenset(catalog.classes[:1])))
    plan = next(training_plans(merged, Augmentation(mosaic=0.5), 0, BatchSharding(24)))
    assert (plan.unlabelled[plan.samples] == np.outer(plan.images >= 8, [0, 1, 0, 0])).all()
    assert (plan.rows(np.array([5, 2])).unlabelled == plan.unlabelled[[5, 2]]).all()
    assert next(training_plans(catalog, Augmentation(), 0, BatchSharding(2))).unlabelled is None
