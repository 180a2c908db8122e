"""What a run folder says about its run, whether that has ended or not."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from toolkit.common.errors import InputError
from toolkit.common.files import file_checksum
from toolkit.common.text import MAX_SETTINGS_BYTES, check_yaml_size, read_json, read_text
from toolkit.common.warning_log import START_OF_A_RUN, WARNING
from toolkit.training.settings import flatten

Curve = list[tuple[int, float]]
SCORES = "scores.jsonl"
START_PICTURE = "start.png"  # in a prepared scene


def transform_file(asset: Path) -> Path:
    return asset.with_name(f"{asset.name}.transform.json")


class AssetPreview(NamedTuple):
    """A run's own copy of an export, upright and in metres."""

    path: Path  # previews/asset*.glb

    @property
    def plan(self) -> Path:
        return self.path.with_name(f"floor-plan{self.path.stem.removeprefix('asset')}.png")

    @property
    def name(self) -> str:
        """Of the export: its path from the run folder, or its whole path if it lies elsewhere."""
        beside = transform_file(self.path)
        return (read_json(beside) if beside.is_file() else {}).get("name", self.path.name)


@dataclass
class RunRecord:
    folder: Path
    name: str

    def __post_init__(self) -> None:
        path = self.folder / "summary.json"
        summary = read_json(path) if path.is_file() else None
        if not (isinstance(summary, dict) and {"status", "step", "seconds", "metrics"} <= summary.keys()):
            inner = sorted(self.folder.glob("*/summary.json"))
            advice = f"Did you mean {inner[-1].parent}?" if inner else "Name a folder that holds a run's summary.json."
            raise InputError(
                f"{self.folder} {'is no run folder' if self.folder.exists() else 'does not exist'}. {advice}"
            )
        self.summary: dict[str, Any] = summary

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """Each metric's finite values, by step."""
        curves: dict[str, Curve] = {}
        for row in self._rows("metrics.jsonl"):
            step = row.pop("step")
            for name, value in row.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    curves.setdefault(name, []).append((step, value))
        return curves

    @cached_property
    def last_values(self) -> dict[str, float]:
        """Without the metrics whose last value was not finite."""
        last = {name: (row["step"], value) for row in self._rows("metrics.jsonl") for name, value in row.items()}
        return {name: curve[-1][1] for name, curve in self.curves.items() if curve[-1] == last[name]}

    @cached_property
    def evaluations(self) -> dict[str, dict[str, Any]]:
        """The newest of each title that `keep_scores` stored since the run last trained, or its scored file changed."""
        current = (row for row in self._rows(SCORES) if row["step"] == self.summary["step"])
        newest = {row["title"]: row for row in current if {"title", "scores", "settings", "files"} <= row.keys()}
        return {
            title: row
            for title, row in newest.items()
            if all(self.checksum(name) == checksum for name, checksum in row["files"].items())
        }

    def checksum(self, name: str) -> str:
        return file_checksum(path) if (path := self.folder / name).is_file() else ""

    @property
    def changed_on_the_way(self) -> bool:
        """Whether it may have been trained by other settings or code than its last."""
        return bool(self.settings.get("run.allow_changes")) or any(self.folder.glob("recipe-until-*.py"))

    @property
    def scores(self) -> dict[str, float]:
        return {f"{title}/{name}": x for title, row in self.evaluations.items() for name, x in row["scores"].items()}

    def _rows(self, name: str) -> Iterator[dict[str, Any]]:
        path = self.folder / name
        for line in path.read_text(errors="replace").splitlines() if path.is_file() else ():
            with suppress(ValueError, KeyError, TypeError):  # the line that a kill cut short
                row = json.loads(line)
                yield row | {"step": int(row["step"])}

    @cached_property
    def source(self) -> str:
        return self.checksum("recipe.py")

    @cached_property
    def settings(self) -> dict[str, Any]:
        if not (path := self.folder / "config.yaml").is_file():
            return {}
        try:
            check_yaml_size(text := read_text(path, MAX_SETTINGS_BYTES), path)
            return flatten(yaml.safe_load(text))
        except (yaml.YAMLError, AttributeError):
            raise InputError(f"{path} does not hold settings. Restore it from a checkpoint's config.yaml.") from None

    @cached_property
    def environment(self) -> dict[str, Any]:
        return read_json(path) if (path := self.folder / "environment.json").is_file() else {}

    @property
    def duration(self) -> timedelta:
        return timedelta(seconds=round(self.summary["seconds"]))

    @property
    def time_left(self) -> timedelta | None:
        """Of its steps, at their latest pace. Only a run that reports on itself knows how many it has."""
        left, pace = self.summary.get("steps", 0) - self.summary["step"], self.curves.get("steps_per_second")
        return timedelta(seconds=round(left / max(pace[-1][1], 1e-9))) if left > 0 and pace else None

    @property
    def error(self) -> str:
        path = self.folder / "error.txt"
        return path.read_text(errors="replace") if self.summary["status"] == "failed" and path.is_file() else ""

    @cached_property
    def warnings(self) -> list[str]:
        return read_warnings(self.folder)

    @property
    def previews(self) -> list[Path]:
        """Those of single steps, oldest first."""
        return self._up_to_last_step(".png")

    @property
    def other_pictures(self) -> list[Path]:
        found = (*self.folder.glob("previews/[!.]*.png"), *self.folder.glob("evaluation/final/[!.]*.png"))
        others = (path for path in found if not path.name.startswith(("step-", "floor-plan")))
        start = self.folder.glob(f"prepared/{START_PICTURE}") if self.summary["status"] != "finished" else ()
        return [*sorted(filter(self._is_current, others)), *start]

    @property
    def mesh(self) -> Path | None:
        """The final one, or else the newest on the way."""
        final = self.folder / "mesh.ply"
        return (
            final
            if final.is_file() and self._is_current(final)
            else next(reversed(self._up_to_last_step(".ply")), None)
        )

    @property
    def assets(self) -> list[AssetPreview]:
        """Newest first."""
        found = filter(self._is_current, self.folder.glob("previews/asset*.glb"))
        return list(map(AssetPreview, sorted(found, key=lambda path: path.stat().st_mtime, reverse=True)))

    def _is_current(self, product: Path) -> bool:
        """A run that trained on after its end still has that end's products. Each start writes config.yaml."""
        start = self.folder / "config.yaml"
        return (
            self.summary["status"] == "finished"
            or not start.is_file()
            or product.stat().st_mtime >= start.stat().st_mtime
        )

    def _up_to_last_step(self, suffix: str) -> list[Path]:
        """A run that fell back to an earlier checkpoint still has the files of the steps that it lost."""
        numbered = ((path.stem.removeprefix("step-"), path) for path in self.folder.glob(f"previews/step-*{suffix}"))
        return sorted(path for step, path in numbered if step.isdecimal() and int(step) <= self.summary["step"])


def read_warnings(folder: Path) -> list[str]:
    """Those of train.log, once each, since training last began anew."""
    path = folder / "train.log"
    lines: list[str] = []
    for start in (path.read_text("utf-8", "replace") if path.is_file() else "").split(START_OF_A_RUN):
        if "\nResuming from " not in start:
            lines.clear()
        lines += start.splitlines()
    return list(dict.fromkeys(line.removeprefix(WARNING) for line in lines if line.startswith(WARNING)))


def without_strays(folders: Sequence[Path]) -> Sequence[Path]:
    """A shell's * also finds refused starts and earlier reports."""
    strays = [path for path in folders if path.exists() and not (path / "summary.json").is_file()]
    if len(strays) == len(folders):
        return folders
    for path in strays:
        print(f"note: {path} is no run folder, and is left out.")
    return [path for path in folders if path not in strays]


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Each is named by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder.expanduser())) for folder in folders))  # noqa: PTH100
    shared = os.path.commonpath([path.parent for path in paths])
    return [RunRecord(path, str(path.relative_to(shared))) for path in paths]
