"""report.html: one or several runs in a single file that needs no network."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.common.files import write_text
from toolkit.training.report.markup import document, tag
from toolkit.training.report.records import RunRecord
from toolkit.training.report.sections import meshes, overview, pictures, plots, results, settings


def write_report(path: Path, runs: Sequence[RunRecord]) -> None:
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    order = (
        (results, meshes, pictures, plots, settings) if len(runs) == 1 else (settings, results, plots, meshes, pictures)
    )
    sections = (section(runs) for section in (overview, *order))
    write_text(path, document(title, tag("main", tag("h1", title), *sections, class_="plainloop"), "report.css"))
