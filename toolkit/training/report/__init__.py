"""report.html: one or several runs in a single file that needs no network."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.common.files import write_text
from toolkit.training.report.contents import Report
from toolkit.training.report.records import RunRecord
from toolkit.training.report.templating import render


def write_report(path: Path, runs: Sequence[RunRecord]) -> None:
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    write_text(path, render("report.html", title=title, report=Report(runs)))


def notebook_html(run: RunRecord) -> str:
    return str(render("notebook.html", report=Report([run]), with_meshes=True))
