"""The detector: a backbone, a neck and a head.

With a ResNet, the extra blocks and the multibox head, its parameters have the names, shapes and order of NVIDIA's.
"""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from ssd.errors import UserError
from ssd.model.anchors import anchor_shapes
from ssd.model.backbones import make_backbone
from ssd.model.backbones.base import ParameterPlace
from ssd.model.heads import Head, make_head
from ssd.model.necks import make_neck
from ssd.spec import ModelSpec, namesakes


def may_fit(weights: Mapping[str, Tensor], spec: ModelSpec) -> bool:
    """Whether a stored `spec` asks for no larger a head than its weights hold. Loading them checks the rest."""
    counts, usual = ([len(level) for level in anchor_shapes(s)] for s in (spec, replace(spec, anchor_shapes=None)))
    most_rows = max((len(tensor) for tensor in weights.values() if tensor.dim()), default=0)
    return counts == usual and counts[0] * len(spec.classes) <= most_rows


class SSD(nn.Module):
    head: Head

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.labels = len(spec.classes) + 1
        self.feature_extractor = make_backbone(spec)
        if spec.neck not in ("fpn", "pan") or not self.feature_extractor.takes_any_shape:
            spec = replace(spec, any_shape=False)
        self.spec = spec
        neck = make_neck(spec, self.feature_extractor)
        self._neck_attribute = neck.attribute
        self.add_module(neck.attribute, neck)
        make_head(spec, neck).attach_to(self)
        neck.initialise()
        self.head.initialise()

    @property
    def anchors(self) -> Tensor:
        return self.head.anchors

    def branches(self) -> "list[SSD]":
        """Return the networks that this one is made of, with the trained one first. Most are just one."""
        return [self]

    def blank_images(self, count: int) -> Tensor:
        width, height = self.spec.size
        return self.anchors.new_zeros(count, 3, height, width)

    def backbone_parameters(self) -> dict[str, ParameterPlace]:
        return {f"feature_extractor.{name}": place for name, place in self.feature_extractor.places().items()}

    def head_weights(self) -> set[str]:
        """The names of the weights that give the offsets and the classes' logits."""
        weights = {layer.weight for layer in (*self.head.loc, *self.head.conf)}
        return {name for name, parameter in self.named_parameters() if parameter in weights}

    def levels(self, backbone_maps: list[Tensor]) -> list[Tensor]:
        return getattr(self, self._neck_attribute)(backbone_maps)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Offsets (batch, anchors, 4) and logits (batch, anchors, labels). The head says what the logits mean."""
        return self.head(self.levels(self.feature_extractor.maps(images)))

    def load_weights(self, weights: Mapping[str, Tensor], source: str) -> None:
        try:
            self.load_state_dict(dict(weights))
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise UserError(f"{source} does not fit {self.spec.describe()}: {cause} Give another one.") from error

    def load_with_other_classes(
        self, weights: Mapping[str, Tensor], classes: tuple[str, ...], source: str
    ) -> list[str]:
        """Load all but the head's rows of the classes that `classes` lacks, and name the classes that kept theirs."""
        found = namesakes(self.spec.classes, classes)
        kept = {label: stored for label, stored in enumerate(found, 1) if stored}
        fitted, of_classes = dict(weights), set(self.head.conf.parameters())
        for name, own in self.named_parameters():
            if own in of_classes and name in weights and weights[name].shape[1:] == own.shape[1:]:
                fitted[name] = own.detach().cpu().clone()
                rows = list(self.head.label_rows(fitted[name], self.labels))
                stored_rows = list(self.head.label_rows(weights[name], len(classes) + 1))
                for label, stored in ({0: 0} | kept).items():
                    row, stored_row = rows[label], stored_rows[stored]
                    if row is not None and stored_row is not None:
                        row.copy_(stored_row)
        self.load_weights(fitted, source)
        return [self.spec.classes[label - 1] for label in kept]
