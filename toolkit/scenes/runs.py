"""A run's prepared scene, in its folder prepared/. Runs that share one hold hard links to the same files.

The configs here have the sections `data` and `prepare`.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator

from toolkit.common.errors import InputError
from toolkit.common.files import writing_to
from toolkit.common.results import run_folder_of
from toolkit.common.sharing import OnAll, led_by_main_process
from toolkit.scenes.loading import load_as_trained, load_scene, with_trained_poses
from toolkit.scenes.prepared import (
    PREPARED,
    check_replaceable,
    differences,
    is_usable,
    link_scene,
    make_prepared,
    shared_place,
    warn_if_applied_twice,
)
from toolkit.scenes.preparing import OtherContentError, is_prepared, is_prepared_from, prepare_scene
from toolkit.scenes.readers import BarePicturesError, choose_reader
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import SceneSettings
from toolkit.scenes.stored import SCENE_FILE, open_scene, read_record
from toolkit.training.checkpoints.resume import check_resumable
from toolkit.training.checkpoints.sources import resumed_checkpoint
from toolkit.training.checkpoints.store import list_checkpoints, read_manifest
from toolkit.training.checkpoints.weights import read_weights
from toolkit.training.config.layers import read_settings_file
from toolkit.training.config.recipe_files import recipe_name
from toolkit.training.run.folder import choose_checkpoint, claim_folder
from toolkit.training.settings import RecipeConfig

ConfigT = TypeVar("ConfigT", bound=RecipeConfig)
_POSED = "scene"  # where a video or bare photos get their poses and priors


def scene_for_training(cfg: ConfigT, accelerator: Accelerator) -> tuple[ConfigT, Scene]:
    """`cfg` with its run folder, and that run's prepared scene, which is made if it is missing. Call on all processes.

    A resumed run goes on with its own scene, whatever has become of the files in data.path.
    """
    folder, data, kept = led_by_main_process(accelerator, partial(_find_or_make, cfg, accelerator.device))
    cfg = cfg.model_copy(update={"data": data, "run": cfg.run.model_copy(update={"dir": folder})})
    scene = open_scene(folder / PREPARED / SCENE_FILE)
    note = f"The run goes on with its scene in {folder / PREPARED}. Changes to the capture need a new run.dir."
    return cfg, replace(scene, notes=(*scene.notes, note)) if kept else scene


def scene_of_run(cfg: RecipeConfig) -> Scene:
    """The scene of the trained run in run.dir. Without a prepared one: that in data.path, or its cameras alone."""
    if cfg.run.dir is None or not cfg.run.dir.is_dir():
        raise InputError("This needs a trained run. Set run.dir to its folder.")
    folder, data = run_folder_of(cfg.run.dir) or cfg.run.dir, dict(cfg)["data"]
    trained_with = read_weights(cfg.run.dir, needs_frozen=False)[1].get("config", {}).get("data", {})
    data = _posed_in_run(data, folder) or data
    if is_usable(folder / PREPARED) and _may_go_on(folder, trained_with.get("path"), data, cfg.run.allow_changes):
        return open_scene(folder / PREPARED / SCENE_FILE)
    records = [path for path in (folder / PREPARED / SCENE_FILE, folder / "trained-cameras.json") if path.is_file()]
    try:
        scene = with_trained_poses(load_as_trained(data, cfg.run.dir), cfg.run.dir)
    except InputError as error:
        now = data.model_dump(mode="json")
        if not records or any(
            now.get(key, value) != value for key, value in trained_with.items()
        ):  # as a mistyped path
            raise
        return replace(open_scene(records[0]), notes=(str(error),))
    if records and not cfg.run.allow_changes and (stored := open_scene(records[0])).facts != scene.facts:
        return replace(stored, notes=(f"{data.path} is not the scene that the run was trained on.",))
    return scene


def _posed_in_run(data: SceneSettings, run: Path) -> SceneSettings | None:
    """If data.path is the pictures that this run has posed, or its posed scene from before the run was moved."""
    if data.path and is_prepared(run / _POSED):
        moved = data.path.name == _POSED and not data.path.exists()
        if moved or (_is_bare(data) and is_prepared_from(run / _POSED, data.path)):
            return data.model_copy(update={"path": run / _POSED})
    return None


def _is_bare(data: SceneSettings) -> bool:
    try:
        if data.path and not (data.path / SCENE_FILE).is_file():
            choose_reader(data.path, data.crop, data.images)
    except BarePicturesError:
        return True
    return False


def _find_or_make(cfg: RecipeConfig, device: torch.device, on_all: OnAll) -> tuple[Path, SceneSettings, bool]:
    """The run folder, `data` with the posed capture's path, and whether the run had its scene already."""
    sections: dict[str, Any] = dict(cfg)
    data, recipe, earlier = sections["data"], recipe_name(type(cfg)), None
    if checkpoint := resumed_checkpoint(cfg.run, recipe):
        _changed_data(checkpoint, cfg, {})
        run = run_folder_of(checkpoint) or checkpoint
        data = _posed_in_run(data, run) or data
        trained_path = read_settings_file(checkpoint / "config.yaml").get("data.path")
        if is_usable(run / PREPARED) and _may_go_on(run, trained_path, data, cfg.run.allow_changes):
            earlier = run / PREPARED
        elif _is_bare(data):  # COLMAP would not find the same poses twice
            raise InputError(
                f"data.path: the run's scene was not made from {data.path} as it is now. Leave data.path out to use "
                "the run's own, or train in a new run.dir."
            )
    if not earlier and data.path and (data.path / SCENE_FILE).is_file():
        earlier = data.path
        if changed := differences(earlier, data):
            raise InputError(f"{earlier} was prepared with {', '.join(changed)}. Set that, or name its capture.")
        if not is_usable(earlier):
            raise InputError(f"The prepared scene in {earlier} has lost files. Name its capture instead.")
    weights, bare = checkpoint or cfg.run.init_from, not earlier and _is_bare(data)
    warn_if_applied_twice(data)
    shared = None if earlier or bare or weights else shared_place(data)
    earlier = earlier or (shared if shared and is_usable(shared) else None)
    scene = None if earlier or bare else load_as_trained(data, weights)  # bad data fails before a folder is made

    folder, lock = claim_folder(cfg.run, recipe)
    own = folder / PREPARED
    with lock, writing_to(own), torch.random.fork_rng(devices=[]):  # a network must not change the initial weights
        if earlier and earlier.resolve() == own.resolve():
            return folder, data, True
        if choose_checkpoint(cfg.run, recipe, folder) and checkpoint:
            found = scene.with_fingerprints() if scene else load_scene(earlier)
            if _changed_data(checkpoint, cfg, found.run_facts) and own.exists() and list_checkpoints(folder):
                raise InputError(
                    f"{folder} keeps the scene that it was trained on. Set run.resume to it, with a new run.dir."
                )
        check_replaceable(own)
        if bare:
            data = _pose(data, cfg, folder / _POSED, device)
        if earlier:
            link_scene(earlier, own)
        else:
            make_prepared(scene or load_as_trained(data, weights), data, own, checkpoint, on_all)
        if shared and not earlier:
            link_scene(own, shared, optional=True)
    return folder, data, False


def _changed_data(checkpoint: Path, cfg: RecipeConfig, facts: dict[str, Any]) -> bool:
    """Whether an allowed change concerns the scene. What `Run` would refuse is refused here, before a file changes."""
    changes = check_resumable(checkpoint, cfg, facts, read_manifest(checkpoint)["samples"])
    return any(change.startswith(("data.", "the data's")) for change in changes)


def _may_go_on(run: Path, trained_path: str | None, data: SceneSettings, allow_changes: bool) -> bool:
    """Whether a command keeps the run's scene. Only another data.path than its own is read."""
    if differences(run / PREPARED, data):
        return False
    if (data.path and str(data.path)) in (trained_path, str(run / _POSED)):
        return True
    trained_on = read_record(run / PREPARED / SCENE_FILE).fingerprints
    if not _is_bare(data) and load_scene(data).with_fingerprints().fingerprints == trained_on:
        return True
    if allow_changes or _is_bare(data):
        return False
    raise InputError(
        f"data.path: {data.path} is not the scene that {run} was trained on. Leave data.path out to go on with the "
        "run's own, or use a new run.dir."
    )


def _pose(data: SceneSettings, cfg: RecipeConfig, out: Path, device: torch.device) -> SceneSettings:
    print(f"{data.path} has no cameras, so a scene is prepared in {out}", flush=True)
    source = SceneSettings(path=data.path, mode=data.mode, maps=data.maps)  # training applies the other keys
    try:
        prepare_scene(source, out, dict(cfg)["prepare"], device, cfg.run.seed)
    except OtherContentError as error:
        raise InputError(f"{error.cause}. Use another run.dir.") from None
    return data.model_copy(update={"path": out})
