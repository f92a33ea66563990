"""What a report advises, and which images it shows."""

from dataclasses import replace

import numpy as np
import pytest

from ssd.boxes import Found
from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.evaluate.evaluator import Evaluation
from ssd.report.advice import Training, advice
from ssd.report.run_pages import _best_and_worst
from ssd.settings.schema import Settings


@pytest.fixture(scope="module")
def aquarium(shared):
    return read_dataset(LabelSource(str(shared / "data/aquarium")), ("train", "val"))


def finding(catalog, share_of):
    """The evaluation of a model that finds, of an image's boxes of each class, that class's share."""
    random, found = np.random.default_rng(0), []
    for truth in map(catalog.truth, range(len(catalog))):
        kept = random.random(len(truth.labels)) < [share_of.get(catalog.classes[x - 1], 0.9) for x in truth.labels]
        found.append(Found(truth.boxes[kept], np.ones(kept.sum()), truth.labels[kept]))
    return Evaluation.of(catalog, found, Settings())


@pytest.mark.parametrize(
    ("maps", "losses", "says"),
    [
        ([0.1, 0.2, 0.25, 0.3, 0.33, 0.35], [9, 8, 7, 6, 5, 4], "rose by 0.05 after epoch 3. To train it further"),
        ([0.1, 0.3, 0.35, 0.33, 0.31, 0.3], [9, 5, 4, 5, 6, 7], "from 4.00 in epoch 2 to 7.00"),
        ([0.1, 0.3, 0.35, 0.35, 0.355, 0.35], [9, 5, 4, 4, 4, 4.1], "levelled off"),
        ([0.5, 0.49, 0.5, 0.5], [9, 7, 6, 5], "levelled off"),
        ([0.1, 0.3, 0], [9, 5, 400], "lower --learning-rate"),
    ],
)
def test_the_advice_follows_the_curves(aquarium, maps, losses, says):
    rows = [{"epoch": epoch, "mAP": x, "val_loss": loss} for epoch, (x, loss) in enumerate(zip(maps, losses))]
    (sentence,) = advice(finding(aquarium.split("val"), {}), Training(rows, aquarium.split("train"), Settings()))
    assert says in sentence


def test_the_advice_names_a_small_set_and_the_cause_of_the_weakest_class(aquarium):
    val, train = aquarium.split("val"), Training([], aquarium.split("train"), Settings(image_size=640))
    boxes = sum(train.images.classes[label - 1] == "puffin" for label in train.images.labels)
    assert f"label more images of it than the {boxes} boxes" in advice(finding(val, {"puffin": 0.2}), train)[0]
    without_sharks = val.with_boxes(val.labels != val.classes.index("shark") + 1)
    assert "too few validation boxes to be scored: shark (0)" in advice(finding(without_sharks, {}), train)[-1]
    assert "mAP is near 0" in advice(finding(val, dict.fromkeys(val.classes, 0)))[0]
    assert "(10) are too few" in " ".join(advice(finding(val.with_images(np.arange(10)), {})))


def test_a_class_with_a_high_ap50_and_a_low_ap_has_loose_boxes(aquarium):
    val, found = aquarium.split("val"), []
    for truth in map(val.truth, range(len(val))):
        boxes, is_shark = truth.boxes.copy(), truth.labels == val.classes.index("shark") + 1
        boxes[is_shark, 2] -= 0.42 * (boxes[is_shark, 2] - boxes[is_shark, 0])
        found.append(Found(boxes, np.ones(len(boxes)), truth.labels))
    sentence = advice(Evaluation.of(val, found, Settings()))[0]
    assert "shark" in sentence and "loose" in sentence and "label more" not in sentence


def test_the_worst_images_are_not_all_of_one_class_or_one_scene(aquarium):
    val = aquarium.split("val")
    only_fish = np.array([{val.classes[x - 1] for x in val.truth(at).labels} == {"fish"} for at in range(len(val))])
    val = replace(val, group_keys=only_fish.astype(int))
    evaluation = finding(val, dict.fromkeys(val.classes, 0.6) | {"fish": 0})
    _, worst = _best_and_worst(evaluation)
    assert only_fish.sum() > 6 and only_fish[worst].sum() <= 1 and evaluation.diagnosis.image_f1[worst[0]] == 0
    assert len({label for image in worst for label in val.truth(image).labels}) >= 6
