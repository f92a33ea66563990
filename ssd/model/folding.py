"""Copying a network, folding its BatchNorm layers into convolutions, and other changes that keep its outputs."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from ssd.model.backbones.darknet import ConvUnit, Darknet, compute_dtype, fused_conv_silu, has_fused_convolution
from ssd.model.backbones.resnet import NvidiaResNet
from ssd.model.network import SSD

log = logging.getLogger(__name__)
FOLDING_TOLERANCE = 0.01  # wide enough for TF32


def copy_of(network: SSD) -> SSD:
    """Return a deep copy of a network. A SyncBatchNorm's process group can't be copied, so it is shared."""
    groups = {id(m.process_group): m.process_group for m in network.modules() if isinstance(m, nn.SyncBatchNorm)}
    return copy.deepcopy(network, groups)


def frozen_copy(network: SSD) -> SSD:
    """Return a copy of a network in eval mode, whose parameters need no gradients."""
    return copy_of(network).eval().requires_grad_(False)


def _fold(part: nn.Module) -> None:
    """Fold each BatchNorm into the convolution that is registered just before it."""
    for parent in list(part.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            is_pair = isinstance(conv, nn.Conv2d) and isinstance(norm, nn.modules.batchnorm._BatchNorm)
            if is_pair and conv.out_channels == norm.num_features:
                fused = nn.utils.fuse_conv_bn_eval(cast(nn.Conv2d, conv), cast(nn.BatchNorm2d, norm))
                setattr(parent, conv_name, fused)
                # timm's BatchNormAct2d is a BatchNorm too, and holds the activation.
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))


@torch.no_grad()
def _same_feature_maps(one: SSD, other: SSD) -> bool:
    """Return whether two networks' backbones give the same feature maps for a random image."""
    width, height = one.spec.size
    image = torch.randn(1, 3, height, width, generator=torch.Generator().manual_seed(0)).to(one.anchors.device)
    pairs = zip(one.feature_extractor.maps(image), other.feature_extractor.maps(image))
    return not any((got - expected).norm() > FOLDING_TOLERANCE * expected.norm() for got, expected in pairs)


def for_inference(network: SSD) -> SSD:
    """Return a frozen copy whose BatchNorm layers are folded into their convolutions."""
    result = frozen_copy(network)
    _fold(result)
    for folded, original in zip(result.branches(), network.branches()):
        if isinstance(original.feature_extractor, NvidiaResNet | Darknet):
            continue
        # In a timm model, the layer that is registered next need not be the one that runs next, so check the result.
        unfolded = frozen_copy(original)
        if not _same_feature_maps(folded, unfolded):
            log.info(f"The BatchNorm layers of {network.spec.backbone} can't be folded, so they stay as they are.")
            folded.feature_extractor = unfolded.feature_extractor
    return result


class _FusedUnit(nn.Module):
    """A folded `ConvUnit` as one oneDNN call, with its weights already in the layout that oneDNN computes in."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self._packed: dict[torch.dtype, tuple[Tensor, Tensor]] = {}

    def forward(self, features: Tensor) -> Tensor:
        dtype = compute_dtype(features)
        if type(features) is not Tensor or not (features.is_cpu and has_fused_convolution(dtype)):
            return nn.functional.silu(self.conv(features))
        if dtype not in self._packed:
            weight, bias = (parameter.to(dtype) for parameter in self.conv.parameters())
            geometry = self.conv.padding, self.conv.stride, self.conv.dilation, self.conv.groups
            self._packed[dtype] = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry), bias
        return fused_conv_silu(features, *self._packed[dtype], self.conv)


def fuse_activations(folded: nn.Module) -> None:
    """Fuse each `ConvUnit`'s convolution and SiLU in place, in a network from `for_inference`.

    That makes it a third faster on a CPU. Afterwards it can't be exported or compiled.
    """
    for name, child in folded.named_children():
        if isinstance(child, ConvUnit):
            setattr(folded, name, _FusedUnit(child.conv))
        else:
            fuse_activations(child)


@torch.no_grad()
def recalibrate_batch_norm(network: SSD, batches: Iterable[Tensor]) -> None:
    """Give each BatchNorm the statistics of these images, and adjust its scale and shift to keep its output.

    Training normalises by each batch's own statistics. Without this step, it would not start from the function that was
    pretrained. `batches` are normalised images (batch, 3, height, width).
    """
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    statistics: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def record_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        statistics[norm].append(torch.stack(torch.batch_norm_update_stats(inputs[0], None, None, 0.0)))

    hooks = [norm.register_forward_pre_hook(record_statistics) for norm in norms]
    was_training = network.training
    for images in batches:
        network.eval()(images)
    network.train(was_training)
    for norm, hook in zip(norms, hooks):
        hook.remove()
        means, variances = torch.stack(statistics[norm]).unbind(1)
        mean, variance = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
        assert norm.running_mean is not None and norm.running_var is not None
        slope = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.add_(slope * (mean - norm.running_mean))
        norm.weight.copy_(slope * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)
