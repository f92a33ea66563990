"""The command --mode export."""

from pathlib import Path
from typing import Any

from ssd.errors import UserError
from ssd.export.base import ExportOptions
from ssd.export.exporting import check_exportable, export, exporter_of
from ssd.export.labelled_data import calibration_pictures, compare_map, read_splits, with_calibration_data
from ssd.predict.loading import trained_network
from ssd.runtime.hardware import environment
from ssd.runtime.ranks import Ranks
from ssd.settings.schema import Settings
from ssd.storage.run_folder import RunFolder


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Export the checkpoint and return the run's summary. With a data set, also compare the two models' mAP."""
    network, s, checkpoint = trained_network(settings, ranks)
    spec = network.spec
    origin = checkpoint.origin
    check_exportable(s, spec)
    s = with_calibration_data(s, origin, spec)
    folder = RunFolder(s)
    target = folder.file(exporter_of(s.export_format).file_name)
    source = Path(checkpoint.source).expanduser()
    if target.exists() and source.exists() and target.samefile(source):
        raise UserError(f"The export would replace its own --checkpoint, {source}. Name another --save.")
    training, validation, s = read_splits(s, origin, spec, ranks) if s.data else (None, None, s)
    calibration = calibration_pictures(training, spec) if training else None

    options = ExportOptions(s.export_nms, origin, s.export_precision, calibration, any_shape=not s.chosen("image_size"))
    path = export(network, s.export_format, options, folder, is_scored=bool(validation))
    folder.write_config(s)
    summary: dict[str, Any] = {"model": str(path), "precision": s.export_precision, "bytes": path.stat().st_size}
    if s.export_format == "ncnn":
        summary["bytes"] += path.with_suffix(".bin").stat().st_size
    if calibration is not None:
        summary["calibration_images"] = len(calibration)
    if validation:
        summary |= compare_map(network, path, options, validation, s, ranks)
    return folder.write_summary(summary | {"environment": environment()})
