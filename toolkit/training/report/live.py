"""The report of a run that is still training: as report.html, which a browser reloads, and in a notebook's cell."""

import multiprocessing
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.common.progress_bars import in_a_notebook
from toolkit.training.report import write_report
from toolkit.training.report.contents import Report
from toolkit.training.report.records import read_runs
from toolkit.training.report.templating import render

_SECONDS = 10  # between updates, at least
_SHARE = 0.01  # of the run's time that they may take


class LiveReport:
    def __init__(self, folder: Path) -> None:
        self._folder, self._next = folder, 0.0
        self._cell: Any = None

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def update(self, summary: Mapping[str, Any]) -> None:
        """`summary` has what is newer than summary.json."""
        started, (run,) = time.monotonic(), read_runs([self._folder])
        first, self._next = not self._next, started + _SECONDS
        run.summary |= summary
        write_report(self._folder / "report.html", [run])
        # A rank that notebook_launcher forked cannot own a display.
        if in_a_notebook() and multiprocessing.parent_process() is None:
            page = {"text/html": str(render("notebook.html", report=Report([run]), with_meshes=False))}
            if self._cell is None:
                self._cell = sys.modules["IPython.display"].display(page, raw=True, display_id=True)
            else:
                self._cell.update(page, raw=True)
        if not first:  # which also compiles the templates
            self._next = max(self._next, started + (time.monotonic() - started) / _SHARE)
