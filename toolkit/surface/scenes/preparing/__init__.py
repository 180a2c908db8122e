"""From a video, photos or a posed scene to a scene with priors. Each stage leaves files, from which it continues."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from toolkit.common.errors import InputError, import_extra
from toolkit.common.files import write_json, writing_to
from toolkit.common.fingerprints import fingerprint_files
from toolkit.common.locks import LOCK_FILES, FolderBusyError, FolderLock
from toolkit.common.results import start_ledger
from toolkit.common.text import read_json
from toolkit.images.files import matching_images
from toolkit.surface.scenes import load_scene
from toolkit.surface.scenes.normalise import make_scene
from toolkit.surface.scenes.preparing.networks import Network
from toolkit.surface.scenes.preparing.pictures import find_pictures
from toolkit.surface.scenes.preparing.poses import estimate_poses
from toolkit.surface.scenes.preparing.selection import write_frames
from toolkit.surface.scenes.preparing.writing import FRAME_FOLDERS, PRIORS_FOLDER, PriorMaker, scene_files, write_scene
from toolkit.surface.scenes.readers import NoCamerasError
from toolkit.surface.scenes.readers.colmap import read_colmap
from toolkit.surface.scenes.scene import Scene
from toolkit.surface.settings import SceneSettings
from toolkit.surface.verb_settings import PrepareSettings

_RECORD = "prepare.json"
_NETWORK_KEYS = {"depth_model", "depth_output", "normal_model"}
_PICTURES = "the pictures in data.path"


class OtherContentError(InputError):
    """The folder for the scene holds something else."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Name a new or empty folder as out.")
        self.cause = cause


def prepare_scene(
    data: SceneSettings, out: Path | None, settings: PrepareSettings, device: torch.device, seed: int = 0
) -> Scene:
    """Write the scene into the folder `out`, and return it as read from there. The input is never changed."""
    if data.path is None or out is None:
        raise InputError("prepare needs data.path (a video, photos or a scene) and out (a new folder for the scene).")
    if (
        out.exists()
        and not (out / _RECORD).is_file()
        and (out.is_file() or {p.name for p in out.iterdir()} - {*LOCK_FILES})
    ):
        raise OtherContentError(f"{out} exists, and prepare did not make it")
    if out.resolve() in (data.path.resolve(), *data.path.resolve().parents):
        raise InputError("data.path lies within out. To change a prepared scene's priors, repeat its first command.")
    if settings.normal_model and not settings.depth_model:
        raise InputError("prepare.normal_model needs prepare.depth_model too, by which its axes are found.")
    data = data.model_copy(update={"held_out": 0, "frames": (), "downscale": data.downscale or 1})
    replaced = ("prior_depth", "prior_normal") if settings.depth_model else ()
    source = _read_source(data.model_copy(update={"ignore": data.ignore + replaced}))
    # The networks come first, so that a wrong name does not fail after the poses have taken their minutes.
    depth = Network("depth", settings.depth_model, device) if settings.depth_model else None
    normal = Network("normal", settings.normal_model, device) if settings.normal_model else None

    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = FolderLock(out)
        except FolderBusyError as holder:
            raise InputError(f"Another prepare command is writing to {out}{holder}. Wait for it, or stop it.") from None
        with lock:
            record = _claim(out, source, data, settings)
            scene = source if isinstance(source, Scene) else _pose(source, out / "colmap", data, settings, seed)
            _clear_outdated(out, record, scene, settings)
            if isinstance(source, Scene):
                print(scene.describe())
            print("Writing the scene", flush=True)
            maker = None
            if depth is not None:
                disparity = (
                    depth.gives_disparity if settings.depth_output == "auto" else settings.depth_output == "disparity"
                )
                maker = PriorMaker(scene, depth, disparity, normal)
            write_scene(scene, out, maker)
    if maker and maker.guessed:
        print(
            f"warning: in {maker.guessed} frames no sparse points fit the predicted disparity, so its conversion to "
            "depth is a guess. If the model predicts depth, set prepare.depth_output=depth."
        )
    return load_scene(SceneSettings(path=out, held_out=0))


def is_prepared(folder: Path) -> bool:
    return (folder / _RECORD).is_file() and (folder / "meta_data.json").is_file()


def is_prepared_from(folder: Path, pictures: Path) -> bool:
    """Whether `folder` is a whole scene that was made from this video or these photos, as they are now."""
    record = read_json(folder / _RECORD) if is_prepared(folder) else None
    inputs = record.get("inputs") if isinstance(record, dict) else None
    return isinstance(inputs, dict) and inputs.get(_PICTURES) == _fingerprint(find_pictures(pictures, _RECORD).source)


def _fingerprint(source: Path | list[Path]) -> str:
    return fingerprint_files([source] if isinstance(source, Path) else source)


def _read_source(data: SceneSettings) -> Scene | Path | list[Path]:
    """A posed scene, a video, or photos."""
    assert data.path is not None
    try:
        return load_scene(data)
    except NoCamerasError:
        import_extra("pycolmap", "capture")
    source, remarks = find_pictures(data.path, _RECORD)
    for remark in remarks:
        print(remark)
    return source


def _claim(
    out: Path, source: Scene | Path | list[Path], data: SceneSettings, settings: PrepareSettings
) -> dict[str, Any]:
    """Record what the folder is made from, and refuse other inputs than it was begun with. Returns the record."""
    if isinstance(source, Scene):
        content: Any = [frame.name for frame in source.frames]
    else:
        content = [(path.name, path.stat().st_size) for path in ([source] if isinstance(source, Path) else source)]
    inputs = {f"prepare.{key}": value for key, value in settings.model_dump(exclude=_NETWORK_KEYS).items()}
    inputs |= {f"data.{key}": value for key, value in data.model_dump(mode="json", exclude={"path"}).items()}
    inputs["the content of data.path"] = _digest(content)
    if not isinstance(source, Scene):
        inputs[_PICTURES] = _fingerprint(source)
    is_new = not (out / _RECORD).is_file()
    record = {"inputs": inputs} if is_new else read_json(out / _RECORD)
    if not (isinstance(record, dict) and isinstance(record.get("inputs"), dict)):
        raise OtherContentError(f"{out / _RECORD} is not as prepare wrote it")
    if changed := [key for key, value in inputs.items() if record["inputs"].get(key, value) != value]:
        raise OtherContentError(f"{out} was begun with other inputs: {', '.join(changed)}")
    write_json(out / _RECORD, record)
    if is_new:
        start_ledger(out)
    return record


def _clear_outdated(out: Path, record: dict[str, Any], scene: Scene, settings: PrepareSettings) -> None:
    """Files are named by position, so a frame that was deleted or posed anew outdates them all."""
    cameras = [(f.name, f.intrinsics.round(2).tolist(), f.camera_to_world.round(3).tolist()) for f in scene.frames]
    current = {"cameras": _digest(cameras), "networks": settings.model_dump(include=_NETWORK_KEYS)}
    results = scene_files(out)
    results.check(out / "meta_data.json", out / "points.ply")
    for key, folders in (("cameras", FRAME_FOLDERS), ("networks", [PRIORS_FOLDER])):
        if record.get(key) != current[key]:
            numbered = (path for name in folders for path in sorted(out.glob(f"{name}/[0-9]*")))
            results.remove(out / "meta_data.json", *numbered)
    write_json(out / _RECORD, record | current)


def _digest(content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _pose(source: Path | list[Path], project: Path, data: SceneSettings, settings: PrepareSettings, seed: int) -> Scene:
    if not (project / "images").is_dir():
        print("Choosing frames", flush=True)
        write_frames(source, project / "images", settings.frames, settings.longest_side)
    count = len(matching_images(project / "images", "*/*"))
    if not (project / "sparse").is_dir():
        print(f"Finding the poses of {count} frames, which takes minutes", flush=True)
        estimate_poses(project, isinstance(source, Path), seed)
    scene = make_scene(read_colmap(project / "sparse"), data)
    posed = len(scene.frames) * (data.every or 1)
    print(f"{'warning: only ' if posed < 0.8 * count else ''}{min(posed, count)} of {count} frames have a pose")
    return scene
