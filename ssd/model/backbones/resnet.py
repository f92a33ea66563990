"""The ResNets of NVIDIA's SSD300, with its parameter names."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from ssd.errors import UserError
from ssd.model.backbones.base import Backbone
from ssd.model.winograd import Conv3x3
from ssd.spec import ModelSpec

# torchvision's names, by their position in NVIDIA's checkpoints.
PARTS = ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3")
# The name and the depth of the stage of each part that has parameters.
_STAGES = {
    "conv1": ("stem", 4),
    "bn1": ("stem", 4),
    "layer1": ("layer1", 3),
    "layer2": ("layer2", 2),
    "layer3": ("layer3", 1),
}


class NvidiaResNet(Backbone):
    """A torchvision ResNet, cut off after `layer3`.

    With the "extras" neck, `layer3` loses its stride and gives the only feature map, at a stride of 8. With the other
    necks it keeps its stride, and `layer2` gives a feature map too.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.name = spec.backbone
        import torchvision  # late, since it takes a second to import

        resnet = torchvision.models.get_model(self.name)
        # The outputs of layer2 and layer3 are the inputs of the stages after them.
        self.channels = [stage[0].conv1.in_channels for stage in (resnet.layer3, resnet.layer4)]
        self.strides = [8, 16]
        if spec.neck == "extras":
            self.channels = self.channels[1:]
            self.strides = [8]
            for module in resnet.layer3[0].modules():
                if isinstance(module, nn.Conv2d):
                    module.stride = (1, 1)
        for block in (*resnet.layer1, *resnet.layer2, *resnet.layer3):
            for part, conv in list(block.named_children()):
                if isinstance(conv, nn.Conv2d) and (conv.kernel_size, conv.stride) == ((3, 3), (1, 1)):
                    winograd_conv = Conv3x3(conv.in_channels, conv.out_channels, 3, padding=1, bias=False)
                    winograd_conv.weight = conv.weight
                    setattr(block, part, winograd_conv)
        self.feature_extractor = nn.Sequential(*(getattr(resnet, part) for part in PARTS))

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        if len(self.strides) == 1:
            return self.feature_extractor(images)
        *early_parts, layer3 = self.feature_extractor
        for part in early_parts:
            images = part(images)
        return [images, layer3(images)]

    def map_sizes(self, size: tuple[int, int]) -> list[tuple[int, int]]:
        return [(math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in self.strides]

    def freeze_unused(self, size: tuple[int, int]) -> None:
        """Do nothing, since this backbone has no unused layer."""

    def stage_of(self, parameter_name: str) -> tuple[str, int]:
        return _STAGES[PARTS[int(parameter_name.split(".")[1])]]

    def load_pretrained(self, weights: Mapping[str, Tensor], source: str) -> None:
        """Take the weights of a whole ResNet, named as torchvision and timm name them."""
        renamed = {}
        for name, tensor in weights.items():
            part, _, rest = name.partition(".")
            if part in PARTS:
                renamed[f"{PARTS.index(part)}.{rest}"] = tensor
        try:
            self.feature_extractor.load_state_dict(renamed)
        except RuntimeError as error:
            raise UserError(
                f"{source} does not hold the weights of a plain {self.name}. Give the --backbone that they are for; "
                "for a detector's checkpoint use --load-from."
            ) from error
