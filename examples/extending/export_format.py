# Save this as ssd/export/traced.py
import torch

from ssd.export.base import Exporter, example_batch
from ssd.model.deployable import Deployable


def write(network, options, path):
    torch.jit.trace(Deployable(network, None).eval(), example_batch(network.spec)).save(path)


def load(path):
    module = torch.jit.load(path)
    return lambda images: [output.numpy() for output in module(torch.from_numpy(images))]


EXPORTER = Exporter("model.traced.pt", write, load, can_hold_nms=False)
