"""The contents of a checkpoint, and helpers to write one. docs/output-files.md lists the keys."""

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
from ssd.model.network import SSD, head_fits_weights
from ssd.optim.groups import tencent_trick
from ssd.runtime.runtime import network_init_lock
from ssd.spec import ModelSpec
from ssd.storage.migrations import FORMAT_VERSION
from ssd.storage.origin import Origin, from_metadata

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class Progress:
    """How far a training run has come, and its best evaluation so far."""

    epoch: int = 0  # completed epochs
    iteration: int = 0  # completed steps
    position: int = 0  # images already seen in the current epoch, over all ranks
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    class_thresholds: dict[str, float] = field(default_factory=dict)  # each class's score threshold, from the same
    best_value: float | None = None
    best_epoch: int | None = None
    evaluations_since_best: int = 0
    seconds: float = 0.0  # how much of --time is used up
    time_plan: list[tuple[int, int]] = field(default_factory=list)  # as train/run_length.py describes it
    extended_at: int | None = None  # the epoch at which a finished run was extended

    def describe(self) -> str:
        """Return a phrase such as "after epoch 3, at step 400".

        Epochs count from 0, as in the log and in the names of the epoch_N.pt files.
        """
        where = f"in epoch {self.epoch}" if self.position or not self.epoch else f"after epoch {self.epoch - 1}"
        return f"{where}, at step {self.iteration}"

    @property
    def is_at_best(self) -> bool:
        """Whether no step has been taken since the best evaluation."""
        return self.best_epoch == self.epoch - 1 and not self.position

    def without_best(self) -> "Progress":
        """Return a copy that has forgotten the best evaluation."""
        return replace(self, best_value=None, best_epoch=None, evaluations_since_best=0)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read and validated. `read_checkpoint` makes one."""

    source: str  # the path or URL, without credentials
    spec: ModelSpec
    weights: dict[str, Tensor]
    progress: Progress
    settings: dict[str, Any]  # the run's settings, migrated to the current schema; empty for other projects' files
    content: dict[str, Any]  # all the keys of the file
    kept: tuple[KeptDetector, ...] = ()  # the detectors of --keep-classes, which `spec` and `weights` leave out

    @property
    def is_ours(self) -> bool:
        """Whether this project wrote the file, as opposed to NVIDIA's or YOLOX's trainer, say."""
        return "format_version" in self.content

    @property
    def ema_weights(self) -> dict[str, Tensor] | None:
        """The exponential moving average (EMA) of the weights, if the run kept one."""
        return self.content.get("ema") if self.is_ours else None

    @property
    def is_export(self) -> bool:
        """Whether the file is a weights export, which has no training state."""
        return "origin" in self.content

    @property
    def origin(self) -> Origin:
        """The facts about the training run that evaluation and prediction need."""
        if self.is_export:
            return from_metadata(self.content["origin"], self.source)
        split = None
        if stored := self.content.get("split"):
            split = replace(SplitRecord.from_json(stored), trained=self.content["trained_images"].numpy())
        labels = self.content.get("run", {}).get("labels")
        return Origin(self.settings, self.progress.metrics, labels, split, (), self.progress.class_thresholds)

    def describe(self) -> str:
        """Return one line for the log, with the source, the network, the progress and the mAP."""
        figures = [f"mAP {map_text(self.progress.metrics)}"] if "mAP" in self.progress.metrics else []
        progress = [self.progress.describe()] if self.progress.iteration else []
        kept_count = sum(len(detector.thresholds) for detector in self.kept)
        kept = [f"{kept_count} kept classes"] if kept_count else []
        return f"{self.source}: {', '.join([self.spec.describe(), *kept, *progress, *figures])}"

    def network(self, use_ema: bool = True, **changes: Any) -> SSD:
        """Build the network in eval mode, with the EMA weights if there are any and `use_ema` is set.

        `changes` override fields of the `ModelSpec`. torch's random state is left as it was.
        """
        with network_init_lock, torch.random.fork_rng(devices=[]):
            network = SSD(replace(self.spec, **changes))
            network.load_weights((use_ema and self.ema_weights) or self.weights, self.source)
            return JoinedSSD(network, self.kept).eval() if self.kept else network.eval()

    def optimizer_moments(self) -> dict[str, dict[str, Any]]:
        """Return the optimizer's state by parameter name, or an empty dict if the file has none."""
        stored = self.content.get("optimizer")
        if not isinstance(stored, Mapping) or not stored.get("state"):
            return {}
        names = self.content.get("optimizer_parameters") or nvidia_parameter_order(self.weights)
        indices = [index for group in stored["param_groups"] for index in group["params"]]
        moments = {name: stored["state"][index] for name, index in zip(names, indices) if index in stored["state"]}
        group = stored["param_groups"][0]
        if "step" in group:  # APEX's Adam counts steps by group, torch's by parameter
            moments = {name: {"step": torch.tensor(float(group["step"]))} | state for name, state in moments.items()}
        shapes_match = all(
            not isinstance(value, Tensor) or not value.dim() or value.shape == self.weights[name].shape
            for name, state in moments.items()
            for value in state.values()
        )
        if len(indices) != len(names) or not shapes_match:
            raise UserError(f"The optimizer in {self.source} does not fit its weights. Use --load-from instead.")
        return moments


def nvidia_parameter_order(weights: Mapping[str, Tensor]) -> list[str]:
    """Return the parameters' names in the order of NVIDIA's optimizer.

    That optimizer has two groups: first the parameters without weight decay, then the rest.
    """
    names = [name for name in weights if not name.endswith(_BUFFERS)]
    return sorted(names, key=lambda name: not tencent_trick(name, weights[name]))


def describe_model(spec: ModelSpec, progress: Progress) -> dict[str, Any]:
    """Return the keys that make a checkpoint self-describing: its format version, model spec and progress."""
    rest = asdict(progress)
    return {
        "format_version": FORMAT_VERSION,
        "spec": TypeAdapter(ModelSpec).dump_python(spec, mode="json"),
        "epoch": rest.pop("epoch"),
        "iteration": rest.pop("iteration"),
        "progress": rest,
    }


def kept_as_keys(kept: Sequence[KeptDetector]) -> dict[str, Any]:
    """Return the checkpoint's keys for the detectors of --keep-classes. Detector N's weights start with `kept.N.`."""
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


def kept_from_keys(content: Mapping[str, Any]) -> tuple[KeptDetector, ...]:
    """Read the detectors that `kept_as_keys` stored.

    Malformed content raises a ValueError, TypeError, KeyError or AttributeError.
    """
    kept = []
    for number, described in enumerate(content.get("kept", ())):
        prefix = f"kept.{number}."
        spec = TypeAdapter(ModelSpec).validate_python(described["spec"])
        stored = content["kept_weights"]
        weights = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
        thresholds = {name: float(value) for name, value in described["thresholds"].items()}
        if not (head_fits_weights(weights, spec) and thresholds.keys() <= set(spec.classes)):
            raise ValueError("a kept detector does not fit its description")
        kept.append(KeptDetector(spec, weights, thresholds))
    return tuple(kept)


def checkpoint_bytes(content: Mapping[str, Any]) -> memoryview:
    """Return the bytes that `torch.save` would write for `content`.

    The caller writes the file, because torch's own writer turns a full disk into an error that names neither the file
    nor the cause.
    """
    buffer = io.BytesIO()
    torch.save(dict(content), buffer)
    return buffer.getbuffer()
