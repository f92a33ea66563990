"""Export to a `torch.export` program, which loads with torch alone."""

import io
import json
from pathlib import Path

import torch

from ssd.export.base import Exporter, ExportOptions, example_batch, metadata
from ssd.model.deployable import Deployable, suppress_in_torch
from ssd.model.network import SSD
from ssd.predict.exported_model import LoadedModel


def _write(network: SSD, options: ExportOptions, path: Path) -> None:
    model = Deployable(network, suppress_in_torch if options.nms else None).eval()
    program = torch.export.export(model, example_batch(network.spec), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it has the exporting machine's paths
    buffer = io.BytesIO()  # torch's writer aborts the process if the disk is full
    torch.export.save(program, buffer, extra_files={"metadata.json": json.dumps(metadata(network.spec, options))})
    path.write_bytes(buffer.getbuffer())


def _load(path: Path) -> LoadedModel:
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda images: [output.numpy() for output in module(torch.from_numpy(images))]


EXPORTER = Exporter("model.pt2", _write, _load)
