"""From a video, photos or a posed scene to a scene with priors. Each stage leaves files, from which it continues."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from toolkit.images import VIDEO_SUFFIXES, list_images
from toolkit.surface.preparing.networks import Network
from toolkit.surface.preparing.poses import estimate_poses
from toolkit.surface.preparing.selection import write_frames
from toolkit.surface.preparing.writing import PRIORS_FOLDER, PriorMaker, write_scene
from toolkit.surface.scenes import load_scene
from toolkit.surface.scenes.normalise import make_scene
from toolkit.surface.scenes.readers import NoCamerasError
from toolkit.surface.scenes.readers.colmap import read_colmap
from toolkit.surface.scenes.readers.listings import read_json
from toolkit.surface.scenes.scene import Scene
from toolkit.surface.settings import SceneSettings
from toolkit.surface.verb_settings import PrepareSettings
from toolkit.training.errors import InputError, import_extra
from toolkit.training.files import write_json, writing_to

_RECORD, _LOCK = "prepare.json", ".lock"


def prepare_scene(
    data: SceneSettings, out: Path | None, settings: PrepareSettings, device: torch.device, seed: int = 0
) -> Scene:
    """Write the scene into the folder `out`, and return it as read from there. The input is never changed."""
    if data.path is None or out is None:
        raise InputError("prepare needs data.path (a video, photos or a scene) and out (a new folder for the scene).")
    if out.exists() and not (out / _RECORD).is_file() and (out.is_file() or {p.name for p in out.iterdir()} - {_LOCK}):
        raise InputError(f"out: {out} exists, and prepare did not make it. Name a new or empty folder.")
    if out.resolve() in (data.path.resolve(), *data.path.resolve().parents):
        raise InputError("data.path lies within out. To change a prepared scene's priors, repeat its first command.")
    if settings.normal_model and not settings.depth_model:
        raise InputError("prepare.normal_model needs prepare.depth_model too, by which its axes are found.")
    data = data.model_copy(update={"held_out": 0, "frames": ()})
    source = _read_source(data, out)
    # The networks come first, so that a wrong name does not fail after the poses have taken their minutes.
    depth = Network("depth", settings.depth_model, device) if settings.depth_model else None
    normal = Network("normal", settings.normal_model, device) if settings.normal_model else None

    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(out / _LOCK).acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another prepare command is writing to {out}. Wait for it, or stop it.") from None
        with lock:
            _claim(out, source, data, settings)
            scene = source if isinstance(source, Scene) else _pose(source, out / "colmap", data, settings, seed)
            print(*(f"warning: {text}" for text in scene.warnings), "Writing the scene", sep="\n", flush=True)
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


def _read_source(data: SceneSettings, out: Path) -> Scene | Path | list[Path]:
    """A posed scene, a video, or photos."""
    assert data.path is not None
    try:
        return load_scene(data)
    except NoCamerasError:
        import_extra("pycolmap", "capture")
    if data.path.is_file():
        return data.path
    photos = [path for path in list_images(data.path, "**/*") if not path.is_relative_to(out)]
    videos = [path for path in data.path.glob("[!.]*") if path.suffix.lower() in VIDEO_SUFFIXES]
    if photos or len(videos) == 1:
        return photos or videos[0]
    raise InputError(
        f"data.path: {data.path} holds no JPEG, PNG, WebP, TIFF or BMP photos, and {len(videos)} videos. "
        "Name one video, or convert the photos."
    )


def _claim(out: Path, source: Scene | Path | list[Path], data: SceneSettings, settings: PrepareSettings) -> None:
    """Record what the folder is made from. Other networks replace its priors; any other change is refused."""
    if isinstance(source, Scene):
        content: Any = [(frame.name, frame.camera_to_world.round(4).tolist()) for frame in source.frames]
    else:
        content = [(path.name, path.stat().st_size) for path in ([source] if isinstance(source, Path) else source)]
    chosen = settings.model_dump(mode="json")
    priors = {key: chosen.pop(key) for key in ("depth_model", "depth_output", "normal_model")}
    inputs = {f"prepare.{key}": value for key, value in chosen.items()}
    inputs |= {f"data.{key}": value for key, value in data.model_dump(mode="json", exclude={"path"}).items()}
    inputs["the content of data.path"] = hashlib.sha256(repr(content).encode()).hexdigest()
    if (out / _RECORD).is_file():
        earlier = read_json(out / _RECORD)
        if not (isinstance(earlier, dict) and isinstance(earlier.get("inputs"), dict)):
            raise InputError(f"{out / _RECORD} is not as prepare wrote it. Name a new folder as out.")
        if changed := [key for key, value in inputs.items() if earlier["inputs"].get(key, value) != value]:
            raise InputError(f"{out} was begun with other inputs: {', '.join(changed)}. Name a new folder as out.")
        if earlier.get("priors") != priors:
            (out / "meta_data.json").unlink(missing_ok=True)
            shutil.rmtree(out / PRIORS_FOLDER, ignore_errors=True)
    write_json(out / _RECORD, {"inputs": inputs, "priors": priors})


def _pose(source: Path | list[Path], project: Path, data: SceneSettings, settings: PrepareSettings, seed: int) -> Scene:
    if not (project / "images").is_dir():
        print("Choosing frames", flush=True)
        write_frames(source, project / "images", settings.frames, settings.longest_side)
    count = len(list_images(project / "images", "*/*"))
    if not (project / "sparse").is_dir():
        print(f"Finding the poses of {count} frames, which takes minutes", flush=True)
        estimate_poses(project, isinstance(source, Path), seed)
    capture = read_colmap(project / "sparse")
    prefix = "warning: only " if len(capture.shots) < 0.8 * count else ""
    print(f"{prefix}{len(capture.shots)} of {count} frames have a pose")
    return make_scene(capture, data)
