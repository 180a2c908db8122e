"""The parts of a report. Each takes the runs, and is empty if they have nothing for it."""

import base64
import io
import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from PIL import Image

from toolkit.common.errors import InputError
from toolkit.training.report.charts import chart, color
from toolkit.training.report.markup import Markup, join, tag
from toolkit.training.report.mesh_view import MeshView
from toolkit.training.report.records import RunRecord

Runs = Sequence[RunRecord]
_LARGEST_PICTURE_BYTES, _LARGEST_PICTURE_SIZE = 300_000, (2000, 4000)
_EARLIER_PREVIEWS = 3
_ABOUT_THE_MACHINE = ("_per_second", "data_wait_share", "load_and_augment_seconds", "memory_gb", "skipped_updates")


def overview(runs: Runs) -> Markup:
    rows = [tag("tr", *(tag("th", title) for title in ("Run", "Status", "Steps", "Time", "Device", "Processes")))]
    for index, run in enumerate(runs):
        summary = run.summary
        time = timedelta(seconds=round(summary["seconds"]))
        cells = f"{summary['step']:,}", time, run.environment.get("device", ""), summary.get("processes", "")
        status = tag("td", summary["status"], class_=summary["status"])
        rows.append(tag("tr", tag("td", _label(runs, index)), status, *(tag("td", cell) for cell in cells)))
    errors = (tag("pre", f"{run.name}: {run.error}") for run in runs if run.error)
    return join([tag("table", *rows), *errors])


def results(runs: Runs) -> Markup:
    """The last value of each metric. Those of evaluations come first, and the others are folded away."""
    columns = [{name: f"{curve[-1][1]:.4g}" for name, curve in run.curves.items()} for run in runs]
    names = _metric_names(runs)
    main = [name for name in names if _is_headline(runs, name)]
    others = _folded("Other metrics", _table(runs, [name for name in names if name not in main], columns))
    return _section("Results", _table(runs, main, columns), others)


def plots(runs: Runs) -> Markup:
    def grid(names: Iterable[str]) -> Markup:
        charts = [chart(name, [run.curves.get(name, []) for run in runs]) for name in names]
        return tag("div", *charts, class_="charts") if charts else Markup()

    names = [name for name in _metric_names(runs) if sum(len(run.curves.get(name, ())) for run in runs) > 1]
    machine = [name for name in names if name.endswith(_ABOUT_THE_MACHINE)]
    legend = tag("p", *(_label(runs, index) for index in range(len(runs)))) if len(runs) > 1 and names else Markup()
    method = grid(name for name in names if name not in machine)
    return _section("Curves", legend, method, _folded("Speed and memory", grid(machine)))


def pictures(runs: Runs) -> Markup:
    parts = []
    for run in runs:
        earlier, prefix = run.previews[:-1], f"{run.name}: " * (len(runs) > 1)
        parts += [_picture(path, prefix + path.name) for path in (*run.previews[-1:], *run.other_pictures)]
        if len(runs) == 1:
            spaced = earlier[:: -(-len(earlier) // _EARLIER_PREVIEWS) or 1]
            parts.append(_folded("Earlier previews", join(_picture(path, path.name) for path in spaced)))
    return _section("Previews", *parts)


def meshes(runs: Runs) -> Markup:
    figures = []
    for run in runs:
        if path := run.mesh:
            try:
                view = MeshView(path, run.folder).frame()
            except InputError as error:
                view = tag("p", error)
            figures.append(tag("figure", tag("figcaption", f"{run.name}: " * (len(runs) > 1), path.name), view))
    return _section("Mesh", tag("div", *figures, class_="meshes") if figures else Markup())


def settings(runs: Runs) -> Markup:
    columns = [{key: _as_typed(value) for key, value in run.settings.items()} for run in runs]
    keys = sorted(dict.fromkeys(key for column in columns for key in column), key=lambda key: key.startswith("run."))
    differing = [key for key in keys if key != "run.dir" and len({column.get(key) for column in columns}) > 1]
    everything = _folded("All settings", _table(runs, keys, columns))
    if len(runs) == 1:
        command = runs[0].environment.get("command", [])
        by_hand = command and command[0].endswith(".py") and "ipykernel" not in command[0]
        return _section("Settings", tag("pre", shlex.join(command)) if by_hand else Markup(), everything)
    return _section("Settings that differ", _table(runs, differing, columns) or tag("p", "None."), everything)


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _metric_names(runs: Runs) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.curves)
    return sorted(names, key=lambda name: (name != "loss", not _is_headline(runs, name)))


def _is_headline(runs: Runs, name: str) -> bool:
    return name == "loss" or any(name in run.summary.get("reported", ()) for run in runs)


def _label(runs: Runs, index: int) -> Markup:
    return tag("span", tag("i", style=f"background: {color(index)}"), runs[index].name, class_="run")


def _table(runs: Runs, keys: Sequence[str], columns: Sequence[Mapping[str, str]]) -> Markup:
    head = [tag("tr", tag("th"), *(tag("th", _label(runs, index)) for index in range(len(runs))))] * (len(runs) > 1)
    rows = [tag("tr", tag("th", key), *(tag("td", column.get(key, "–")) for column in columns)) for key in keys]
    return tag("table", *head, *rows) if rows else Markup()


def _section(title: str, *parts: Markup) -> Markup:
    return tag("section", tag("h2", title), *parts) if any(parts) else Markup()


def _folded(title: str, content: Markup) -> Markup:
    return tag("details", tag("summary", title), content) if content else Markup()


def _picture(path: Path, caption: str) -> Markup:
    try:
        content, kind = path.read_bytes(), "png"
        if len(content) > _LARGEST_PICTURE_BYTES:
            with Image.open(path) as image:
                image.thumbnail(_LARGEST_PICTURE_SIZE)
                image.convert("RGB").save(smaller := io.BytesIO(), kind := "jpeg", quality=88)
            content = smaller.getvalue()
    except (OSError, Image.DecompressionBombError) as error:
        return tag("p", f"{caption} cannot be read: {error}")
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return tag("figure", tag("figcaption", caption), tag("img", src=source, alt=caption))
