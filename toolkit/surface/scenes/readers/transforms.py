"""The transforms.json of nerfstudio, instant-ngp and NeRF's Blender scenes."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat

from toolkit.images.files import natural_order
from toolkit.surface.scenes.capture import Capture, MapKind, MapSource, Shot
from toolkit.surface.scenes.lens import Lens, Size
from toolkit.surface.scenes.map_files import map_file
from toolkit.surface.scenes.matrices import as_intrinsics, as_pose, as_similarity
from toolkit.surface.scenes.readers.listings import checked, locate, locate_photo
from toolkit.surface.scenes.sparse_points import read_points
from toolkit.training.errors import InputError

FLIP_Y_AND_Z = np.diag([1.0, -1, -1, 1])  # between OpenGL's camera axes and OpenCV's
_Angle = Annotated[float, Field(gt=0, lt=math.pi)]
_Side = Annotated[float, Field(ge=1)]


class _Camera(BaseModel, allow_inf_nan=False):
    """Each key may stand at the top level or in a frame."""

    camera_model: Literal[
        "OPENCV", "OPENCV_FISHEYE", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "PERSPECTIVE"
    ] = "OPENCV"
    is_fisheye: bool = False
    w: _Side | None = None
    h: _Side | None = None
    fl_x: PositiveFloat | None = None
    fl_y: PositiveFloat | None = None
    camera_angle_x: _Angle | None = None
    camera_angle_y: _Angle | None = None
    cx: float | None = None
    cy: float | None = None
    k1: float = 0
    k2: float = 0
    k3: float = 0
    k4: float = 0
    p1: float = 0
    p2: float = 0


class _Entry(_Camera):
    file_path: str
    transform_matrix: Any
    mask_path: str | None = None
    depth_file_path: str | None = None
    depth_path: str | None = None


class _Description(_Camera):
    frames: list[_Entry] = Field(min_length=1)
    applied_transform: Any = None
    applied_scale: PositiveFloat = 1.0
    integer_depth_scale: PositiveFloat | None = None
    ply_file_path: str | None = None


def read_transforms(path: Path, content: Any) -> Capture:
    description = checked(_Description, content, path)
    shots = [_shot(path, description, index) for index in range(len(description.frames))]
    applied = np.eye(4)
    if description.applied_transform is not None:
        applied = as_similarity(description.applied_transform, f"{path}: applied_transform")
    applied[:3] *= description.applied_scale
    points, warnings = None, []
    if description.ply_file_path:
        if (file := locate(path.parent, description.ply_file_path)).is_file():
            points = read_points(file)
        else:
            warnings.append(f"the sparse points {file} are missing.")
    shots.sort(key=lambda shot: natural_order(Path(str(shot.photo))))
    return Capture("transforms.json", path, shots, np.linalg.inv(applied), points=points, warnings=tuple(warnings))


def _shot(path: Path, description: _Description, index: int) -> Shot:
    entry, source = description.frames[index], f"{path}: frames.{index}"
    shared = description.model_fields_set & _Camera.model_fields.keys() - entry.model_fields_set
    camera = entry.model_copy(update={key: getattr(description, key) for key in shared})
    if not (camera.fl_x or camera.fl_y or camera.camera_angle_x or camera.camera_angle_y):
        raise InputError(f"{source} has no focal length. Give fl_x or camera_angle_x, there or at the top level.")

    def intrinsics(size: Size) -> np.ndarray:
        height, width = size
        fx = camera.fl_x or (camera.camera_angle_x and width / 2 / math.tan(camera.camera_angle_x / 2))
        fy = camera.fl_y or (camera.camera_angle_y and height / 2 / math.tan(camera.camera_angle_y / 2))
        cx, cy = (width / 2 if camera.cx is None else camera.cx), (height / 2 if camera.cy is None else camera.cy)
        return as_intrinsics([[fx or fy, 0, cx], [0, fy or fx, cy], [0, 0, 1]], source, size)

    maps: dict[MapKind, MapSource] = {}
    if entry.mask_path:
        maps["pixel_mask"] = map_file("pixel_mask", locate(path.parent, entry.mask_path))
    # instant-ngp reads depth_path only where the unit is given, and Blender's own depth pictures have none.
    if depth := entry.depth_file_path or (description.integer_depth_scale and entry.depth_path):
        unit = description.integer_depth_scale or 0.001
        maps["sensor_depth"] = map_file("sensor_depth", locate(path.parent, depth), unit)
    fisheye = camera.is_fisheye or camera.camera_model == "OPENCV_FISHEYE"
    lens = Lens((camera.k1, camera.k2, camera.k3, camera.k4), (camera.p1, camera.p2), fisheye=fisheye)
    photo = locate_photo(path.parent, entry.file_path)
    pose = as_pose(entry.transform_matrix, f"{source}.transform_matrix")
    size = (round(camera.h), round(camera.w)) if camera.h and camera.w else None
    return Shot(photo.stem, photo, None if pose is None else pose @ FLIP_Y_AND_Z, intrinsics, size, lens, maps)
