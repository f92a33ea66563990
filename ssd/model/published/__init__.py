"""Detectors that others have published: where their files are, and how their layouts become ours."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ssd.errors import UserError
from ssd.spec import ModelSpec


@dataclass(frozen=True)
class Published:
    url: str
    sha256: str | None  # None where the maker's file has no known hash
    spec: ModelSpec

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


PUBLISHED = {
    **{name: Published(yolox.url_of(name), sha256, yolox.spec_of(name)) for name, sha256 in yolox.SHA256.items()},
    "nvidia-ssd300": Published(nvidia.URL, None, ModelSpec()),
}


def from_other_layout(weights: Mapping[str, Tensor], source: str) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The model of a file that does not describe it, as its tensors tell; and these under our names."""
    for layout in (nvidia, yolox):
        if adapted := layout.adapt(weights, source):
            return adapted
    raise UserError(
        f"{source} does not hold an SSD on a ResNet, or a YOLOX. Give a checkpoint of this trainer, of NVIDIA's SSD300 "
        "or of YOLOX; a ResNet's own weights go to --backbone-path."
    )
