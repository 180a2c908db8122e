"""The meta_data.json of ND-SDF and of SDFStudio."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from toolkit.common.errors import InputError
from toolkit.scenes.capture import Capture, LeftOut, MapKind, Shot, SparsePoints
from toolkit.scenes.files.listings import checked, locate, locate_photo
from toolkit.scenes.files.maps import map_file
from toolkit.scenes.files.matrices import as_direction, as_intrinsics, as_matrix, as_pose, as_similarity, read_matrix
from toolkit.scenes.files.unread import not_used, unread_keys
from toolkit.scenes.sparse_points import listed_points
from toolkit.training.settings import MAX_IMAGE_SIDE

# Each map's flag and its key in a frame.
MAP_KEYS: dict[MapKind, tuple[str, str]] = {
    "prior_depth": ("has_mono_depth", "mono_depth_path"),
    "prior_normal": ("has_mono_normal", "mono_normal_path"),
    "prior_mask": ("has_mask", "mask_path"),
    "sensor_depth": ("has_sensor_depth", "sensor_depth_path"),
    "depth_confidence": ("has_depth_confidence", "depth_confidence_path"),
    "object_mask": ("has_foreground_mask", "foreground_mask"),
    "pixel_mask": ("has_pixel_mask", "pixel_mask_path"),
}
# For losses and viewers of the producers' own.
_HARMLESS_KEYS = {"pairs", "has_uncertainty", "use_uncertainty", "uncertainty_path", "orientation_override"}


class _Posed(BaseModel):
    camtoworld: Any
    intrinsics: Any
    depth_confidence_path: str | None = None

    def shot(self, name: str, photo: Path | np.ndarray, source: str, **more: Any) -> Shot:
        pose = as_pose(self.camtoworld, f"{source}.camtoworld")
        return Shot(name, photo, pose, partial(as_intrinsics, self.intrinsics, f"{source}.intrinsics"), **more)


class _Entry(_Posed, extra="allow"):
    rgb_path: str
    mono_depth_path: str | None = None
    mono_normal_path: str | None = None
    mask_path: str | None = None
    sensor_depth_path: str | None = None
    foreground_mask: str | None = None
    pixel_mask_path: str | None = None
    sfm_sparse_points_view: str | None = None


class _DepthEntry(_Posed):
    sensor_depth_path: str
    height: Annotated[int, Field(gt=0, le=MAX_IMAGE_SIDE)]
    width: Annotated[int, Field(gt=0, le=MAX_IMAGE_SIDE)]


class _SceneBox(BaseModel, allow_inf_nan=False, extra="allow"):
    radius: PositiveFloat = 1.0
    aabb: Any = None
    near: NonNegativeFloat | None = None
    far: PositiveFloat | None = None
    collider_type: Literal["box", "sphere", "near_far"] = "box"


class _Description(BaseModel, extra="allow"):
    """Converters list paths of files that they never wrote, so the flags decide what is read."""

    frames: list[_Entry] = Field(min_length=1)
    camera_model: Literal["OPENCV", "PINHOLE", "SIMPLE_PINHOLE"] = "OPENCV"
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    worldtogt: Any = np.eye(4).tolist()
    scene_box: _SceneBox = _SceneBox()
    mode: Literal["room", "object"] | None = None
    pts_path: str | None = None
    up: Any = None
    metric: bool = False
    preparation_warnings: list[str] = []
    preparation_left_out: LeftOut = ()
    depth_frames: list[_DepthEntry] = []
    has_mono_prior: bool | None = None
    has_mono_depth: bool | None = None
    has_mono_normal: bool | None = None
    has_mask: bool = False
    has_sensor_depth: bool = False
    has_depth_confidence: bool = False
    has_foreground_mask: bool = False
    has_pixel_mask: bool = False
    has_sparse_sfm_points: bool = False


def read_meta_data(path: Path, content: Any) -> Capture:
    description = checked(_Description, path, content)
    box, sdfstudio = description.scene_box, description.has_mono_prior is not None
    bounds = box.radius * np.array([[-1.0] * 3, [1.0] * 3])
    # ND-SDF's converters write the other keys of scene_box too, but nothing has ever read those.
    honoured = sdfstudio or description.mode is not None
    if box.aabb is not None and honoured and box.collider_type != "sphere":
        bounds = as_matrix(box.aabb, [(2, 3)], f"{path}: scene_box.aabb")
        if (bounds[0] >= bounds[1]).any():
            raise InputError(f"{path}: scene_box.aabb is empty. It must list the low corner and then the high one.")
    limited = honoured and box.collider_type == "near_far"
    points, warnings = _read_points(path, description)
    unread = unread_keys([description, box, *description.frames], _HARMLESS_KEYS) + _unflagged(path, description)
    if not honoured and box.aabb not in (None, bounds.tolist()):
        unread.append("scene_box.aabb (without mode)")
    if not honoured and box.collider_type != "box":
        unread.append("scene_box.collider_type (without mode)")
    return Capture(
        "SDFStudio meta_data.json" if sdfstudio else "ND-SDF meta_data.json",
        path,
        [_shot(path, description, index) for index in range(len(description.frames))],
        to_world=as_similarity(description.worldtogt, f"{path}: worldtogt"),
        bounds=bounds,
        sphere=honoured and box.collider_type == "sphere",
        near_far=(box.near or 0.0, box.far) if limited and box.far else None,
        mode=description.mode,
        points=points,
        warnings=(*description.preparation_warnings, *warnings, *not_used(path, unread)),
        # Other tools may use this key in their own way, so it counts only beside `mode`, which is ours too.
        up=as_direction(description.up, f"{path}: up") if description.mode and description.up is not None else None,
        metric=description.metric,
        left_out=description.preparation_left_out,
        depth_shots=[_depth_shot(path, entry, index) for index, entry in enumerate(description.depth_frames)],
    )


def _depth_shot(path: Path, entry: _DepthEntry, index: int) -> Shot:
    names = {kind: getattr(entry, key, None) for kind, (_, key) in MAP_KEYS.items()}
    maps = {kind: map_file(kind, locate(path.parent, name)) for kind, name in names.items() if name}
    blank = np.broadcast_to(np.uint8(0), (entry.height, entry.width, 3))
    return entry.shot(f"depth_{index:06d}", blank, f"{path}: depth_frames.{index}", maps=maps)


def _shot(path: Path, description: _Description, index: int) -> Shot:
    entry, source = description.frames[index], f"{path}: frames.{index}"
    maps = {}
    for kind, (flag, key) in MAP_KEYS.items():
        present = getattr(description, flag)
        if description.has_mono_prior if present is None else present:
            name = getattr(entry, key)
            if name is None and kind == "prior_mask" and "normal" in (normals := entry.mono_normal_path or ""):
                name = normals.replace("normal", "mask")  # where ND-SDF looks in MonoSDF's scenes
                name = name if locate(path.parent, name).is_file() else None
            if name is None:
                raise InputError(f"{source} has no {key}. Add it, or set {flag} to false.")
            maps[kind] = map_file(kind, locate(path.parent, name))
    photo = locate_photo(path.parent, entry.rgb_path)
    size = (description.height, description.width) if description.height and description.width else None
    return entry.shot(photo.stem, photo, source, size=size, maps=maps)


def _unflagged(path: Path, description: _Description) -> list[str]:
    """The keys of files that exist, but of which no flag says whether to read them."""
    flags = description.model_fields_set
    if description.has_mono_prior is not None:
        flags = flags | {"has_mono_depth", "has_mono_normal"}
    first = description.frames[0]
    return [
        f"{key} (without {flag})"
        for flag, key in (*MAP_KEYS.values(), ("has_sparse_sfm_points", "sfm_sparse_points_view"))
        if flag not in flags and (name := getattr(first, key)) and locate(path.parent, name).is_file()
    ]


def _read_points(path: Path, description: _Description) -> tuple[SparsePoints | None, list[str]]:
    if description.pts_path not in (None, "null", ""):
        return listed_points(locate(path.parent, str(description.pts_path)))
    positions, observers = [], []
    for entry in description.frames if description.has_sparse_sfm_points else []:
        pose = as_pose(entry.camtoworld, f"{path}: camtoworld of {entry.rgb_path}")
        if entry.sfm_sparse_points_view and pose is not None:
            file = locate(path.parent, entry.sfm_sparse_points_view)
            if rows := read_matrix(file):
                positions.append(as_matrix(rows, [(len(rows), 3)], str(file), finite=False))
                observers.append(np.broadcast_to(pose[:3, 3], positions[-1].shape))
    if not positions:
        return None, [f"{path} sets has_sparse_sfm_points, but no frame has any."] * description.has_sparse_sfm_points
    unique, first = np.unique(np.concatenate(positions), axis=0, return_index=True)
    return SparsePoints(unique, np.ones(len(unique)), observers=np.concatenate(observers)[first]), []
