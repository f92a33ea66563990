"""The self-test: checks which decoders, precisions and ways of running the network work on this machine.

Each of these code paths is tried in a child process, so that a crash or a hang fails only that check.
"""

import json
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from dali_pipelines.probe import dali_import_error, probe
from ssd.console import show_table, track
from ssd.data.loading.decoders import CPU_WINDOW, DECODERS, PILLOW
from ssd.errors import UserError
from ssd.runtime.child import ChildResult, run_python
from ssd.runtime.device import has_native_bf16
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import Runtime, choose_runtime
from ssd.settings.recipes import coco_detectors
from ssd.settings.schema import DeviceSettings, Settings
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
TOTAL_SECONDS = 160.0  # the time limit of the whole self-test
CHECK_SECONDS = 60.0  # the time limit of one check
MIN_SECONDS = 10.0  # with less time left, a child process would not even finish its imports
NO_GPU = "it needs a GPU"


class CodePath(NamedTuple):
    """A way to decode, train or infer that the self-test can try."""

    name: str
    attempt: Callable[[float], ChildResult]  # runs the child process, given a time limit in seconds
    is_default: bool = False  # a run uses it without any flag
    obstacle: str = ""  # why it can't be tried on this machine; empty if it can
    is_slow: bool = False  # it gets all the time that is left


class Check(NamedTuple):
    """The outcome of trying one code path. `status` is PASSED, FAILED or SKIPPED."""

    name: str
    status: str
    detail: str
    is_default: bool


def trial_arguments(trial: str, options: dict[str, object]) -> list[str]:
    """Return the Python arguments that run the method `trial` of `Trials` with these settings."""
    return ["-m", "ssd.benchmark.self_test_trials", trial, json.dumps(options)]


def _decoder_paths(runtime: Runtime) -> list[CodePath]:
    """Return one path for each image decoder, in the order in which a run prefers them."""
    no_dali = dali_import_error()
    paths = []
    for decoder in DECODERS:
        obstacle = "" if runtime.on_gpu or decoder in (CPU_WINDOW, PILLOW) else NO_GPU
        if no_dali and decoder != PILLOW:
            obstacle = f"DALI can't be imported: {no_dali}"
        attempt = partial(probe, decoder, runtime.device, anew=True)
        paths.append(CodePath(f"decoder {decoder}", attempt, True, obstacle))
    return paths


def _model_paths(settings: DeviceSettings, runtime: Runtime) -> list[CodePath]:
    """Return the paths of training and inference. Each switches its own options on in plain eager settings."""
    device = {name: getattr(settings, name) for name in ("cuda", "allow_tf32", "data_layout")} | {"loader": "torch"}
    plain = device | {"precision": runtime.precision, "cuda_graph": False, "compile": False, "sparse_heads": False}
    on_gpu = runtime.on_gpu
    needs_gpu = "" if runtime.on_gpu else NO_GPU

    def trial(name: str, **options: object) -> Callable[[float], ChildResult]:
        return partial(run_python, trial_arguments(name, plain | options))

    obstacles = {"fp32": "", "bf16": "" if has_native_bf16(runtime.device) else "this device only emulates it"}
    obstacles["fp16"] = needs_gpu
    precisions = [
        CodePath(f"precision {name}", trial("precision", precision=name), name == runtime.precision, obstacle)
        for name, obstacle in obstacles.items()
    ]
    default_run = {"recipe": "accurate", "backbone": coco_detectors(on_gpu)[0], "cuda_graph": None}
    return [
        CodePath("default training", trial("default_training", **default_run), True),
        *precisions,
        CodePath("runner graph", trial("step", cuda_graph=True), on_gpu, needs_gpu),
        CodePath("sparse heads", trial("step", sparse_heads=True), not on_gpu),
        CodePath("inference", trial("inference"), True),
        CodePath("inference graph", trial("inference", cuda_graph=True), on_gpu, needs_gpu),
        CodePath("runner compiled", trial("step", compile=True, cuda_graph=on_gpu), is_slow=True),
    ]


def _check(path: CodePath, seconds_left: float) -> Check:
    """Try one path. It counts as skipped if it can't run here, or if the time runs out."""
    if path.obstacle or seconds_left < MIN_SECONDS:
        return Check(path.name, SKIPPED, path.obstacle or "no time was left", path.is_default)
    seconds = seconds_left if path.is_slow else min(seconds_left, CHECK_SECONDS)
    result = path.attempt(seconds)
    if result.is_inconclusive:
        return Check(path.name, SKIPPED, f"{result.detail}; the machine may be busy", path.is_default)
    return Check(path.name, PASSED if result.succeeded else FAILED, result.detail, path.is_default)


def _with_default_decoder(decoders: list[Check]) -> list[Check]:
    """Mark the decoder that a run would use as the default: the first that passes, or else the last."""
    taken = next((check for check in decoders if check.status == PASSED), decoders[-1])
    return [check._replace(is_default=check is taken) for check in decoders]


def run_checks(settings: DeviceSettings, runtime: Runtime) -> list[Check]:
    """Try every path within TOTAL_SECONDS, and return the outcomes in the order of the printed table."""
    deadline = time.monotonic() + TOTAL_SECONDS
    paths = _decoder_paths(runtime) + _model_paths(settings, runtime)
    paths = [
        path._replace(obstacle="--no-compile was given") if path.is_slow and settings.compile is False else path
        for path in paths
    ]
    # The default paths go first, in case time runs out.
    ordered = sorted(paths, key=lambda path: not path.is_default)
    results = {path.name: _check(path, deadline - time.monotonic()) for path in track(ordered, len(paths), "Checking")}
    checks = [results[path.name] for path in paths]
    checks[: len(DECODERS)] = _with_default_decoder(checks[: len(DECODERS)])
    if runtime.gpu_problem:
        checks.insert(0, Check("GPU", FAILED, runtime.gpu_problem, True))
    return checks


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Run the self-test and return its summary. Raise a UserError if a default path fails, or if none passes."""
    folder = RunFolder(settings)
    runtime = choose_runtime(settings, ranks)
    facts = runtime.summary()
    log.info("Environment: " + ", ".join(f"{name} {value}" for name, value in facts["environment"].items()))
    checks = run_checks(settings, runtime)
    show_table(["check", "status", "detail"], [(c.name, c.status, c.detail) for c in checks], text_columns=3)
    folder.write_config(settings)
    rows = [{"name": check.name, "status": check.status, "detail": check.detail} for check in checks]
    summary = folder.write_summary({"checks": rows} | facts)
    broken = [check for check in checks if check.status == FAILED and check.is_default]
    if broken:
        failures = "; ".join(f"{check.name} ({check.detail})" for check in broken)
        raise UserError(
            f"A default path fails on this machine: {failures}. "
            f"Attach {folder.file('summary.json')} to a bug report. docs/gpu.md has the flags that avoid each path."
        )
    if not any(check.status == PASSED for check in checks):
        raise UserError("No path could be tried, so nothing is known of this machine. Try again when it is idle.")
    untried = [check.name for check in checks if check.status == SKIPPED and check.is_default]
    if untried:
        log.warning(f"These default paths could not be tried: {', '.join(untried)}. Try again on an idle machine.")
    log.info(f"Every default path that could be tried works. See {folder.file('summary.json')}")
    return summary
