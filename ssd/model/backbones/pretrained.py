"""Where a backbone's pretrained weights come from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torchvision
from torch import Tensor

from ssd.errors import UserError, brief

_OFFLINE_REMEDY = (
    "Fetch them on a machine with internet (--mode download-weights, with SSD_MODELS set), or train from scratch with "
    "--no-pretrained."
)


class WeightsInfo(NamedTuple):
    """Which backbone some weights are for, and how they want their input normalised."""

    backbone: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


def _is_repository(name: str) -> bool:
    return "/" in name or Path(name).expanduser().is_dir()


def _refusal_by_hub(error: BaseException | None) -> str | None:
    """The cause and remedy if the hub did answer. Clients wrap its error, so the chain is followed."""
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
        if found := [text for kind, text in refusals.items() if isinstance(error, kind)]:
            return found[0]
        response = error.response if isinstance(error, errors.HfHubHTTPError) else None
        if response is not None and response.status_code == 404:
            return f"the repository has no {str(response.url).partition('?')[0].rpartition('/')[2]}. Name another."
        if response is not None and response.status_code in (401, 403):
            return "the hub refuses access. Check the name's spelling, and your token with `hf auth whoami`."
        error = error.__cause__
    return None


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client has many kinds
        if Path(name).expanduser().is_dir():
            raise UserError(
                f"--backbone-weights {name} can't be read: {brief(error)}. The folder needs the config.json, "
                "preprocessor_config.json and model.safetensors of a Hugging Face repository."
            ) from error
        cause = _refusal_by_hub(error) or f"{brief(error)}. {_OFFLINE_REMEDY}"
        raise UserError(f"The weights {name} can't be downloaded: {cause}") from error


def describe_weights(name: str, flag: str = "--backbone-weights") -> WeightsInfo:
    """`name` is timm's, with or without its tag, or a repository's. The weights themselves are not fetched."""
    import timm

    from ssd.model.backbones.hub import Repository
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


def named_weights(name: str) -> dict[str, Tensor]:
    import timm

    from ssd.model.backbones.hub import Repository

    describe_weights(name)
    with _downloading(name):
        if _is_repository(name):
            return Repository(name).weights()
        return timm.create_model(name, pretrained=True).state_dict()


def torchvision_release(backbone: str, version: str) -> torchvision.models.WeightsEnum:
    versions = torchvision.models.get_model_weights(backbone).__members__
    return versions.get(version, versions["IMAGENET1K_V1"])


def torchvision_weights(backbone: str, version: str) -> Mapping[str, Tensor]:
    weights = torchvision_release(backbone, version)
    try:
        return weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"torchvision's weights for {backbone} can't be downloaded from {weights.url}: {brief(error)}. "
            f"Try --backbone-weights {backbone}.a1_in1k, which comes from another server. {_OFFLINE_REMEDY}"
        ) from error
