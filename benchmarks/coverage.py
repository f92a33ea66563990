"""Measure how often the 95% interval of mAP holds the true value: python -m benchmarks.coverage [--evaluation FOLDER].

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

from ssd.boxes import Found, GroundTruth, area
from ssd.evaluate.diagnosis import diagnose
from ssd.evaluate.metrics import score
from ssd.evaluate.uncertainty import SEED_NOISE, Uncertainty, Z, bootstrap_map, lead_needed, weighted_map

MAX_DETECTIONS = 100
Scored = tuple[GroundTruth, Found]  # one image's ground truth and detections


def simulated_images(count: int, classes: int, blur: float, seed: int = 0, false_positives: int = 10) -> list[Scored]:
    """Return the ground truth and a simulated detector's output for `count` images. Boxes are xyxy in pixels.

    Like real images, each has a dominant class and its own difficulty, and some classes are rare. `blur` scales the
    noise on the detected corners, in pixels. Another `seed` gives an equally good detector on the same images.
    """
    scene_rng = np.random.default_rng(classes)
    detector_rng = np.random.default_rng([seed, 1])
    images = []
    shares = 1 / np.arange(1, classes + 1)
    for _ in range(count):
        objects = scene_rng.geometric(0.25) - 1
        labels = scene_rng.choice(classes, objects + 1, p=shares / shares.sum()) + 1
        labels = np.where(scene_rng.random(objects) < 0.7, labels[0], labels[1:])
        corners = scene_rng.uniform(0, 300, (objects + false_positives, 2))
        boxes = np.hstack([corners, corners + scene_rng.uniform(40, 60, corners.shape)])
        all_false = np.zeros(objects, bool)
        truth = GroundTruth(boxes[:objects], labels, all_false, area(boxes[:objects]), all_false)

        errors = (
            blur * scene_rng.lognormal(0, 0.4) * (1.5 - 1 / labels[:, None]) * detector_rng.normal(size=(objects, 4))
        )
        hit_scores = 0.9 - np.abs(errors).mean(axis=1) / 20 + detector_rng.normal(0, 0.15, objects)
        scores = np.append(hit_scores, detector_rng.beta(1, 6, false_positives))
        found_labels = np.append(labels, detector_rng.choice(classes, false_positives) + 1)
        found = Found(boxes + np.pad(errors, ((0, false_positives), (0, 0))), scores, found_labels)
        images.append((truth, found.rows(np.argsort(-scores))))
    return images


def evaluated_images(folder: Path) -> list[Scored]:
    """Read the ground truth and the detections of each image of an evaluation's output folder."""
    from ssd.data.datasets import read_request
    from ssd.storage.summary import read_run

    settings = read_run(str(folder)).settings
    catalog = read_request(settings, settings.data_paths).read((settings.split,)).split(settings.split)
    rows = defaultdict(list)
    for item in json.loads((folder / "detections.json").read_text()):
        x, y, width, height = item["bbox"]
        label = catalog.category_ids.index(item["category_id"]) + 1
        rows[item["image_id"]].append([x, y, x + width, y + height, item["score"], label])
    images = []
    for image in range(len(catalog)):
        table = np.reshape(rows[catalog.image_id(image)], (-1, 6))
        images.append((catalog.truth(image), Found(table[:, :4], table[:, 4], table[:, 5].astype(int))))
    return images


def true_map(population: list[Scored]) -> float:
    """Return the mAP of the whole population."""
    truth, found = zip(*population)
    classes = max(image.labels.max(initial=0) for image in truth)
    return score(truth, found, list(map(str, range(classes))), cap=MAX_DETECTIONS).figures["mAP"]


def trials_on(population: list[Scored], images: int, trials: int) -> list[tuple[float, Uncertainty]]:
    """Draw `trials` samples of `images` images with replacement, and return each one's mAP and bootstrap interval.

    The same arguments draw the same indices from any population of the same length, so trials can be paired.
    """
    rng = np.random.default_rng(images)
    numbers = np.arange(images)
    results = []
    for _ in range(trials):
        truth, found = zip(*(population[index] for index in rng.integers(len(population), size=images)))
        value = float(weighted_map(truth, found, MAX_DETECTIONS, np.ones((images, 1), np.uint8))[0])
        results.append((value, bootstrap_map(value, truth, found, MAX_DETECTIONS, numbers, numbers)))
    return results


def false_winner_rate(one: list[tuple[float, Uncertainty]], other: list[tuple[float, Uncertainty]]) -> float:
    """Return the share of paired trials in which --mode compare would prefer one of two equally good detectors."""
    seed_margin = Z * math.sqrt(2) * SEED_NOISE
    wins = 0
    for (value, own), (rival_value, rival) in zip(one, other):
        needed = lead_needed(own.resamples, rival.resamples, own.units)
        wins += needed is not None and abs(value - rival_value) > math.hypot(needed, seed_margin)
    return wins / len(one)


def report(name: str, population: list[Scored], rival: list[Scored], sizes: list[int], count: int) -> None:
    """Print the interval's coverage and width over `count` trials at each sample size, and any false winners."""
    value = true_map(population)
    for images in sizes:
        trials = trials_on(population, images, count)
        low, high = np.transpose([uncertainty.interval for _, uncertainty in trials])
        covered = np.mean((low <= value) & (value <= high))
        width = np.mean(high - low)
        wins = f", {false_winner_rate(trials, trials_on(rival, images, count)):.1%} false winners" if rival else ""
        print(f"{name}, mAP {value:.2f}, {images} images: {covered:.1%} covered, {width:.2f} wide{wins}", flush=True)


def report_cost(images: int) -> None:
    """Print the CPU time of scoring and of the interval, with as many classes and detections per image as on COCO.

    A whole evaluation also decodes the images and runs the network.
    """
    truth, found = zip(*simulated_images(images, classes=80, blur=5, false_positives=197))
    began = time.process_time()
    value = true_map(list(zip(truth, found)))
    diagnose(truth, found, 80)
    scored = time.process_time()
    bootstrap_map(value, truth, found, MAX_DETECTIONS, np.arange(images), np.arange(images))
    print(
        f"{images} images: scoring takes {scored - began:.2f} s, and the interval {time.process_time() - scored:.2f} s"
    )


def main() -> None:
    """Report on an evaluation's folder, or on three simulated detectors."""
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
