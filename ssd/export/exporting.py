"""Writing an export. A file reaches the run's folder only after it has been run and has agreed with the checkpoint."""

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
    """Return a format's `Exporter`, importing its module on first use."""
    return importlib.import_module(f"{__package__}.{name.replace('-', '_')}").EXPORTER


def check_exportable(settings: DeploymentSettings, spec: ModelSpec, during_training: bool = False) -> None:
    """Raise a UserError if the model can't be exported with these settings, so that no work is wasted."""
    exporter = exporter_of(settings.export_format)
    precision = settings.export_precision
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
        raise UserError("NVIDIA's code can't hold a model trained with --keep-classes. Choose another --export-format.")
    exporter.check(spec)


def _check_raw_outputs(network: SSD, exporter: Exporter, options: ExportOptions, path: Path) -> str:
    """Export the model once more without NMS, verify that file, and return the verdict.

    This is for a model that detects too little to compare its detections after NMS.
    """
    options = replace(options, nms=False)
    with tempfile.TemporaryDirectory() as scratch:
        exporter.write(network, options, Path(scratch, path.name))
        verdict = check_export(network, exporter.load(Path(scratch, path.name)), exporter, options, path)
    log.warning("The model detects too little in the test pictures, so only its outputs before NMS could be compared.")
    return str(verdict)


def options_for(exporter: Exporter, spec: ModelSpec, wanted: ExportOptions) -> ExportOptions:
    """Return the wanted options, with NMS and the free input shape turned off where they are not supported."""
    any_shape = wanted.any_shape and exporter.can_take_any_shape and spec.runs_at_own_shape
    return replace(wanted, nms=wanted.nms and exporter.can_hold_nms, any_shape=any_shape)


def _other_exports(folder: RunFolder, replaced: str) -> dict[str, Any]:
    """Return the metadata of the exports that stay in the folder, by file name."""
    path = folder.file(METADATA_FILE)
    if not folder.owns(path):
        return {}
    latest = json.loads(path.read_bytes())
    by_file = latest.pop(OTHER_EXPORTS_KEY, {}) | {latest["file"]: latest}
    return {name: metadata for name, metadata in by_file.items() if name != replaced and (folder.path / name).exists()}


def remove_export(folder: RunFolder, name: ExportName) -> None:
    """Remove the files of an export that a run wrote, and their metadata."""
    main = folder.file(exporter_of(name).file_name)
    for path in (main, main.with_suffix(".bin"), folder.file(METADATA_FILE)):
        if folder.owns(path):
            folder.remove(path)


def export(network: SSD, name: ExportName, options: ExportOptions, folder: RunFolder, is_scored: bool = False) -> Path:
    """Write and verify an export, put its files and model.json into the folder, and return its main file.

    `is_scored` says that the caller will measure the export's mAP. An fp16 or int8 export is then not refused for
    differing from the checkpoint, since its mAP shows better what the lower precision has cost.
    """
    exporter = exporter_of(name)
    exporter.check(network.spec)
    path = folder.file(exporter.file_name)
    options = options_for(exporter, network.spec, options)
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's exporters warn of things that only its developers can act on
        written = Path(scratch, exporter.file_name)
        try:
            exporter.write(network, options, written)
        except OSError as error:
            error.filename = error.filename or str(written)  # the error of a full disk has no file name
            raise
        files = sorted(Path(scratch).iterdir())
        metadata = {"file": path.name, "format": name} | exporter.describe(network, options, written)
        write_json(Path(scratch, METADATA_FILE), metadata)
        is_judged_by_map = is_scored and options.precision != "fp32"
        verdict = check_export(network, exporter.load(written), exporter, options, path, is_judged_by_map)
        if verdict is None and not is_judged_by_map:
            verdict = _check_raw_outputs(network, exporter, options, path)

        others = _other_exports(folder, path.name)
        for file in files:
            folder.write(path if file == written else folder.file(file.name), file.read_bytes())
        folder.write_json(METADATA_FILE, metadata | ({OTHER_EXPORTS_KEY: others} if others else {}), indent=1)
    log.info(f"Wrote {path}." + (f" Run on test pictures, {verdict}." if verdict else ""))
    return path
