"""Making a prepared scene, and sharing it."""

import hashlib
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from toolkit.common.errors import InputError
from toolkit.common.fingerprints import fingerprint_files
from toolkit.common.sharing import OnAll, alone
from toolkit.common.text import read_json
from toolkit.data.listing import files_below
from toolkit.scenes.fusion.picture import draw_start
from toolkit.scenes.fusion.whole_scene import fuse_scene
from toolkit.scenes.loading import with_trained_poses
from toolkit.scenes.preparing import is_prepared
from toolkit.scenes.preparing.writing import FRAME_FOLDERS
from toolkit.scenes.readers import PREPARE_RECORD
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import SceneSettings
from toolkit.scenes.stereo.sharing import Workers
from toolkit.scenes.stored import SCENE_FILE, read_record, save_scene
from toolkit.training.report.records import START_PICTURE
from toolkit.training.settings import flatten

PREPARED = "prepared"
_PLACES, _PARTIAL, _MATCHED = ("path", "images"), ".preparing-", ".stereo-for-"
_METHOD = 5  # raise it when the same capture and settings come to give another scene


def make_prepared(
    scene: Scene, data: SceneSettings, folder: Path, checkpoint: Path | None = None, on_all: OnAll = alone
) -> None:
    """Correct, fuse and write the `scene` that was read with `data`. A `checkpoint` keeps its poses."""
    matched = folder.with_name(f"{_MATCHED}{folder.name}")
    scene = fuse_scene(scene.with_fingerprints(), data, Workers(matched, on_all))
    with _replacing(folder) as partial:
        save_scene(with_trained_poses(scene, checkpoint) if checkpoint else scene, partial, _settings(data))
        if scene.start:
            draw_start(scene, partial / START_PICTURE)
    if scene.start:
        print(f"A picture of the start is {folder / START_PICTURE}", flush=True)
    shutil.rmtree(matched, ignore_errors=True)


def link_scene(source: Path, target: Path, optional: bool = False) -> None:
    """Hard links where the file system has them, and else copies. No file of a prepared scene is ever rewritten."""

    def link(original: str, copy: str) -> None:
        try:
            os.link(original, copy)
        except OSError:
            shutil.copyfile(original, copy)

    with suppress(*[OSError] * optional), _replacing(target) as partial:
        shutil.copytree(source, partial, copy_function=link)


def is_usable(folder: Path) -> bool:
    return (folder / SCENE_FILE).is_file() and read_record(folder / SCENE_FILE).is_whole(folder)


def check_replaceable(folder: Path) -> None:
    """Call it with the run's lock held, as it also removes what a killed preparation left."""
    for stale in folder.parent.glob(f"{_PARTIAL}*"):
        shutil.rmtree(stale, ignore_errors=True)
    if folder.exists():
        ours = {SCENE_FILE, *read_record(folder / SCENE_FILE).sizes} if (folder / SCENE_FILE).is_file() else set()
        if foreign := sorted(set(files_below(folder)) - ours - ({START_PICTURE} if ours else set())):
            raise InputError(f"{folder / foreign[0]} is of no prepared scene, and would be lost. Move it.")


def warn_if_applied_twice(data: SceneSettings) -> None:
    if data.path and is_prepared(data.path):
        inputs = read_json(data.path / PREPARE_RECORD).get("inputs", {})
        for key in ("every", "downscale", "bounds_scale"):
            if (value := getattr(data, key)) not in (None, 1) and inputs.get(f"data.{key}") == value:
                warnings.warn(f"prepare has applied data.{key}={value:g} already, and it now acts again.", stacklevel=1)


def differences(folder: Path, data: SceneSettings) -> list[str]:
    """The settings with which the scene in `folder` was prepared, as data.KEY=VALUE, where `data` has others."""
    stored = read_record(folder / SCENE_FILE).settings if (folder / SCENE_FILE).is_file() else {}
    now = _settings(data)
    changed = (key for key in stored if key not in _PLACES and now.get(key, stored[key]) != stored[key])
    return [f"data.{key}={json.dumps(stored[key])}" for key in changed]


def shared_place(data: SceneSettings) -> Path | None:
    """Where a folder that `prepare` wrote keeps its scene for these settings and its present files."""
    if not (data.path and is_prepared(data.path)):
        return None
    read = ("meta_data.json", "points.ply", *(f"{folder}/" for folder in (*FRAME_FOLDERS, *data.maps)))
    names = sorted(name for name in files_below(data.path) if name.startswith(read))
    settings = {key: value for key, value in _settings(data).items() if key not in _PLACES}
    key = json.dumps([_METHOD, settings, fingerprint_files(data.path / name for name in names)])
    return data.path / PREPARED / hashlib.sha256(key.encode()).hexdigest()[:12]


def _settings(data: SceneSettings) -> dict[str, object]:
    return flatten(data.model_dump(mode="json"))


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """A new path, which takes the place of `folder` if the block succeeds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=folder.parent) as scratch:
        yield Path(scratch, "new")
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(folder)
