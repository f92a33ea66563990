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
from ssd.spec import ModelSpec, matching_labels


def head_fits_weights(weights: Mapping[str, Tensor], spec: ModelSpec) -> bool:
    """Return whether a stored `spec` asks for a head that is no larger than its weights can fill.

    This is a quick check before the network is built. Loading the weights checks the rest.
    """
    shape_counts = [len(level) for level in anchor_shapes(spec)]
    default_counts = [len(level) for level in anchor_shapes(replace(spec, anchor_shapes=None))]
    most_rows = max((len(tensor) for tensor in weights.values() if tensor.dim()), default=0)
    return shape_counts == default_counts and shape_counts[0] * len(spec.classes) <= most_rows


class SSD(nn.Module):
    """A single-shot detector, built from the backbone, neck and head that a `ModelSpec` names.

    YOLOX is one such combination. `labels` is the number of classes plus one for the background.
    """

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
        """The anchors (anchors, 4), as (cx, cy, w, h) in fractions of the image."""
        return self.head.anchors

    def branches(self) -> "list[SSD]":
        """Return the networks that this one is made of, with the trained one first. Only a `JoinedSSD` has several."""
        return [self]

    def blank_images(self, count: int) -> Tensor:
        """Return a batch of zeros (count, 3, height, width) of the input's size, on the network's device."""
        width, height = self.spec.size
        return self.anchors.new_zeros(count, 3, height, width)

    def backbone_parameters(self) -> dict[str, ParameterPlace]:
        """Return where each of the backbone's parameters lies in it, by the parameter's name in the whole network."""
        return {f"feature_extractor.{name}": place for name, place in self.feature_extractor.places().items()}

    def head_weights(self) -> set[str]:
        """Return the names of the weights of the head's last convolutions, which give the offsets and class logits."""
        weights = {layer.weight for layer in (*self.head.loc, *self.head.conf)}
        return {name for name, parameter in self.named_parameters() if parameter in weights}

    def levels(self, backbone_maps: list[Tensor]) -> list[Tensor]:
        """Run the neck: turn the backbone's feature maps into those that the head takes, with the finest first."""
        return getattr(self, self._neck_attribute)(backbone_maps)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return offsets (batch, anchors, 4) and logits (batch, anchors, labels) for images (batch, 3, height, width).

        The images are normalised. The head's methods turn the logits into scores.
        """
        return self.head(self.levels(self.feature_extractor.maps(images)))

    def load_weights(self, weights: Mapping[str, Tensor], source: str) -> None:
        """Load a state dict, or raise a UserError that names its `source` if it does not fit."""
        try:
            self.load_state_dict(dict(weights))
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise UserError(f"{source} does not fit {self.spec.describe()}: {cause} Give another one.") from error

    def load_with_other_classes(
        self, weights: Mapping[str, Tensor], classes: tuple[str, ...], source: str
    ) -> list[str]:
        """Load weights that were trained on other `classes`, and return the names of the classes that both have.

        The shared classes and the background take their stored rows of the class layers. New classes keep their initial
        ones.
        """
        stored_labels = matching_labels(self.spec.classes, classes)
        kept = {label: stored for label, stored in enumerate(stored_labels, 1) if stored}
        adapted = dict(weights)
        class_parameters = set(self.head.conf.parameters())
        for name, parameter in self.named_parameters():
            if parameter in class_parameters and name in weights and weights[name].shape[1:] == parameter.shape[1:]:
                adapted[name] = parameter.detach().cpu().clone()
                rows = list(self.head.label_rows(adapted[name], self.labels))
                stored_rows = list(self.head.label_rows(weights[name], len(classes) + 1))
                for label, stored in ({0: 0} | kept).items():
                    row = rows[label]
                    stored_row = stored_rows[stored]
                    if row is not None and stored_row is not None:
                        row.copy_(stored_row)
        self.load_weights(adapted, source)
        return [self.spec.classes[label - 1] for label in kept]
