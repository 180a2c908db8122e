"""What a report shows of its runs. The templates lay it out."""

import base64
import io
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup
from PIL import Image

from toolkit.common.errors import InputError
from toolkit.training.report.charts import chart, color
from toolkit.training.report.comparison import ArmTables
from toolkit.training.report.mesh_view import MeshView
from toolkit.training.report.records import RunRecord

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


class Report(ArmTables):
    """Of each arm, the first run gives the pictures and the meshes."""

    color = staticmethod(color)

    def __init__(self, runs: Sequence[RunRecord]) -> None:
        super().__init__(runs)
        self.compares, self._shown = len(runs) > 1, [arm.runs[0] for arm in self.arms]
        self._drawn_assets = 1 if self.compares else _DRAWN_ASSETS

    def charts(self, machine: bool) -> list[Markup]:
        """Of speed and memory, or of all other metrics."""
        names = (name for name in self.metrics if name.endswith(_ABOUT_THE_MACHINE) == machine)
        curves = {name: [arm.curve(name) for arm in self.arms] for name in names}
        return [chart(name, each) for name, each in curves.items() if sum(map(len, each)) > 1]

    def pictures(self) -> list[Figure]:
        shown = ((run, path) for run in self._shown for path in (*run.previews[-1:], *run.other_pictures))
        return [_picture(path, self._caption(run, path.name)) for run, path in shown]

    def earlier_previews(self) -> list[Figure]:
        earlier = [] if self.compares else self.runs[0].previews[:-1]
        return [_picture(path, path.name) for path in earlier[:: -(-len(earlier) // _EARLIER_PREVIEWS) or 1]]

    @cached_property
    def meshes(self) -> list[MeshFigure | None]:
        """Each arm's whole surface."""
        return [self._mesh(run, path, path.name) if (path := run.mesh) else None for run in self._shown]

    def assets(self) -> list[MeshFigure]:
        """The newest exports, of which a comparison draws one for each arm."""
        drawn = ((run, asset) for run in self._shown for asset in run.assets[: self._drawn_assets])
        return [self._mesh(run, asset.path, asset.name, asset.plan) for run, asset in drawn]

    def older_assets(self) -> list[str]:
        return [self._caption(run, asset.name) for run in self._shown for asset in run.assets[self._drawn_assets :]]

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
