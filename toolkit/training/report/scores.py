"""What a recipe's evaluate verb found, kept with its run."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.common.errors import InputError
from toolkit.common.results import is_run_folder
from toolkit.training.report import write_report
from toolkit.training.report.records import SCORES, read_runs
from toolkit.training.settings import Settings, flatten


def keep_scores(
    run_folder: Path | None,
    title: str,
    scores: Mapping[str, Any],
    settings: Settings | Mapping[str, Any] | None = None,
    files: Sequence[str] = (),
) -> None:
    """Add an evaluation's numbers to its run's report and comparisons, as TITLE/NAME. Call it on the main process.

    They hold until the next of that `title`, until the run trains on, or until one of its scored `files` changes. A
    comparison says if its runs were scored with different `settings`, other than those that each was trained with.
    """
    if run_folder is None or not is_run_folder(run_folder):
        return
    (run,) = read_runs([run_folder])
    numbers = {name: x for name, x in flatten(scores).items() if isinstance(x, int | float) and math.isfinite(x)}
    if isinstance(settings, Settings):
        settings = settings.model_dump(mode="json", exclude={"run", "out"})
    given = {key: x for key, x in flatten(settings or {}).items() if key not in run.settings or run.settings[key] != x}
    row = {"title": title, "step": run.summary["step"], "scores": numbers, "settings": given}
    row["files"] = {name: run.checksum(name) for name in files}
    try:
        with (run.folder / SCORES).open("a") as file:
            file.write(f"\n{json.dumps(row, default=str)}")  # the line before may have been cut short
        if run.summary["status"] != "running":
            write_report(run.folder / "report.html", [run])
    except (OSError, InputError) as error:  # a run that is only readable can still be scored
        warnings.warn(f"The run's report lacks these scores: {error}", stacklevel=2)
