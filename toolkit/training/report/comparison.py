"""An ablation as one table: for a terminal, a spreadsheet and Python."""

import csv
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from toolkit.common.errors import InputError
from toolkit.common.files import as_spreadsheet_text
from toolkit.training.report.arms import group_into_arms, in_any
from toolkit.training.report.records import RunRecord, read_runs, without_strays

Table = dict[str, list[str | None]]  # by row, with a cell for each arm


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare_runs` returns."""

    rows: list[dict[str, Any]]
    """For each arm: `arm`, `runs`, the settings that differ, and each result's mean `NAME`, `NAME std` and `NAME n`."""
    text: str
    """The table of each arm's mean ± standard deviation, as which it prints."""

    def __repr__(self) -> str:
        return self.text


class ArmTables:
    def __init__(self, runs: Sequence[RunRecord]) -> None:
        self.runs, self.arms = runs, group_into_arms(runs)
        reported = {"loss", *in_any(run.summary.get("reported", ()) for run in runs)}
        names = in_any(run.curves for run in runs)
        self.metrics = sorted(names, key=lambda name: (name != "loss", name not in reported))
        self.headlines = [*in_any(run.scores for run in runs), *(name for name in self.metrics if name in reported)]

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for arm in self.arms:
            row = {"arm": arm.name, "runs": len(arm.runs)} | {key: arm.settings.get(key) for key in self.differences}
            for name in self.headlines:
                row |= zip((name, f"{name} std", f"{name} n"), arm.results.get(name, (None, None, 0)), strict=True)
            rows.append(row)
        return rows

    def text(self) -> str:
        head: Table = {"": [arm.name for arm in self.arms], "runs": [str(len(arm.runs)) for arm in self.arms]}
        rows = [*head.items(), *self.differences.items(), *self.results(self.headlines).items()]
        lines = [[title, *("-" if cell is None else cell for cell in cells)] for title, cells in rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return "\n".join([*table, *(f"note: {note}" for note in self.notes)])

    def results(self, names: Iterable[str]) -> Table:
        return {
            name: [arm.results[name].text(len(arm.runs)) if name in arm.results else None for arm in self.arms]
            for name in names
        }

    @cached_property
    def settings(self) -> Table:
        columns = [{key: _as_typed(value) for key, value in arm.settings.items()} for arm in self.arms]
        run_keys_last = sorted(in_any(columns), key=lambda key: key.startswith("run."))
        return {key: [column.get(key) for column in columns] for key in run_keys_last}

    @property
    def differences(self) -> Table:
        return {key: cells for key, cells in self.settings.items() if key != "run.dir" and len(set(cells)) > 1}

    @property
    def notes(self) -> list[str]:
        """What would make the table mislead."""
        unfinished = (run for run in self.runs if run.summary["status"] != "finished")
        notes = [f"{run.name} is {run.summary['status']} at step {run.summary['step']}." for run in unfinished]
        notes += [f"{run.name} may have changed its method on the way." for run in self.runs if run.changed_on_the_way]
        if len({run.source for run in self.runs}) > 1:
            notes.append("The runs' recipe.py files differ.")
        for title in in_any(run.evaluations for run in self.runs):
            used = [run.evaluations[title]["settings"] for run in self.runs if title in run.evaluations]
            if keys := [key for key in in_any(used) if any(each.get(key) != used[0].get(key) for each in used)]:
                notes.append(f"The scores of {title} were computed with different {', '.join(keys)}.")
        return notes


def compare_runs(folders: Iterable[str | Path]) -> Comparison:
    """Group the runs that differ only in their seed, as `toolkit report` does."""
    if isinstance(folders, str | Path) or not (paths := sorted(map(Path, folders))):
        raise InputError("compare_runs takes a list of run folders, such as Path('runs').glob('*').")
    tables = ArmTables(read_runs(without_strays(paths)))
    return Comparison(tables.rows(), tables.text())


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        for cells in (rows[0], *(row.values() for row in rows)):
            typed = (each if each is None or isinstance(each, float) else _as_typed(each) for each in cells)
            csv.writer(file).writerow(as_spreadsheet_text(each) if isinstance(each, str) else each for each in typed)


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
