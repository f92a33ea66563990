"""Where a backbone's pretrained weights come from: torchvision, timm, a file or a Hugging Face repository."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from ssd.errors import UserError, brief

Config = dict[str, Any]
Weights = dict[str, Tensor]
_VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large"}  # by hidden size
# These tables rename the parameters of `transformers` to timm's. Each is a list of substitutions, applied in order.
_VIT_NAMES = [
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"^layernorm", "norm"),
]
_RESNET_NAMES: list[tuple[str, Any]] = [
    (r"^resnet\.", ""),
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda found: f".conv{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda found: f".bn{int(found[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
]
_DETR_NAMES = [(r"^(model\.)?backbone\.conv_encoder\.model\.", "")]


def _renamed(weights: Weights, rules: list[tuple[str, Any]]) -> Weights:
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def _vit_weights(weights: Weights) -> Weights:
    """Rename a ViT's weights to timm's, and join each block's query, key and value, which timm keeps in one layer."""
    weights = _renamed(weights, _VIT_NAMES)
    for name in [name for name in weights if ".attn.query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    return weights


def _vit_name(config: Config, suffix: object) -> str:
    return f"vit_{_VIT_SIZES[config['hidden_size']]}_patch{config['patch_size']}_{suffix}"


def _resnet_name(config: Config) -> str:
    layers_per_block = 3 if config["layer_type"] == "bottleneck" else 2
    return f"resnet{sum(config['depths']) * layers_per_block + 2}"


class _Family(NamedTuple):
    """How to take a timm backbone from one type of Hugging Face model."""

    backbone: Callable[[Config], str]  # returns timm's name for the backbone
    weights: Callable[[Weights], Weights]  # returns the weights under timm's names


# By the `model_type` in config.json. timm's own repositories have none.
FAMILIES = {
    "detr": _Family(lambda config: config["backbone"], lambda weights: _renamed(weights, _DETR_NAMES)),
    "dinov2": _Family(lambda config: _vit_name(config, "dinov2"), _vit_weights),
    "vit": _Family(lambda config: _vit_name(config, config["image_size"]), _vit_weights),
    "resnet": _Family(_resnet_name, lambda weights: _renamed(weights, _RESNET_NAMES)),
    "timm": _Family(lambda config: config["architecture"], lambda weights: weights),
}


class Repository:
    """A Hugging Face model repository, on the hub or in a local folder, from which a backbone is taken.

    Creating it reads only the configuration, which gives timm's name for the `backbone` and the input's `mean` and
    `std`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._config = self._read_json("config.json")
        kind = self._config.get("model_type", "timm")
        if kind not in FAMILIES:
            raise UserError(
                f"--backbone-weights {name} holds a model of the type {kind}. A backbone can be taken from these "
                f"types: {', '.join(FAMILIES)}."
            )
        self._family = FAMILIES[kind]
        self.backbone = self._family.backbone(self._config)
        if kind == "timm":
            preprocessing = self._config.get("pretrained_cfg", self._config)
            self.mean, self.std = preprocessing["mean"], preprocessing["std"]
        else:
            preprocessing = self._read_json("preprocessor_config.json")
            self.mean, self.std = preprocessing["image_mean"], preprocessing["image_std"]

    def _file(self, name: str) -> Path:
        """Return the local path of one of the repository's files, downloading it if necessary."""
        folder = Path(self.name).expanduser()
        return folder / name if folder.is_dir() else Path(hf_hub_download(self.name, name))

    def _read_json(self, name: str) -> Config:
        return json.loads(self._file(name).read_bytes())

    def weights(self) -> Weights:
        """Fetch the weights, and return them under timm's names."""
        return self._family.weights(load_file(self._file("model.safetensors")))


_OFFLINE_REMEDY = (
    "Fetch them on a machine with internet (--mode download-weights, with SSD_MODELS set), or train from scratch with "
    "--no-pretrained."
)


class WeightsInfo(NamedTuple):
    """Which backbone some pretrained weights are for, and the mean and std that normalise their input."""

    backbone: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


def _is_repository(name: str) -> bool:
    return "/" in name or Path(name).expanduser().is_dir()


def _refusal_by_hub(error: BaseException | None) -> str | None:
    """Return the cause and the remedy if the Hugging Face hub refused a request, or None for any other error.

    Clients wrap the hub's error in their own, so the chain of causes is followed.
    """
    from huggingface_hub import errors

    refusals = {
        errors.GatedRepoError: "the repository is gated. Ask for access on its page, and log in with `hf auth login`.",
        errors.RepositoryNotFoundError: "there is no such repository, or it is private. Check the name's spelling, "
        "and for a private one log in with `hf auth login`.",
        errors.DisabledRepoError: "the repository has been disabled. Name another.",
        errors.HFValidationError: "it is neither a folder nor a repository's name such as facebook/dinov2-small. "
        "Check it. A file of weights is given with --backbone-path.",
    }
    while error:
        for kind, text in refusals.items():
            if isinstance(error, kind):
                return text
        response = error.response if isinstance(error, errors.HfHubHTTPError) else None
        if response is not None and response.status_code == 404:
            file_name = str(response.url).partition("?")[0].rpartition("/")[2]
            return f"the repository has no {file_name}. Name another."
        if response is not None and response.status_code in (401, 403):
            return "the hub refuses access. Check the name's spelling, and your token with `hf auth whoami`."
        error = error.__cause__
    return None


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    """Turn any error in reading or downloading the weights `name` into a UserError with a remedy."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client raises many kinds of error
        if Path(name).expanduser().is_dir():
            raise UserError(
                f"--backbone-weights {name} can't be read: {brief(error)}. The folder needs the config.json, "
                "preprocessor_config.json and model.safetensors of a Hugging Face repository."
            ) from error
        cause = _refusal_by_hub(error) or f"{brief(error)}. {_OFFLINE_REMEDY}"
        raise UserError(f"The weights {name} can't be downloaded: {cause}") from error


def describe_weights(name: str, flag: str = "--backbone-weights") -> WeightsInfo:
    """Look up the backbone and the input normalisation of some pretrained weights, without fetching the weights.

    `name` is a timm model's, with or without its tag, or a Hugging Face repository's. `flag` is the flag that gave it.
    """
    import timm

    from ssd.model.backbones.timm_model import require_known

    if _is_repository(name) and flag != "--backbone":
        with _downloading(name):
            repository = Repository(name)
        return WeightsInfo(repository.backbone, tuple(repository.mean), tuple(repository.std))
    require_known(name, flag)
    architecture = name.partition(".")[0]
    try:
        config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        known = timm.list_pretrained(f"{architecture}.*")
        raise UserError(f"{flag} {name} is not known. timm has: {', '.join(known) or 'none'}.") from None
    return WeightsInfo(architecture, tuple(config.mean), tuple(config.std))  # type: ignore[arg-type]


def fetch_weights(name: str) -> dict[str, Tensor]:
    """Fetch the state dict of a timm model or a Hugging Face repository, under timm's parameter names."""
    import timm

    describe_weights(name)
    with _downloading(name):
        if _is_repository(name):
            return Repository(name).weights()
        return timm.create_model(name, pretrained=True).state_dict()


def torchvision_release(backbone: str, version: str) -> Any:
    """Return torchvision's entry for this version of a backbone's weights, falling back to IMAGENET1K_V1."""
    import torchvision  # late, since it takes a second to import

    versions = torchvision.models.get_model_weights(backbone).__members__
    return versions.get(version, versions["IMAGENET1K_V1"])


def torchvision_weights(backbone: str, version: str) -> Mapping[str, Tensor]:
    """Fetch torchvision's ImageNet state dict for a backbone, or raise UserError if the download fails."""
    weights = torchvision_release(backbone, version)
    try:
        return weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"torchvision's weights for {backbone} can't be downloaded from {weights.url}: {brief(error)}. "
            f"Try --backbone-weights {backbone}.a1_in1k, which comes from another server. {_OFFLINE_REMEDY}"
        ) from error
