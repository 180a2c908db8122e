"""ND-SDF's meta_data.json."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from toolkit.images import read_rgb
from toolkit.surface.scenes.matrices import as_intrinsics, as_matrix, as_pose
from toolkit.surface.scenes.scene import Frame, Scene, make_scene
from toolkit.training.errors import InputError
from toolkit.training.files import read_text


class _Entry(BaseModel):
    rgb_path: str
    camtoworld: Any
    intrinsics: Any
    mono_depth_path: str | None = None
    mono_normal_path: str | None = None
    mask_path: str | None = None
    sensor_depth_path: str | None = None


class _SceneBox(BaseModel, allow_inf_nan=False):
    radius: PositiveFloat = 1.0


class _Description(BaseModel):
    """Converters list paths of files that they never wrote, so the flags decide what is read."""

    frames: list[_Entry] = Field(min_length=1)
    height: int | None = None
    width: int | None = None
    worldtogt: Any = np.eye(4).tolist()
    scene_box: _SceneBox = _SceneBox()
    has_mono_prior: bool = False
    has_mono_depth: bool | None = None
    has_mono_normal: bool | None = None
    has_mask: bool = False
    has_sensor_depth: bool = False


def read_meta_data(path: Path) -> Scene:
    try:
        description = _Description.model_validate(json.loads(read_text(path)))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Correct it.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the top level"
        raise InputError(f"{path}: {where}: {problem['msg']}. See docs/scenes.md for the format.") from None
    to_world = np.eye(4)  # one converter also scales the last row, so that is not read
    to_world[:3] = as_matrix(description.worldtogt, [(4, 4), (3, 4)], f"{path}: worldtogt")[:3]
    if np.linalg.matrix_rank(to_world[:3, :3]) < 3:
        raise InputError(f"{path}: worldtogt flattens the scene. It must be a similarity, or be left out.")
    frames = [_read_frame(path, description, index) for index in range(len(description.frames))]
    measured = any(np.any(frame.sensor_depth) for frame in frames)
    bounds = None if measured else description.scene_box.radius * np.array([[-1.0] * 3, [1.0] * 3])
    return make_scene(frames, bounds, to_world)


def _read_frame(path: Path, description: _Description, index: int) -> Frame:
    entry, source = description.frames[index], f"{path}: frames.{index}"
    rgb_file = _locate(path, entry.rgb_path)
    rgb = read_rgb(rgb_file)
    size = rgb.shape[:2]
    if size != (description.height or size[0], description.width or size[1]):
        raise InputError(
            f"{rgb_file} is {size[1]}x{size[0]}, but {path} says {description.width}x{description.height}. "
            "Use the images that the intrinsics describe."
        )

    def read(kind: str, present: bool | None, channels: int = 1) -> np.ndarray | None:
        if not (description.has_mono_prior if present is None else present):
            return None
        way_out = f"or set has_{kind} to false in {path.name}"
        if (name := getattr(entry, f"{kind}_path")) is None:
            raise InputError(f"{source} has no {kind}_path. Add it, {way_out}.")
        values = _read_map(_locate(path, name), size, channels, way_out)
        if channels == 3 and ((values < -0.05) | (values > 1.05)).any():
            raise InputError(f"{_locate(path, name)} has values outside [0, 1]. Store (normal + 1) / 2, {way_out}.")
        return values

    depth = read("mono_depth", description.has_mono_depth)
    normal = read("mono_normal", description.has_mono_normal, channels=3)
    given_mask = read("mask", description.has_mask)
    sensor = read("sensor_depth", description.has_sensor_depth)
    mask = np.ones(size, dtype=bool) if given_mask is None else given_mask > 0.5
    if depth is not None:
        mask &= np.isfinite(depth)
        depth = np.where(mask, depth, 0)
    if normal is not None:
        normal = np.nan_to_num(2 * normal - 1)
        mask &= np.linalg.norm(normal, axis=-1) > 0.1
    if sensor is not None:
        sensor = np.where(np.isfinite(sensor) & (sensor > 0), sensor, 0)
    intrinsics = as_intrinsics(entry.intrinsics, size, f"{source}.intrinsics")
    pose = as_pose(entry.camtoworld, f"{source}.camtoworld")
    return Frame(rgb_file.stem, rgb, intrinsics, pose, depth, normal, mask, sensor)


def _locate(description_file: Path, name: str) -> Path:
    return description_file.parent / name.replace("\\", "/")


def _read_map(path: Path, size: tuple[int, int], channels: int, way_out: str) -> np.ndarray:
    """(H, W) for one channel, else (H, W, C). The file may have its channels first or last."""
    try:
        with path.open("rb") as file:
            values = np.lib.format.read_array(file, allow_pickle=False).astype(np.float32)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Restore it, {way_out}.") from None
    except (ValueError, EOFError, TypeError) as error:
        raise InputError(f"{path} is not a .npy array of numbers ({error}). Save it again, {way_out}.") from None
    wanted = size if channels == 1 else (*size, channels)
    if values.shape in (wanted, (*size, channels)):
        return values.reshape(wanted)
    if values.shape == (channels, *size):
        return np.moveaxis(values, 0, -1).reshape(wanted)
    raise InputError(f"{path} has shape {values.shape}, but its image needs {wanted}. Save it so, {way_out}.")
