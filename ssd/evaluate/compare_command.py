"""The compare command, which sets several runs side by side and names the best. It does not import torch."""

import logging
from typing import Any

from ssd.console import map_text, show_table
from ssd.evaluate.comparison import (
    comparison_limits,
    different_data_warning,
    differing_settings,
    read_runs,
    run_summary,
    verdict,
)
from ssd.report.comparison_page import comparison_view
from ssd.report.page import render_page
from ssd.runtime.ranks import Ranks
from ssd.settings.schema import Settings
from ssd.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def run(settings: Settings, ranks: Ranks) -> dict[str, Any]:
    """Compare the folders in --runs, write report.html and summary.json, and return the summary."""
    runs, skipped = read_runs(settings.runs)
    folder = RunFolder(settings)
    rows = [[r.name, r.status, map_text(r.metrics) if r.metrics else "-"] for r in runs]
    show_table(["run", "status", "mAP"], rows, text_columns=3)
    notes = comparison_limits(runs)
    for note in notes:
        log.info(note)
    warnings = [f"{name} is left out. {reason}" for name, reason in skipped.items()]
    if data_warning := different_data_warning(runs):
        log.warning(data_warning)
        warnings.insert(0, data_warning)
    for caveat in (f"{run.name}: {caveat}" for run in runs for caveat in run.summary.caveats):
        log.warning(caveat)
        warnings.append(caveat)
    decision = verdict(runs, same_data=not data_warning)
    log.info(decision.reason)

    page = render_page("Comparison", {}, comparison=comparison_view(runs, decision, warnings, notes))
    log.info(f"See {folder.write(folder.file('report.html'), page)}")
    folder.write_config(settings)
    return folder.write_summary({
        "winner": decision.winner,
        "verdict": decision.reason,
        "runs": list(map(run_summary, runs)),
        "skipped": skipped,
        "same_data": not data_warning,
        "warnings": warnings,
        "differing_settings": differing_settings(runs),
    })  # fmt: skip
