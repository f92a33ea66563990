# Save this as ssd/model/necks/plain.py
from ssd.model.necks import Neck


class Plain(Neck):
    """The backbone's maps are the levels."""

    def __init__(self, spec, channels, sizes):
        super().__init__()
        self.channels, self.map_sizes = channels, sizes

    def forward(self, maps):
        return maps


NECK = Plain
