"""Exporting a model. A file gets its name only after it has been run and has agreed with the checkpoint."""

import importlib
import logging
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

from ssd.choices import ExportName
from ssd.errors import UserError
from ssd.export.base import Exporter, ExportOptions
from ssd.export.verification import check_export
from ssd.model.network import SSD
from ssd.settings.schema import DeploymentSettings
from ssd.spec import ModelSpec
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def exporter_of(name: ExportName) -> Exporter:
    return importlib.import_module(f"{__package__}.{name.replace('-', '_')}").EXPORTER


def check_exportable(settings: DeploymentSettings, spec: ModelSpec, during_training: bool = False) -> None:
    """Refuse what can't work, before any work starts."""
    exporter, precision = exporter_of(settings.export_format), settings.export_precision
    if precision not in exporter.precisions:
        raise UserError(
            f"--export-format {settings.export_format} can't be written with --export-precision {precision}. Leave "
            "the precision out, or use --export-format onnx."
        )
    if during_training and precision == "int8":
        raise UserError(
            "--export-best does not calibrate, so it can't write int8. Leave --export-precision out, and after the "
            "training run --mode export --export-precision int8 on best.pt."
        )
    exporter.check(spec)


def _check_raw_outputs(network: SSD, exporter: Exporter, options: ExportOptions, path: Path) -> str:
    """A model that detects too little gives NMS nothing to compare, so it is exported once more without NMS."""
    options = replace(options, nms=False)
    with tempfile.TemporaryDirectory() as scratch:
        exporter.write(network, options, Path(scratch, path.name))
        verdict = check_export(network, exporter.load(Path(scratch, path.name)), exporter, options, path)
    log.warning("The model detects too little in the test pictures, so only its outputs before NMS could be compared.")
    return str(verdict)


def options_for(exporter: Exporter, spec: ModelSpec, wanted: ExportOptions) -> ExportOptions:
    """Drop the wishes that the format or the model can't fulfil."""
    any_shape = wanted.any_shape and exporter.can_take_any_shape and spec.runs_at_own_shape
    return replace(wanted, nms=wanted.nms and exporter.can_hold_nms, any_shape=any_shape)


def export(network: SSD, name: ExportName, options: ExportOptions, folder: RunFolder) -> Path:
    exporter = exporter_of(name)
    exporter.check(network.spec)
    path, options = folder.file(exporter.file_name), options_for(exporter, network.spec, options)
    with folder.replacing(path) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporters' notes to torch's own developers
        exporter.write(network, options, scratch)
        verdict = check_export(network, exporter.load(scratch), exporter, options, path)
        if verdict is None:
            verdict = _check_raw_outputs(network, exporter, options, path)
    log.info(f"Wrote {path}. Run on test pictures, {verdict}.")
    return path
