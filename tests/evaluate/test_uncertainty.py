import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.coverage import simulated_images, trials_on, true_map
from ssd.console import map_text
from ssd.evaluate.metrics import score
from ssd.evaluate.uncertainty import _students_t, bootstrap_map, lead_needed, weighted_map


def simulated(count, seed=0, classes=3):
    return simulated_images(count, classes, blur=5, seed=seed)


def uncertainty(images, digests=None, groups=None):
    numbers = np.arange(len(images))
    digests, groups = (numbers if given is None else given for given in (digests, groups))
    return bootstrap_map(true_map(images), *zip(*images), 100, digests, groups)


@given(st.integers(0, 1000))
def test_a_resample_scores_as_pycocotools_scores_the_repeated_images(seed):
    random, images = np.random.default_rng(seed), []
    for truth, found in simulated(8, seed):  # squeezed together, so that detections compete for boxes
        ignored = random.random(len(truth.boxes)) < 0.2
        boxes, detected = (own - np.tile(own[:, :2], 2) * 0.9 for own in (truth.boxes, found.boxes))
        crowds = ignored & (random.random(len(ignored)) < 0.5)
        images.append((truth._replace(boxes=boxes, ignored=ignored, crowds=crowds), found._replace(boxes=detected)))
    times = random.integers(1, 4, 8) * (np.arange(8) != seed % 8)
    truth, found = zip(*(images[at] for at in np.repeat(np.arange(8), times)))
    expected = score(truth, found, "abc", "pycocotools", cap=11).figures["mAP"]
    # COCO's recall levels are rounded, which now and then moves one of the 101.
    assert weighted_map(*zip(*images), 11, times[:, None].astype(np.uint8)) == pytest.approx([expected], abs=2e-3)


def test_the_interval_holds_the_true_value_about_as_often_as_it_says():
    population = simulated(1500, classes=7)
    low, high = np.transpose([own.interval for _, own in trials_on(population, images=25, trials=120)])
    value = true_map(population)
    assert np.mean((low <= value) & (value <= high)) >= 0.9 and np.mean(high - low) < 0.4


def test_repeated_frames_add_no_certainty():
    scenes = simulated(30)
    frames, groups = [image for image in scenes for _ in range(8)], np.repeat(np.arange(30), 8)
    assert uncertainty(frames, groups=groups).interval == pytest.approx(uncertainty(scenes).interval, abs=1e-4)
    assert uncertainty(frames, groups=np.zeros(240, int)).units == 10  # a fixed camera


def test_two_models_get_the_same_draws_in_whichever_order_the_images_come():
    images, order = simulated(30), np.random.default_rng(0).permutation(30)
    one, other = uncertainty(images), uncertainty([images[at] for at in order], digests=order)
    assert one.draws == other.draws and lead_needed(one.resamples, other.resamples, one.units) < 1e-5
    assert uncertainty(images, groups=np.arange(30) // 2).draws != one.draws


def test_resamples_that_all_agree_are_not_taken_for_certainty():
    images = [image for image in simulated(30) if len(image[0].boxes)][:20]
    low, high = uncertainty(images[:1]).interval
    assert high - low > 0.9
    blind = [(truth, found.rows(slice(0))) for truth, found in images]
    assert uncertainty(blind).interval == pytest.approx((0, 2.093**2 / (20 + 2.093**2)), abs=1e-3)  # Wilson's


def test_students_t_against_its_table():
    assert [_students_t(units) for units in (5, 10, 31)] == pytest.approx([2.776, 2.262, 2.042], rel=0.02)


def test_no_more_digits_are_shown_than_the_interval_supports():
    assert map_text({"mAP": 0.31834, "mAP_low": 0.271, "mAP_high": 0.364}) == "0.32 (95%: 0.27 to 0.36)"
    assert map_text({"mAP": 0.25123, "mAP_low": 0.2441, "mAP_high": 0.2572}) == "0.251 (95%: 0.244 to 0.257)"
