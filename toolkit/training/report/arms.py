"""The arms of an ablation: runs that differ only in their seed, with the mean and the spread of their results."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

from toolkit.training.report.records import RunRecord

_OF_THE_MACHINE = "threads", "workers", "prefetch_gb", "timeout_minutes", "trackers", "checkpoint_every", "keep_last"
_OF_ONE_RUN = {f"run.{key}" for key in ("seed", "dir", "resume", "max_minutes", "stop_at_step", *_OF_THE_MACHINE)}


class Estimate(NamedTuple):
    mean: float
    deviation: float | None  # the sample's standard deviation, with n − 1
    runs: int

    @staticmethod
    def of(values: Sequence[float]) -> "Estimate":
        return Estimate(fmean(values), stdev(values) if len(values) > 1 else None, len(values))

    def text(self, expected_runs: int) -> str:
        spread = "" if self.deviation is None else f" ± {self.deviation:.2g}"
        return f"{self.mean:.4g}{spread}" + f" ({self.runs} of {expected_runs} runs)" * (self.runs < expected_runs)


@dataclass
class Arm:
    name: str
    runs: list[RunRecord]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """With a list of the values in which its runs differ."""
        columns = {key: [run.settings.get(key) for run in self.runs] for key in self.runs[0].settings}
        return {key: each[0] if each.count(each[0]) == len(each) else each for key, each in columns.items()}

    @cached_property
    def results(self) -> dict[str, Estimate]:
        """Of each metric's last value, and of the evaluations."""
        found = [run.last_values | run.scores for run in self.runs]
        return {name: Estimate.of([each[name] for each in found if name in each]) for name in in_any(found)}

    def curve(self, metric: str) -> list[tuple[int, float, float]]:
        """Step, mean and standard deviation, at the steps that all of its runs logged."""
        curves = [dict(run.curves.get(metric, ())) for run in self.runs]
        if len(curves) == 1:
            return [(step, value, 0) for step, value in curves[0].items()]
        shared = (step for step in curves[0] if all(step in curve for curve in curves))
        return [(step, fmean(values := [curve[step] for curve in curves]), stdev(values)) for step in shared]


def group_into_arms(runs: Sequence[RunRecord]) -> list[Arm]:
    """A run that is unfinished, changed on the way, has another recipe.py or repeats a seed is no replicate."""
    groups: dict[tuple[str, int], list[RunRecord]] = {}
    repeats: Counter[tuple[str, str]] = Counter()
    for run in runs:
        settings = {key: value for key, value in run.settings.items() if key not in _OF_ONE_RUN}
        progress = None if run.summary["status"] == "finished" else (run.summary["status"], run.summary["step"])
        method = json.dumps(
            [settings, run.source, progress, run.changed_on_the_way and run.name], sort_keys=True, default=str
        )
        repeats[replicate := (method, str(run.settings.get("run.seed")))] += 1
        groups.setdefault((method, repeats[replicate]), []).append(run)
    return [Arm(_name([run.name for run in group], runs), group) for group in groups.values()]


def in_any(collections: Iterable[Iterable[str]]) -> list[str]:
    """In the order of their first appearance."""
    return list(dict.fromkeys(name for names in collections for name in names))


def _name(names: list[str], runs: Sequence[RunRecord]) -> str:
    """seed-1/a and seed-2/a give seed-*/a, unless that would match further `runs`."""
    start = os.path.commonprefix(names)  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    matching = sum(run.name.startswith(start) and run.name.endswith(end) for run in runs)
    return f"{start}*{end}" if (start or end) and matching == len(names) > 1 else ", ".join(names)
