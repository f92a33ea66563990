"""How often the 95% interval of mAP holds the true value: python -m benchmarks.coverage [--evaluation FOLDER].

Small sets are drawn from a population of images whose mAP is known. The population is a simulated detector's, or the
images and detections of a folder that --mode evaluation wrote.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from ssd.boxes import Found, Truth, area
from ssd.evaluation.coco import score
from ssd.evaluation.uncertainty import uncertainty_of, weighted_map

CAP = 100
Scored = tuple[Truth, Found]


def simulated_image(random: np.random.Generator, classes: int, blur: float) -> Scored:
    """Like a real one, it has a class that prevails and a difficulty of its own. Some classes are rare."""
    shares, count = 1 / np.arange(1, classes + 1), random.geometric(0.25) - 1
    labels = random.choice(classes, count + 1, p=shares / shares.sum()) + 1
    labels = np.where(random.random(count) < 0.7, labels[0], labels[1:])
    corners = random.uniform(0, 300, (count + 10, 2))
    boxes = np.hstack([corners, corners + random.uniform(40, 60, corners.shape)])
    errors = blur * random.lognormal(0, 0.4) * (1.5 - 1 / labels[:, None]) * random.normal(size=(count, 4))
    hit_scores = 0.9 - np.abs(errors).mean(axis=1) / 20 + random.normal(0, 0.15, count)
    scores = np.append(hit_scores, random.beta(1, 6, 10))
    found = Found(boxes + np.pad(errors, ((0, 10), (0, 0))), scores, np.append(labels, random.choice(classes, 10) + 1))
    nothing = np.zeros(count, bool)
    return Truth(boxes[:count], labels, nothing, area(boxes[:count]), nothing), found.rows(np.argsort(-scores))


def evaluated_images(folder: Path) -> list[Scored]:
    from ssd.engine.datasets.catalogs import reading_of
    from ssd.engine.reports.run_record import read_run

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


def intervals(population: list[Scored], images: int, trials: int) -> np.ndarray:
    random, results = np.random.default_rng(images), []
    for _ in range(trials):
        truth, found = zip(*(population[at] for at in random.integers(len(population), size=images)))
        value = float(weighted_map(truth, found, CAP, np.ones((images, 1), np.uint8))[0])
        results.append(uncertainty_of(value, truth, found, CAP, np.arange(images), np.arange(images)).interval)
    return np.array(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluation", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[12, 40, 150])
    parser.add_argument("--trials", type=int, default=300)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    if arguments.evaluation:
        populations = {str(arguments.evaluation): evaluated_images(arguments.evaluation)}
    else:
        populations = {
            f"{classes} classes": [simulated_image(random, classes, blur) for _ in range(4000)]
            for classes, blur in ((1, 3), (7, 5), (30, 4))
        }
    for name, population in populations.items():
        value = true_map(population)
        for images in arguments.images:
            low, high = intervals(population, images, arguments.trials).T
            covered, width = np.mean((low <= value) & (value <= high)), np.mean(high - low)
            print(f"{name}, mAP {value:.2f}, {images} images: {covered:.1%} covered, {width:.2f} wide", flush=True)


if __name__ == "__main__":
    main()
