"""How often the 95% interval of mAP holds the true value: python -m benchmarks.coverage [--evaluation FOLDER].

Small sets are drawn from a population of images whose mAP is known. The population is a simulated detector's, or the
images and detections of a folder that --mode evaluation wrote.
"""

import argparse
import json
import math
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from ssd.boxes import Found, Truth, area
from ssd.evaluate.diagnosis import diagnose
from ssd.evaluate.metrics import score
from ssd.evaluate.uncertainty import SEED_NOISE, Uncertainty, Z, lead_needed, uncertainty_of, weighted_map

CAP = 100
Scored = tuple[Truth, Found]


def simulated_images(count: int, classes: int, blur: float, seed: int = 0, false_finds: int = 10) -> list[Scored]:
    """Like real ones, each has a class that prevails and a difficulty of its own, and some classes are rare.

    The `seed` is the detector's: another gives an equally good one on the same images.
    """
    scene, detector, images = np.random.default_rng(classes), np.random.default_rng([seed, 1]), []
    shares = 1 / np.arange(1, classes + 1)
    for _ in range(count):
        objects = scene.geometric(0.25) - 1
        labels = scene.choice(classes, objects + 1, p=shares / shares.sum()) + 1
        labels = np.where(scene.random(objects) < 0.7, labels[0], labels[1:])
        corners = scene.uniform(0, 300, (objects + false_finds, 2))
        boxes, nothing = np.hstack([corners, corners + scene.uniform(40, 60, corners.shape)]), np.zeros(objects, bool)
        truth = Truth(boxes[:objects], labels, nothing, area(boxes[:objects]), nothing)

        errors = blur * scene.lognormal(0, 0.4) * (1.5 - 1 / labels[:, None]) * detector.normal(size=(objects, 4))
        hit_scores = 0.9 - np.abs(errors).mean(axis=1) / 20 + detector.normal(0, 0.15, objects)
        scores = np.append(hit_scores, detector.beta(1, 6, false_finds))
        found_labels = np.append(labels, detector.choice(classes, false_finds) + 1)
        found = Found(boxes + np.pad(errors, ((0, false_finds), (0, 0))), scores, found_labels)
        images.append((truth, found.rows(np.argsort(-scores))))
    return images


def evaluated_images(folder: Path) -> list[Scored]:
    from ssd.data.datasets import reading_of
    from ssd.storage.summary import read_run

    settings = read_run(str(folder)).settings
    catalog = reading_of(settings, settings.data_paths).read().split(settings.split)
    rows = defaultdict(list)
    for item in json.loads((folder / "detections.json").read_text()):
        x, y, width, height = item["bbox"]
        label = catalog.category_ids.index(item["category_id"]) + 1
        rows[item["image_id"]].append([x, y, x + width, y + height, item["score"], label])
    tables = (np.reshape(rows[catalog.image_id(image)], (-1, 6)) for image in range(len(catalog)))
    return [(catalog.truth(image), Found(t[:, :4], t[:, 4], t[:, 5].astype(int))) for image, t in enumerate(tables)]


def true_map(population: list[Scored]) -> float:
    truth, found = zip(*population)
    classes = max(image.labels.max(initial=0) for image in truth)
    return score(truth, found, list(map(str, range(classes))), cap=CAP).figures["mAP"]


def trials_on(population: list[Scored], images: int, trials: int) -> list[tuple[float, Uncertainty]]:
    """The same arguments draw the same places of any population."""
    random, numbers, results = np.random.default_rng(images), np.arange(images), []
    for _ in range(trials):
        truth, found = zip(*(population[at] for at in random.integers(len(population), size=images)))
        value = float(weighted_map(truth, found, CAP, np.ones((images, 1), np.uint8))[0])
        results.append((value, uncertainty_of(value, truth, found, CAP, numbers, numbers)))
    return results


def false_winners(one: list[tuple[float, Uncertainty]], other: list[tuple[float, Uncertainty]]) -> float:
    """The share of trials in which compare would prefer one of two equally good detectors."""
    seeds, wins = Z * math.sqrt(2) * SEED_NOISE, 0
    for (value, own), (rival_value, rival) in zip(one, other):
        needed = lead_needed(own.resamples, rival.resamples, own.units)
        wins += needed is not None and abs(value - rival_value) > math.hypot(needed, seeds)
    return wins / len(one)


def report(name: str, population: list[Scored], rival: list[Scored], sizes: list[int], count: int) -> None:
    value = true_map(population)
    for images in sizes:
        trials = trials_on(population, images, count)
        low, high = np.transpose([uncertainty.interval for _, uncertainty in trials])
        covered, width = np.mean((low <= value) & (value <= high)), np.mean(high - low)
        wins = f", {false_winners(trials, trials_on(rival, images, count)):.1%} false winners" if rival else ""
        print(f"{name}, mAP {value:.2f}, {images} images: {covered:.1%} covered, {width:.2f} wide{wins}", flush=True)


def report_cost(images: int) -> None:
    """With COCO's classes and detections an image. A whole evaluation also decodes the images and runs the network."""
    truth, found = zip(*simulated_images(images, classes=80, blur=5, false_finds=197))
    began = time.process_time()
    value = true_map(list(zip(truth, found)))
    diagnose(truth, found, 80)
    scored = time.process_time()
    uncertainty_of(value, truth, found, CAP, np.arange(images), np.arange(images))
    print(
        f"{images} images: scoring takes {scored - began:.2f} s, and the interval {time.process_time() - scored:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluation", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[12, 40, 120])
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()
    if folder := arguments.evaluation:
        report(str(folder), evaluated_images(folder), [], arguments.images, arguments.trials)
        return
    for classes, blur in ((1, 3), (7, 5), (30, 4)):
        population, rival = (simulated_images(3000, classes, blur, seed) for seed in (0, 1))
        report(f"{classes} classes", population, rival, arguments.images, arguments.trials)
    report_cost(1000)


if __name__ == "__main__":
    main()
