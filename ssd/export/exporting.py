"""Exporting a model. A file gets its name only after it has been run and has agreed with the checkpoint."""

import importlib
import json
import logging
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssd.choices import ExportName
from ssd.errors import UserError
from ssd.export.base import Exporter, ExportOptions
from ssd.export.verification import check_export
from ssd.files import write_json
from ssd.model.network import SSD
from ssd.predict.export_file import METADATA_FILE, OTHER_EXPORTS_KEY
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
    if precision == "int8" and spec.backbone == "yolox-nano":
        raise UserError(
            "fp32 is better for yolox-nano: in int8 its thin layers run no faster, and lose about 0.03 mAP. Leave "
            "--export-precision out, or give fp16 for a file of half the size."
        )
    if during_training and precision == "int8":
        raise UserError(
            "--export-best does not calibrate, so it can't write int8. Leave --export-precision out, and after the "
            "training run --mode export --export-precision int8 on best.pt."
        )
    if spec.kept_thresholds and settings.export_format == "nvidia":
        raise UserError("NVIDIA's code can't hold a model with kept classes. Choose another --export-format.")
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


def _other_exports(folder: RunFolder, replaced: str) -> dict[str, Any]:
    """Return the metadata of the exports that stay in the folder, by file name."""
    if not folder.owns(path := folder.file(METADATA_FILE)):
        return {}
    latest = json.loads(path.read_bytes())
    described = latest.pop(OTHER_EXPORTS_KEY, {}) | {latest["file"]: latest}
    return {name: keys for name, keys in described.items() if name != replaced and (folder.path / name).exists()}


def remove_export(folder: RunFolder, name: ExportName) -> None:
    """Remove the files of an export that a run wrote, and their metadata."""
    main = folder.file(exporter_of(name).file_name)
    for path in (main, main.with_suffix(".bin"), folder.file(METADATA_FILE)):
        if folder.owns(path):
            folder.remove(path)


def export(network: SSD, name: ExportName, options: ExportOptions, folder: RunFolder, is_scored: bool = False) -> Path:
    """Write and check an export, put its files and model.json into the folder, and return its main file.

    If it `is_scored` afterwards, that score says what rounding to a lower precision has cost, and not the check here.
    """
    exporter = exporter_of(name)
    exporter.check(network.spec)
    path, options = folder.file(exporter.file_name), options_for(exporter, network.spec, options)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporters' notes to torch's own developers
        written = Path(scratch, exporter.file_name)
        try:
            exporter.write(network, options, written)
        except OSError as error:
            error.filename = error.filename or str(written)  # a full disk's error names no file
            raise
        files = sorted(Path(scratch).iterdir())
        described = {"file": path.name, "format": name} | exporter.describe(network, options, written)
        write_json(Path(scratch, METADATA_FILE), described)
        is_judged_later = is_scored and options.precision != "fp32"
        verdict = check_export(network, exporter.load(written), exporter, options, path, is_judged_later)
        if verdict is None and not is_judged_later:
            verdict = _check_raw_outputs(network, exporter, options, path)

        others = _other_exports(folder, path.name)
        for file in files:
            folder.write(path if file == written else folder.file(file.name), file.read_bytes())
        folder.write_json(METADATA_FILE, described | ({OTHER_EXPORTS_KEY: others} if others else {}), indent=1)
    log.info(f"Wrote {path}." + (f" Run on test pictures, {verdict}." if verdict else ""))
    return path
