"""From a video, photos or a posed scene to a scene with priors. Each stage leaves files, from which it continues."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from toolkit.common.errors import InputError, import_extra
from toolkit.common.files import write_json, writing_to
from toolkit.common.fingerprints import fingerprint_files
from toolkit.common.locks import LOCK_FILES, FolderBusyError, FolderLock
from toolkit.common.text import read_json
from toolkit.images.files import matching_images
from toolkit.scenes.frames import Maps
from toolkit.scenes.loading import load_scene
from toolkit.scenes.normalise import make_scene
from toolkit.scenes.preparing.failures import check_pictures, check_placed, own_names
from toolkit.scenes.preparing.names import file_stems, photo_stems
from toolkit.scenes.preparing.networks import Network
from toolkit.scenes.preparing.pictures import Pictures, find_pictures
from toolkit.scenes.preparing.poses import estimate_poses
from toolkit.scenes.preparing.priors import PriorMaker
from toolkit.scenes.preparing.selection import write_frames
from toolkit.scenes.preparing.writing import FRAME_FOLDERS, PRIORS_FOLDER, scene_files, write_scene
from toolkit.scenes.readers import PREPARE_RECORD, NoCamerasError
from toolkit.scenes.readers.colmap import read_colmap
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import PrepareSettings, SceneSettings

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
    """Write the capture with poses and priors into the folder `out`, and return it as read from there."""
    if data.path is None or out is None:
        raise InputError("prepare needs data.path (a video, photos or a scene) and out (a new folder for the scene).")
    if (
        out.exists()
        and not (out / PREPARE_RECORD).is_file()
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
    # Named networks come first, so that a wrong name does not fail after the poses have taken their minutes.
    optional = settings.depth_model == PrepareSettings().depth_model and not settings.normal_model
    depth = Network("depth", settings.depth_model, device) if settings.depth_model and not optional else None
    normal = Network("normal", settings.normal_model, device) if settings.normal_model else None
    if depth and depth.needs_prompt and not (isinstance(source, Scene) and "sensor_depth" in source.maps):
        raise InputError(
            f"prepare.depth_model={settings.depth_model} refines a sensor's depth, and data.path has none. "
            "Name a model that needs only the photo."
        )

    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = FolderLock(out)
        except FolderBusyError as holder:
            raise InputError(f"Another prepare command is writing to {out}{holder}. Wait for it, or stop it.") from None
        with lock:
            record = _claim(out, source, data, settings)
            scene = source if isinstance(source, Scene) else _pose(source, out / "colmap", data, settings, seed)
            if optional and scene.mode != "object":
                depth = _default_network(settings, device)
            networks, earlier = settings.model_dump(include=_NETWORK_KEYS), record.get("networks", {})
            keep_priors = optional and not depth and earlier.get("depth_model") and any(out.glob(f"{PRIORS_FOLDER}/*"))
            if keep_priors:
                networks = earlier
            elif optional and not depth:
                networks["depth_model"] = None
                scene = load_scene(data) if isinstance(source, Scene) else scene  # with its own priors after all
            record = _clear_outdated(out, record, scene, networks)
            if isinstance(source, Scene):
                print(replace(scene, warnings=()).describe())  # the prepared scene keeps the warnings
            if not (keep_priors and is_prepared(out)):
                guessed = record.get("guessed", ())
                maker = PriorMaker(scene, depth, settings.depth_output, normal, guessed) if depth else None
                _write(scene, out, record, maker)
    return load_scene(SceneSettings(path=out, held_out=0))


def is_prepared(folder: Path) -> bool:
    return (folder / PREPARE_RECORD).is_file() and (folder / "meta_data.json").is_file()


def is_prepared_from(folder: Path, pictures: Path) -> bool:
    """Whether `folder` is a whole scene that was made from this video or these photos, as they are now."""
    record = read_json(folder / PREPARE_RECORD) if is_prepared(folder) else None
    inputs = record.get("inputs") if isinstance(record, dict) else None
    return isinstance(inputs, dict) and inputs.get(_PICTURES) == _fingerprint(find_pictures(pictures))


def _default_network(settings: PrepareSettings, device: torch.device) -> Network | None:
    try:
        return Network("depth", str(settings.depth_model), device)
    except InputError as error:
        print(f"note: {str(error).splitlines()[0]}\nnote: going on without it. docs/capture.md says how to supply it.")
        return None


def _write(scene: Scene, out: Path, record: dict[str, Any], maker: PriorMaker | None) -> None:
    print("Writing the scene", flush=True)
    # A folder that was begun with numbered files keeps them, as the user's maps may be named after them.
    stems = file_stems(f.name if record.get("named") else f"{n:06d}" for n, f in enumerate(scene.frames))
    try:
        write_scene(scene, out, stems, maker)
    finally:
        if maker:  # a command that continues does not predict these frames again
            write_json(out / PREPARE_RECORD, record | {"guessed": sorted(maker.guessed)})


def _fingerprint(pictures: Pictures) -> str:
    return fingerprint_files([*pictures.files, *pictures.masks.values()])


def _read_source(data: SceneSettings) -> Scene | Pictures:
    """A posed scene, a video, or photos."""
    assert data.path is not None
    try:
        return load_scene(data)
    except NoCamerasError:
        import_extra("pycolmap", "capture")
    if data.maps:
        raise InputError(f"data.maps needs posed photos. Prepare the scene without it, then add OUT/{data.maps[0]}/.")
    pictures = find_pictures(data.path)  # the scene keeps its warnings, but posing takes minutes and may fail
    print(*pictures.notes, *(f"warning: {text}" for text in pictures.warnings), sep="\n")
    return pictures


def _claim(out: Path, source: Scene | Pictures, data: SceneSettings, settings: PrepareSettings) -> dict[str, Any]:
    """Record what the folder is made from, and refuse other inputs than it was begun with. Returns the record."""
    if isinstance(source, Scene):
        content: Any = [frame.name for frame in source.frames]
    else:
        content = [(path.name, path.stat().st_size) for path in source.files]
    inputs = {f"prepare.{key}": value for key, value in settings.model_dump(exclude=_NETWORK_KEYS).items()}
    inputs |= {f"data.{key}": value for key, value in data.model_dump(mode="json", exclude={"path"}).items()}
    inputs["the content of data.path"] = _digest(content)
    if isinstance(source, Scene):
        inputs["the files in data.path"] = source.with_fingerprints().fingerprints
    else:
        inputs[_PICTURES] = _fingerprint(source)
    is_new = not (out / PREPARE_RECORD).is_file()
    record = {"inputs": inputs, "named": True} if is_new else read_json(out / PREPARE_RECORD)
    if not (isinstance(record, dict) and isinstance(record.get("inputs"), dict)):
        raise OtherContentError(f"{out / PREPARE_RECORD} is not as prepare wrote it")
    if changed := [key for key, value in inputs.items() if record["inputs"].get(key, value) != value]:
        raise OtherContentError(f"{out} was begun with other inputs: {', '.join(changed)}")
    write_json(out / PREPARE_RECORD, record)
    return record


def _clear_outdated(out: Path, record: dict[str, Any], scene: Scene, networks: dict[str, Any]) -> dict[str, Any]:
    """A frame that was deleted or posed anew moves the cube, which outdates all files. Returns the record."""
    cameras = [(f.name, f.intrinsics.round(2).tolist(), f.camera_to_world.round(3).tolist()) for f in scene.frames]
    current = {"cameras": _digest(cameras), "networks": networks}
    results = scene_files(out)
    results.check(out / "meta_data.json", out / "points.ply")
    for key, folders in (("cameras", [*FRAME_FOLDERS, *scene.maps - {*Maps._fields}]), ("networks", [PRIORS_FOLDER])):
        if record.get(key) != current[key]:
            files = (path for name in folders for path in sorted(out.glob(f"{name}/[!.]*")))
            results.remove(out / "meta_data.json", *(path for path in files if path.suffix in (".png", ".npy")))
            record = record | {"guessed": []}
    write_json(out / PREPARE_RECORD, record | current)
    return record | current


def _digest(content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _pose(pictures: Pictures, project: Path, data: SceneSettings, settings: PrepareSettings, seed: int) -> Scene:
    if not (project / "images").is_dir():
        print("Choosing frames", flush=True)
        write_frames(pictures.source, project / "images", settings.frames, settings.longest_side, pictures.masks)
    frames = matching_images(project / "images", "*/*")
    if not (project / "sparse").is_dir():
        check_pictures(frames, pictures)
        print(f"Finding the poses of {len(frames)} frames, which takes minutes", flush=True)
        estimate_poses(project, isinstance(pictures.source, Path), seed)
    capture = read_colmap(project / "sparse")
    posed = {str(shot.photo) for shot in capture.shots}
    unplaced = own_names([frame for frame in frames if str(frame) not in posed], pictures)
    warnings = (*pictures.warnings, *check_placed(unplaced, len(frames), pictures, project), *capture.warnings)
    print(f"{len(frames) - len(unplaced)} of {len(frames)} frames have a pose")
    photos, chosen = [] if isinstance(pictures.source, Path) else pictures.source, {frame.stem for frame in frames}
    others = [
        Path(f"{stem}.png") for stem in photo_stems(photos) if len(photos) > settings.frames and stem not in chosen
    ]
    left_out = ("with no pose", unplaced), ("passed over (prepare.frames)", own_names(others, pictures))
    return make_scene(replace(capture, warnings=warnings, left_out=left_out), data)
