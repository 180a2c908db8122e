"""A prepared scene as a folder: all that training and the verbs read of a capture.

plainloop-scene.json  the cameras, the normalisation, what the log says, and the settings that it was made with
frames/N.safetensors  each frame's undistorted photo and maps, at the training size
photos/N.*            the photo's own file, where that is larger
arrays.safetensors    the fused start, and the sparse points
start.png             a picture of that start, which nothing reads
"""

import shutil
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from toolkit.common.errors import InputError
from toolkit.common.files import write_json
from toolkit.common.text import read_json
from toolkit.data.listing import files_below
from toolkit.images.threads import in_threads
from toolkit.scenes.capture import LeftOut, Shot, SparsePoints
from toolkit.scenes.frames import Frame, Maps, Photo, full_photo
from toolkit.scenes.fusion.tsdf import Lattice
from toolkit.scenes.fusion.volume import Volume
from toolkit.scenes.layout import Mode
from toolkit.scenes.lens import Lens
from toolkit.scenes.scene import Scene
from toolkit.training.settings import Size

SCENE_FILE, FORMAT_VERSION = "plainloop-scene.json", 1
_ARRAYS, _LISTS = "arrays.safetensors", ("frames", "held_out_frames", "training_frames")
_HALVES = ("prior_normal", "depth_confidence", "object_mask")  # training keeps them in float16 too
Row3 = tuple[float, float, float]
Matrix4 = Annotated[list[tuple[float, float, float, float]], Field(min_length=4, max_length=4)]
FileName = Annotated[str, Field(pattern=r"^\w+/\d+\.\w+$")]


class _Original(BaseModel, allow_inf_nan=False):
    file: FileName
    photo: Photo
    size: Size
    intrinsics: tuple[Row3, Row3, Row3]
    lens: Lens


class _Frame(BaseModel, allow_inf_nan=False):
    name: str
    size: Size
    intrinsics: tuple[Row3, Row3, Row3]
    camera_to_world: Matrix4
    file: FileName | None = None
    downscale: float = 1.0
    original: _Original | None = None


class Record(BaseModel, allow_inf_nan=False):
    """`SCENE_FILE`. The fields without a default are also those of the second release's trained-cameras.json."""

    format_version: int = Field(FORMAT_VERSION, le=FORMAT_VERSION)
    settings: dict[str, Any] = {}
    sizes: dict[str, int] = {}  # of the other files, in bytes
    maps: frozenset[str]
    mode: Mode
    box: tuple[Row3, Row3]
    to_world: Matrix4
    sphere: bool
    near_far: tuple[float, float] | None
    up: Row3 | None
    cell: PositiveFloat | None
    metric: bool
    priors_corrected: bool = False
    fingerprints: dict[str, str] = {}
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    left_out: LeftOut = ()
    frames: list[_Frame] = Field(min_length=1)
    training_frames: list[_Frame] = Field(min_length=1)
    held_out_frames: list[_Frame]

    def is_whole(self, folder: Path) -> bool:
        paths = {folder / name: size for name, size in self.sizes.items()}
        return bool(paths) and all(path.is_file() and path.stat().st_size == size for path, size in paths.items())


def save_scene(scene: Scene, folder: Path, settings: Mapping[str, Any]) -> None:
    """Into a new folder. A frame that is in several lists is stored once, with its training maps."""
    distinct = {id(frame.shot): frame for name in _LISTS for frame in getattr(scene, name)}
    (folder / "frames").mkdir(parents=True)
    saved = in_threads(lambda item: _save_frame(*item, folder), list(enumerate(distinct.values())), "writing frames")
    files = dict(zip(distinct, saved, strict=True))
    arrays = {"reference_points": scene.reference_points}
    arrays |= {f"points.{name}": values for name, values in (scene.points._asdict() if scene.points else {}).items()}
    arrays |= {f"start.{name}": getattr(scene.start, name) for name in Volume._fields[1:] if scene.start}
    _save_arrays(folder / _ARRAYS, arrays)
    fields = {name: _plain(getattr(scene, name)) for name in Record.model_fields if hasattr(scene, name)}
    for name in _LISTS:
        fields[name] = [_camera(frame) | files[id(frame.shot)] for frame in getattr(scene, name)]
    fields["sizes"] = {name: (folder / name).stat().st_size for name in sorted(files_below(folder))}
    write_json(folder / SCENE_FILE, {"format_version": FORMAT_VERSION, "settings": dict(settings), **fields})


def _save_frame(number: int, frame: Frame, folder: Path) -> dict[str, Any]:
    maps = frame.load()
    arrays = {name: values for name, values in maps._asdict().items() if name != "extra"}
    arrays |= {name: arrays[name].astype(np.float16) for name in _HALVES if arrays[name] is not None}
    _save_arrays(folder / (file := f"frames/{number:06d}.safetensors"), arrays | dict(maps.extra))
    shot, photo = frame.shot, frame.photo
    if frame.downscale == 1 or not (shot and photo and isinstance(shot.photo, Path)):
        return {"file": file}
    (folder / "photos").mkdir(exist_ok=True)
    shutil.copyfile(shot.photo, folder / (copy := f"photos/{number:06d}{shot.photo.suffix or '.image'}"))
    size = shot.size or photo.size
    camera = {"size": size, "intrinsics": shot.intrinsics(size).tolist(), "lens": asdict(shot.lens)}
    return {"file": file, "downscale": frame.downscale, "original": {"file": copy, "photo": photo, **camera}}


def _save_arrays(path: Path, arrays: Mapping[str, np.ndarray | None]) -> None:
    path.write_bytes(save({name: np.ascontiguousarray(each) for name, each in arrays.items() if each is not None}))


def _camera(frame: Frame) -> dict[str, Any]:
    return {name: _plain(getattr(frame, name)) for name in ("name", "size", "intrinsics", "camera_to_world")}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else sorted(value) if isinstance(value, frozenset) else value


def read_record(path: Path) -> Record:
    try:
        return Record.model_validate(read_json(path))
    except ValidationError as error:
        place, fault = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
        advice = (
            "Upgrade Plainloop." if place == "format_version" else "Restore it, or delete prepared/ to make it anew."
        )
        raise InputError(f"{path} cannot be read at {place}: {fault}. {advice}") from None


def open_scene(path: Path) -> Scene:
    """The scene of a `SCENE_FILE`. If files beside it have gone, its frames load as blank pictures."""
    record, folder = read_record(path), path.parent
    whole = record.is_whole(folder)
    fields: dict[str, Any] = {name: value for name, value in record if name in Scene.__dataclass_fields__}
    fields |= {name: [_frame(frame, folder if whole else None) for frame in fields[name]] for name in _LISTS}
    fields |= {name: fields[name] and np.array(fields[name]) for name in ("box", "to_world", "up")}
    arrays = _load_arrays(folder / _ARRAYS) if whole else {}
    if "points.positions" in arrays:
        fields["points"] = SparsePoints(*(arrays.get(f"points.{name}") for name in SparsePoints._fields))  # type: ignore[arg-type]
    if "start.fine" in arrays:
        parts = {name: arrays[key] for name in Volume._fields if (key := f"start.{name}") in arrays}
        fields["start"] = Volume(Lattice.over(fields["box"], fields["cell"]), **parts)
    return Scene(**fields, reference_points=arrays.get("reference_points"), has_photos=whole)


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path}: {error}. Delete prepared/ here and in data.path, to make it anew."
        ) from None


def _frame(stored: _Frame, folder: Path | None) -> Frame:
    def load() -> Maps:
        if not (folder and stored.file):
            return Maps(np.broadcast_to(np.uint8(0), (*stored.size, 3)))
        arrays = _load_arrays(folder / stored.file)
        own: Any = {name: arrays.pop(name) for name in Maps._fields if name in arrays}
        return Maps(**own | {name: own[name].astype(np.float32) for name in _HALVES if name in own}, extra=arrays)

    pose, load_photo = np.array(stored.camera_to_world), None
    if folder and (original := stored.original):
        intrinsics = np.array(original.intrinsics)
        shot = Shot(stored.name, folder / original.file, pose, lambda _: intrinsics, original.size, original.lens)
        load_photo = partial(full_photo, shot, original.photo)
    downscale = stored.downscale if load_photo else 1
    return Frame(stored.name, stored.size, np.array(stored.intrinsics), pose, load, None, downscale, load_photo)
