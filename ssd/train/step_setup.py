"""Building the training step and its schedules from the settings: parameter groups, optimizer and speed-ups."""

import logging

import torch

from ssd.data.loading.plan import BatchSharding
from ssd.errors import UserError
from ssd.model.folding import frozen_copy
from ssd.model.losses import Criterion
from ssd.model.network import SSD
from ssd.optim import muon
from ssd.optim.groups import Group, Part, Rule, freeze, parameter_groups
from ssd.optim.optimizers import MUON_PART, Ema, make_optimizer
from ssd.optim.schedules import RateSchedule, Schedules
from ssd.runtime.device import has_native_bf16
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime
from ssd.settings.schema import LossSettings, StepSettings
from ssd.train.eager_runner import Parallelism
from ssd.train.graph_runner import ExtraSchedules
from ssd.train.state import TrainState
from ssd.train.step import Choice, Step, Tuning

log = logging.getLogger(__name__)
# Roughly the shortest run that repays a minute or two of compiling. It takes some ten minutes on one fast GPU.
IMAGES_WORTH_COMPILING = 500_000


def make_criterion(s: LossSettings) -> Criterion:
    """Return the anchor matching and the loss that the settings name."""
    return Criterion(s.matching, s.loss, s.class_balance, s.background_images)


def _graph_obstacle(s: StepSettings, parallelism: Parallelism) -> str:
    """Return why this run's step can't be captured in a CUDA graph, or "" if it can."""
    if s.apex or s.optimizer == "radam":
        return f"{'--apex' if s.apex else '--optimizer radam'} reads from the GPU in every step"
    if parallelism.keeps_bucket_order:
        return "--deterministic on more than two ranks reads from the GPU in every step"
    return ""


def _graph_choice(s: StepSettings, runtime: Runtime, parallelism: Parallelism) -> Choice:
    """Decide whether to try a CUDA graph. Raise a UserError if --cuda-graph asks for an impossible one."""
    if not runtime.on_gpu:
        return Choice()
    obstacle = _graph_obstacle(s, parallelism)
    if s.cuda_graph and obstacle:
        raise UserError(f"--cuda-graph can't capture this step: {obstacle}. Leave one of the two out.")
    if s.cuda_graph is None and obstacle:
        log.info(f"The step does not run as a CUDA graph, because {obstacle}.")
    return Choice.of(s.cuda_graph, automatic=not (obstacle or s.sync_bn))


def _compile_choice(s: StepSettings, runtime: Runtime, images_per_rank: float, deterministic: bool) -> Choice:
    """Decide whether to try torch.compile. By default it is tried only for a long run on a GPU."""
    if s.bn_momentum_end is not None:
        if s.compile:
            log.warning("--compile has no effect with --bn-momentum-end: each new momentum would compile again.")
        return Choice()
    is_long = images_per_rank >= IMAGES_WORTH_COMPILING
    return Choice.of(s.compile, automatic=runtime.on_gpu and is_long and not (deterministic or s.sync_bn))


def _make_groups(s: StepSettings, network: SSD) -> list[Group]:
    """Freeze what the settings ask for, and sort the other parameters into the optimizer's groups."""
    backbone = network.backbone_parameters()
    network.train().feature_extractor.freeze_unused(network.spec.size)
    for module in network.feature_extractor.modules_of_first_stages(s.freeze_stages):
        module.training = False
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
    frozen_bn_scope = {"none": None, "backbone": network.feature_extractor, "all": network}[s.freeze_bn]
    freeze(network, s.freeze, frozen_bn_scope)
    parts = [
        Part("backbone", backbone.keys(), s.backbone_lr_mult),
        Part("BatchNorm", {name for name, place in backbone.items() if place.is_norm}, s.backbone_bn_lr_mult),
        Part("heads", network.head_weights(), s.head_lr_mult),
    ]
    if s.optimizer == "muon":
        parts.append(Part(MUON_PART, muon.pointwise_weights(network), muon.RATE_MULTIPLE))
    return parameter_groups(
        network,
        s.learning_rate,
        s.momentum,
        s.weight_decay,
        s.no_decay_names,
        s.no_decay_keywords,
        s.layer_decay,
        {name: (place.stage, place.depth) for name, place in backbone.items()},
        parts,
        [Rule(**dict(rule)) for rule in s.param_rules],
    )


def make_step(
    s: StepSettings,
    network: SSD,
    runtime: Runtime,
    ranks: Ranks,
    images_per_rank: float,
    deterministic: bool = False,
) -> Step:
    """Move the network to the device, and build its optimizer, its EMA and the training step.

    Every rank's network gets the first rank's weights. `images_per_rank` is how many images each rank will train on in
    the rest of the run, which decides whether compiling is worth its time.
    """
    if s.sync_bn and runtime.on_gpu and ranks.size > 1:
        from timm.layers import convert_sync_batchnorm  # torch's would drop the activation of timm's BatchNormAct2d

        convert_sync_batchnorm(network, ranks.tensor_group)
    elif s.sync_bn:
        log.warning("--sync-bn has no effect without several GPUs.")
    runtime.place(network)
    ranks.copy_from_first(list(network.state_dict().values()))
    runtime.synchronize()
    groups = _make_groups(s, network)
    muon_dtype = torch.bfloat16 if runtime.precision != "fp32" and has_native_bf16(runtime.device) else torch.float32
    optimizer = make_optimizer(s.optimizer, groups, s.nesterov, s.apex, s.beta2, muon_dtype)
    ema = None if s.ema is None else Ema(network, frozen_copy(network))
    state = TrainState(network, groups, optimizer, ema, runtime, s.clip_grad_norm)

    parallelism = Parallelism(ranks, s.accumulate, deterministic)
    graph = _graph_choice(s, runtime, parallelism)
    compiling = _compile_choice(s, runtime, images_per_rank, deterministic)
    if s.sparse_heads and (graph.on or compiling.on):
        log.warning("--sparse-heads has no effect in a step that is compiled or runs as a CUDA graph.")
    if not graph.on and Choice.of(s.sparse_heads, automatic=not runtime.on_gpu).on:
        network.head.use_sparse_backward()
    extra_schedules = ExtraSchedules(s.weight_decay_end is not None, s.bn_momentum_end is not None)
    return Step(state, make_criterion(s), parallelism, Tuning(graph, compiling, extra_schedules))


def make_schedules(s: StepSettings, sharing: BatchSharding, images: int) -> Schedules:
    """Build the schedules of the learning rate, weight decay, BatchNorm momentum and EMA decay.

    `images` is the number of images in an epoch.
    """
    warmup_epochs = s.warmup_epochs or 0.0
    if s.warmup is not None:
        warmup_epochs = s.warmup / sharing.steps(images)
    peak = s.peak_rate(sharing.global_batch)
    rate = RateSchedule(
        s.scheduler, peak, s.epochs, warmup_epochs, s.warmup_start, s.multistep, s.step_size, s.gamma, s.min_lr
    )
    ema = None if s.ema is None else (s.ema, s.ema_end)
    weight_decay = (s.weight_decay, s.weight_decay_end)
    bn_momentum = (s.bn_momentum, s.bn_momentum_end)
    return Schedules(rate, weight_decay, bn_momentum, ema, sharing.steps(images))
