"""The child process in which the self-test tries one code path. Its arguments are a trial's name and JSON settings.

It compares the path with the plain eager one, on a small network and synthetic images, and prints one line.
"""

import copy
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ssd.data.labels.reading import LabelSource, read_dataset
from ssd.data.loading.loader import Batch
from ssd.data.loading.pixels import render
from ssd.data.loading.plan import BatchSharding, training_plans
from ssd.data.loading.setup import augmentation_of
from ssd.data.synthetic import DEMO_CLASSES, paint_shapes, write_coco
from ssd.errors import UserError, brief
from ssd.model.network import SSD
from ssd.optim.schedules import StepValues
from ssd.predict.torch_model import TorchModel
from ssd.runtime.cuda_graphs import require_close
from ssd.runtime.ranks import Placement, Ranks
from ssd.runtime.runtime import Runtime, start_runtime
from ssd.settings.resolution import resolve
from ssd.settings.schema import Settings
from ssd.train.eager_runner import Objective
from ssd.train.network_setup import new_network
from ssd.train.run_plan import spec_of
from ssd.train.runner_checks import check_objective
from ssd.train.step import Step
from ssd.train.step_setup import make_criterion, make_step

SMALL_RUN = {"recipe": "finetune", "backbone": "resnet18", "image_size": 128, "batch_size": 8, "seed": 1}
STEP_VALUES = StepValues(lr=1e-3, weight_decay=0.05, bn_momentum=0.1, ema_decay=0.9)
TIMED_SECONDS = 1.0
LEARNING_STEPS = 5
MAX_STEPS = 25  # more than LEARNING_STEPS, because fp16 skips the first steps while its loss scale settles


class Trials:
    """The trials, which share one network and one batch of synthetic images.

    Each public method returns a line about its speed, or raises a RuntimeError that says what is wrong.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.ranks = Ranks(Placement())
        self.runtime = start_runtime(settings, self.ranks)
        self.network = new_network(settings, spec_of(settings, DEMO_CLASSES), settings.seed)
        with tempfile.TemporaryDirectory() as scratch:
            write_coco(Path(scratch), paint_shapes, DEMO_CLASSES, settings.batch_size, 1)
            catalog = read_dataset(LabelSource(scratch)).split("train")
            augmentation = augmentation_of(settings, self.network.spec)
            plan = next(training_plans(catalog, augmentation, 0, BatchSharding(settings.batch_size)))
            job = Runtime(self.runtime.device).job(catalog, self.network.spec, settings.batch_size)
            self.batch = Batch(plan, render(job, plan)[0])

    def _measure_speed(self, work: Callable[[], object]) -> str:
        """Repeat `work` on the batch for TIMED_SECONDS, and return the throughput as text."""
        began = time.perf_counter()
        calls = 0
        while time.perf_counter() - began < TIMED_SECONDS:
            work()
            calls += 1
        self.runtime.synchronize()
        return f"{calls * len(self.batch.plan) / (time.perf_counter() - began):,.0f} images/s"

    def _new_step(self) -> Step:
        return make_step(self.settings, copy.deepcopy(self.network), self.runtime, self.ranks, 0)

    def _check_learning(self, step: Step) -> str:
        """Check that the loss falls over a few steps on one batch, and return the step's throughput as text."""
        batches = itertools.repeat(self.batch)
        losses: list[float] = []
        while len(losses) - step.state.skipped_steps < LEARNING_STEPS:
            if len(losses) == MAX_STEPS:
                raise RuntimeError("its gradients are not finite")
            losses.append(float(step(batches, STEP_VALUES).total))
        if not losses[-1] < losses[0]:
            raise RuntimeError(f"the loss does not fall: {losses[0]:.3f}, then {losses[-1]:.3f}")
        return self._measure_speed(lambda: step(batches, STEP_VALUES))

    def precision(self) -> str:
        """Check the eager step in the chosen precision: fp32 against the CPU's fp32, and any other against fp32."""
        step = self._new_step()
        criterion = make_criterion(self.settings)
        objective = Objective(step.state.network, self.runtime, criterion)
        if self.runtime.precision != "fp32":
            in_fp32 = Objective(step.state.network, replace(self.runtime, precision="fp32"), criterion)
            check_objective(step.state, objective, in_fp32, self.batch)
        else:
            on_cpu = Objective(self.network, Runtime(torch.device("cpu")), criterion)
            expected = on_cpu(self.batch.images.cpu(), on_cpu.match(self.batch.plan)).total
            loss = objective(self.batch.images, objective.match(self.batch.plan)).total
            require_close("loss", loss.cpu(), expected, 0.02)
        return f"{self._check_learning(step)} in the eager step"

    def step(self) -> str:
        """Check the configured step (CUDA graph, compiled or sparse heads) against the eager one, and that it learns.

        `Step.prepare` runs the start-up checks, which compare a graph's whole step with the eager one.
        """
        step = self._new_step()
        runner = step.prepare([self.batch], STEP_VALUES)
        plain = Objective(step.state.network, self.runtime, make_criterion(self.settings))
        check_objective(step.state, runner.objective, plain, self.batch)
        return f"{self._check_learning(step)} ({runner.name}, {self.runtime.precision})"

    def default_training(self) -> str:
        """Train as the default recipe does on this device, and then run the EMA network as a validation would."""
        step = self._new_step()
        runner = step.prepare([self.batch], STEP_VALUES)
        if step.fallbacks:
            raise RuntimeError(step.fallbacks[0])
        speed = self._check_learning(step)
        assert step.state.ema
        TorchModel(step.state.ema.network, self.runtime).find(self.batch.images)
        return f"{speed} ({self.settings.backbone} with mosaic and EMA; {runner.name}, {self.runtime.precision})"

    def inference(self) -> str:
        """Check the outputs of the inference path against the plain network's, and time it with NMS."""
        images = self.batch.images
        network = SSD(self.network.spec)
        self.runtime.place(network)
        with torch.no_grad():
            for _ in range(30):  # gather BatchNorm statistics, without which fp16 overflows
                network(images[:2])
            expected = network.eval()(images)
        model = TorchModel(network, self.runtime, cuda_graph=self.settings.cuda_graph)
        outputs = model.run(images)
        for got, plain in zip(outputs, expected):
            require_close("outputs", got, plain, 0.05)
        speed = self._measure_speed(lambda: model.find(images))
        return f"{speed} with NMS ({model.summary()['runner']}, {self.runtime.precision})"


if __name__ == "__main__":
    try:
        trials = Trials(resolve(SMALL_RUN | json.loads(sys.argv[2])))
        print(getattr(trials, sys.argv[1])())
    except (RuntimeError, UserError) as error:
        print(brief(error))
        sys.exit(1)
