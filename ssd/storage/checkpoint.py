"""What a checkpoint holds. docs/output-files.md has the keys."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from ssd.console import map_text
from ssd.data.splits.record import SplitRecord
from ssd.errors import UserError
from ssd.model.joined import JoinedSSD, KeptDetector
from ssd.model.network import SSD, may_fit
from ssd.optim.groups import tencent_trick
from ssd.runtime.runtime import building_a_network
from ssd.spec import ModelSpec
from ssd.storage.migrations import FORMAT_VERSION
from ssd.storage.origin import Origin, from_metadata

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class Progress:
    """How far a run has come."""

    epoch: int = 0  # epochs done
    iteration: int = 0  # steps done
    position: int = 0  # images done of the next epoch, over all ranks
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    class_thresholds: dict[str, float] = field(default_factory=dict)  # likewise
    best_value: float | None = None
    best_epoch: int | None = None
    evaluations_since_best: int = 0
    seconds: float = 0.0  # of --time that are used up
    time_plan: list[tuple[int, int]] = field(default_factory=list)  # as train/run_length.py describes it
    extended_at: int | None = None  # the epoch at which a finished run went on

    def describe(self) -> str:
        """Epochs count from 0, as in the log and in the names of the epoch_N.pt files."""
        where = f"in epoch {self.epoch}" if self.position or not self.epoch else f"after epoch {self.epoch - 1}"
        return f"{where}, at step {self.iteration}"

    @property
    def is_at_best(self) -> bool:
        """Whether no step has been taken since the best evaluation."""
        return self.best_epoch == self.epoch - 1 and not self.position

    def without_best(self) -> "Progress":
        return replace(self, best_value=None, best_epoch=None, evaluations_since_best=0)


@dataclass(frozen=True)
class Checkpoint:
    source: str
    spec: ModelSpec
    weights: dict[str, Tensor]
    progress: Progress
    settings: dict[str, Any]  # the run's, migrated to today's schema; NVIDIA's files have none
    content: dict[str, Any]  # the file as it is
    kept: tuple[KeptDetector, ...] = ()  # `spec` and `weights` are those of the trained network alone

    @property
    def is_ours(self) -> bool:
        return "format_version" in self.content

    @property
    def ema_weights(self) -> dict[str, Tensor] | None:
        return self.content.get("ema") if self.is_ours else None

    @property
    def is_export(self) -> bool:
        return "origin" in self.content

    @property
    def origin(self) -> Origin:
        if self.is_export:
            return from_metadata(self.content["origin"], self.source)
        split = None
        if stored := self.content.get("split"):
            split = replace(SplitRecord.from_json(stored), trained=self.content["trained_images"].numpy())
        labels = self.content.get("run", {}).get("labels")
        return Origin(self.settings, self.progress.metrics, labels, split, (), self.progress.class_thresholds)

    def describe(self) -> str:
        figures = [f"mAP {map_text(self.progress.metrics)}"] if "mAP" in self.progress.metrics else []
        progress = [self.progress.describe()] if self.progress.iteration else []
        kept = [f"{count} kept classes"] if (count := sum(len(detector.thresholds) for detector in self.kept)) else []
        return f"{self.source}: {', '.join([self.spec.describe(), *kept, *progress, *figures])}"

    def network(self, use_ema: bool = True, **changes: Any) -> SSD:
        with building_a_network, torch.random.fork_rng(devices=[]):
            network = SSD(replace(self.spec, **changes))
            network.load_weights((use_ema and self.ema_weights) or self.weights, self.source)
            return JoinedSSD(network, self.kept).eval() if self.kept else network.eval()

    def optimizer_moments(self) -> dict[str, dict[str, Any]]:
        """The optimizer's state by parameter name."""
        stored = self.content.get("optimizer")
        if not isinstance(stored, Mapping) or not stored.get("state"):
            return {}
        names = self.content.get("optimizer_parameters") or nvidia_parameter_order(self.weights)
        numbers = [number for group in stored["param_groups"] for number in group["params"]]
        moments = {name: stored["state"][number] for name, number in zip(names, numbers) if number in stored["state"]}
        group = stored["param_groups"][0]
        if "step" in group:  # APEX's Adam counts steps by group, torch's by parameter
            moments = {name: {"step": torch.tensor(float(group["step"]))} | state for name, state in moments.items()}
        fits = all(
            not isinstance(value, Tensor) or not value.dim() or value.shape == self.weights[name].shape
            for name, state in moments.items()
            for value in state.values()
        )
        if len(numbers) != len(names) or not fits:
            raise UserError(f"The optimizer in {self.source} does not fit its weights. Use --load-from instead.")
        return moments


def nvidia_parameter_order(weights: Mapping[str, Tensor]) -> list[str]:
    """NVIDIA's optimizer has two groups: the parameters without weight decay, then the rest."""
    names = [name for name in weights if not name.endswith(_BUFFERS)]
    return sorted(names, key=lambda name: not tencent_trick(name, weights[name]))


def describe_model(spec: ModelSpec, progress: Progress) -> dict[str, Any]:
    """The keys that make a checkpoint self-describing."""
    rest = asdict(progress)
    return {
        "format_version": FORMAT_VERSION,
        "spec": TypeAdapter(ModelSpec).dump_python(spec, mode="json"),
        "epoch": rest.pop("epoch"),
        "iteration": rest.pop("iteration"),
        "progress": rest,
    }


def kept_as_keys(kept: Sequence[KeptDetector]) -> dict[str, Any]:
    """Return the checkpoint's keys for the kept detectors. The weights of number N are named `kept.N.` and so on."""
    described = [
        {
            "spec": TypeAdapter(ModelSpec).dump_python(detector.spec, mode="json"),
            "thresholds": dict(detector.thresholds),
        }
        for detector in kept
    ]
    weights = {
        f"kept.{number}.{name}": tensor
        for number, detector in enumerate(kept)
        for name, tensor in detector.weights.items()
    }
    return {"kept": described, "kept_weights": weights} if kept else {}


def kept_in(content: Mapping[str, Any]) -> tuple[KeptDetector, ...]:
    """Undo `kept_as_keys`. What is malformed raises a ValueError, TypeError, KeyError or AttributeError."""
    kept = []
    for number, described in enumerate(content.get("kept", ())):
        prefix, spec = f"kept.{number}.", TypeAdapter(ModelSpec).validate_python(described["spec"])
        stored = content["kept_weights"]
        weights = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
        thresholds = {name: float(value) for name, value in described["thresholds"].items()}
        if not (may_fit(weights, spec) and thresholds.keys() <= set(spec.classes)):
            raise ValueError("a kept detector does not fit its description")
        kept.append(KeptDetector(spec, weights, thresholds))
    return tuple(kept)


def serialised(content: Mapping[str, Any]) -> memoryview:
    """In memory, because torch's own writer turns a full disk into an error that names neither file nor cause."""
    buffer = io.BytesIO()
    torch.save(dict(content), buffer)
    return buffer.getbuffer()
