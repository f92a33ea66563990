"""Export to safetensors: the model's weights without the training state, as a file to share."""

import json
from pathlib import Path

import safetensors.torch

from ssd.export.base import Exporter, ExportOptions, load_as_checkpoint
from ssd.model.joined import JoinedSSD
from ssd.model.network import SSD
from ssd.storage.checkpoint import Progress, describe_model, kept_as_keys
from ssd.storage.checkpoint_reader import tensors_checksum
from ssd.storage.origin import as_metadata


def _write(network: SSD, options: ExportOptions, path: Path) -> None:
    """Write the weights. The metadata has a checkpoint's keys, so that the checkpoint migrations apply to it too."""
    trained = network.branches()[0]
    kept = kept_as_keys(network.kept if isinstance(network, JoinedSSD) else ())
    tensors = trained.state_dict() | kept.pop("kept_weights", {})
    weights = {name: tensor.contiguous() for name, tensor in tensors.items()}
    model = describe_model(trained.spec, Progress())
    origin = as_metadata(options.origin)
    content = {
        "format_version": model["format_version"], "spec": model["spec"], "origin": origin,
        "weights_crc32": tensors_checksum(weights), **kept,
    }  # fmt: skip
    path.write_bytes(safetensors.torch.save(weights, {key: json.dumps(value) for key, value in content.items()}))


EXPORTER = Exporter("model.safetensors", _write, load_as_checkpoint, can_hold_nms=False)
