"""--mode self-test."""

import logging
from typing import Any

from ssd.benchmark.self_test import FAILED, PASSED, SKIPPED, run_checks
from ssd.console import show_table
from ssd.errors import UserError
from ssd.runtime.ranks import Ranks
from ssd.runtime.runtime import choose_runtime
from ssd.settings.schema import Settings
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    folder, runtime = RunFolder(settings), choose_runtime(settings, ranks)
    facts = runtime.summary()
    log.info("Environment: " + ", ".join(f"{name} {value}" for name, value in facts["environment"].items()))
    checks = run_checks(settings, runtime)
    show_table(["check", "status", "detail"], [(c.name, c.status, c.detail) for c in checks], text_columns=3)
    folder.write_config(settings)
    rows = [{"name": check.name, "status": check.status, "detail": check.detail} for check in checks]
    summary = folder.write_summary({"checks": rows} | facts)
    if broken := [check for check in checks if check.status == FAILED and check.is_default]:
        raise UserError(
            f"A default path fails on this machine: {'; '.join(f'{c.name} ({c.detail})' for c in broken)}. "
            f"Attach {folder.file('summary.json')} to a bug report. docs/gpu.md has the flags that avoid each path."
        )
    if not any(check.status == PASSED for check in checks):
        raise UserError("No path could be tried, so nothing is known of this machine. Try again when it is idle.")
    if untried := [check.name for check in checks if check.status == SKIPPED and check.is_default]:
        log.warning(f"These default paths could not be tried: {', '.join(untried)}. Try again on an idle machine.")
    log.info(f"Every default path that could be tried works. See {folder.file('summary.json')}")
    return summary
