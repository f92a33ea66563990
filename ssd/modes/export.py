"""--mode export."""

from typing import Any

import torch

from ssd.config import Settings
from ssd.engine.assembly import trained_network
from ssd.engine.export import check_exportable, export
from ssd.engine.ranks import Ranks
from ssd.engine.run_folder import RunFolder
from ssd.engine.runtime import environment


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    network, s = trained_network(settings, ranks)
    check_exportable(network.spec, s.export_format)
    folder = RunFolder(s)
    path = export(network, s.export_format, s.export_nms, folder.path)
    folder.write_config(s)
    return folder.write_summary({"model": str(path), "environment": environment(torch.device("cpu"))})
