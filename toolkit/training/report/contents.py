"""What a report shows of its runs. The templates lay it out."""

import base64
import io
import json
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup
from PIL import Image

from toolkit.common.errors import InputError
from toolkit.training.report.charts import chart, color
from toolkit.training.report.mesh_view import MeshView
from toolkit.training.report.records import RunRecord

Table = dict[str, list[str | None]]  # by row, with a cell for each run
_MAX_PICTURE_BYTES, _MAX_PICTURE_SIZE = 300_000, (2000, 4000)
_EARLIER_PREVIEWS = 3
_DRAWN_ASSETS = 3  # each adds a few MB
_ABOUT_THE_MACHINE = ("_per_second", "data_wait_share", "load_and_augment_seconds", "memory_gb", "skipped_updates")


class Figure(NamedTuple):
    caption: str
    content: str = ""  # a picture's data URL
    error: str = ""


class MeshFigure(NamedTuple):
    caption: str
    view: MeshView | None
    error: str = ""
    plan: Figure | None = None


class Report:
    color = staticmethod(color)

    def __init__(self, runs: Sequence[RunRecord]) -> None:
        self.runs, self.compares = runs, len(runs) > 1
        self._drawn_assets = 1 if self.compares else _DRAWN_ASSETS
        self._headlines = {"loss", *(name for run in runs for name in run.summary.get("reported", ()))}
        names = dict.fromkeys(name for run in runs for name in run.curves)
        self._metrics = sorted(names, key=lambda name: (name != "loss", name not in self._headlines))

    def last_values(self, headline: bool) -> Table:
        """Of the loss and the evaluations' results, or of all other metrics."""
        columns = [{name: f"{curve[-1][1]:.4g}" for name, curve in run.curves.items()} for run in self.runs]
        names = (name for name in self._metrics if (name in self._headlines) == headline)
        return {name: [column.get(name) for column in columns] for name in names}

    def charts(self, machine: bool) -> list[Markup]:
        """Of speed and memory, or of all other metrics."""
        names = (name for name in self._metrics if name.endswith(_ABOUT_THE_MACHINE) == machine)
        curves = {name: [run.curves.get(name, []) for run in self.runs] for name in names}
        return [chart(name, each) for name, each in curves.items() if sum(map(len, each)) > 1]

    def pictures(self) -> list[Figure]:
        shown = ((run, path) for run in self.runs for path in (*run.previews[-1:], *run.other_pictures))
        return [_picture(path, self._caption(run, path.name)) for run, path in shown]

    def earlier_previews(self) -> list[Figure]:
        earlier = [] if self.compares else self.runs[0].previews[:-1]
        return [_picture(path, path.name) for path in earlier[:: -(-len(earlier) // _EARLIER_PREVIEWS) or 1]]

    @cached_property
    def meshes(self) -> list[MeshFigure | None]:
        """Each run's whole surface."""
        return [self._mesh(run, path, path.name) if (path := run.mesh) else None for run in self.runs]

    def assets(self) -> list[MeshFigure]:
        """The newest exports, of which a comparison draws one for each run."""
        drawn = ((run, asset) for run in self.runs for asset in run.assets[: self._drawn_assets])
        return [self._mesh(run, asset.path, asset.name, asset.plan) for run, asset in drawn]

    def older_assets(self) -> list[str]:
        return [self._caption(run, asset.name) for run in self.runs for asset in run.assets[self._drawn_assets :]]

    @cached_property
    def settings(self) -> Table:
        columns = [{key: _as_typed(value) for key, value in run.settings.items()} for run in self.runs]
        keys = dict.fromkeys(key for column in columns for key in column)
        run_keys_last = sorted(keys, key=lambda key: key.startswith("run."))
        return {key: [column.get(key) for column in columns] for key in run_keys_last}

    @property
    def differing_settings(self) -> Table:
        return {key: cells for key, cells in self.settings.items() if key != "run.dir" and len(set(cells)) > 1}

    @property
    def command(self) -> str:
        """The first run's, unless a notebook started it."""
        words = self.runs[0].environment.get("command", [])
        return shlex.join(words) if words and words[0].endswith(".py") and "ipykernel" not in words[0] else ""

    def _caption(self, run: RunRecord, name: str) -> str:
        return f"{run.name}: {name}" if self.compares else name

    def _mesh(self, run: RunRecord, path: Path, name: str, plan: Path | None = None) -> MeshFigure:
        caption, picture = self._caption(run, name), _picture(plan, plan.name) if plan and plan.is_file() else None
        try:
            return MeshFigure(caption, MeshView(path, run.folder), plan=picture)
        except InputError as error:
            return MeshFigure(caption, None, str(error))


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _picture(path: Path, caption: str) -> Figure:
    try:
        content, kind = path.read_bytes(), "png"
        if len(content) > _MAX_PICTURE_BYTES:
            with Image.open(path) as image:
                image.thumbnail(_MAX_PICTURE_SIZE)
                image.convert("RGB").save(smaller := io.BytesIO(), kind := "jpeg", quality=88)
            content = smaller.getvalue()
    except (OSError, Image.DecompressionBombError) as error:
        return Figure(caption, error=str(error))
    return Figure(caption, f"data:image/{kind};base64,{base64.b64encode(content).decode()}")
