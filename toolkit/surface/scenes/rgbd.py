"""Folders of NAME.color.jpg, NAME.depth.png and NAME.pose.txt, as in 7-Scenes and 3DMatch."""

from pathlib import Path

import numpy as np

from toolkit.images import read_integer_map, read_rgb
from toolkit.surface.scenes.depth_maps import register
from toolkit.surface.scenes.matrices import as_intrinsics, as_pose, read_matrix
from toolkit.surface.scenes.scene import Frame, Scene, make_scene
from toolkit.training.errors import InputError

_POSE_SUFFIX = ".pose.txt"


def pose_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(f"*{_POSE_SUFFIX}") if not path.name.startswith("."))


def read_rgbd(folder: Path) -> Scene:
    depth_camera = folder / "camera-intrinsics.txt"
    if not depth_camera.is_file():
        raise InputError(f"{depth_camera} does not exist. Write the depth camera's 3x3 matrix there.")
    color_camera = folder / "color-intrinsics.txt"
    if not color_camera.is_file():
        color_camera = depth_camera
    for depth_file in folder.glob("[!.]*.depth.png"):
        pose_file = depth_file.with_name(depth_file.name.removesuffix(".depth.png") + _POSE_SUFFIX)
        if not pose_file.exists():
            raise InputError(f"{pose_file} does not exist. Restore it, or remove {depth_file.name}.")
    frames = [_read_frame(path, depth_camera, color_camera) for path in pose_files(folder)]
    if not any(np.any(frame.sensor_depth) for frame in frames):
        raise InputError(f"The depth images in {folder} hold no measurement. They must be in millimetres.")
    return make_scene(frames, bounds=None, to_world=np.eye(4))


def _read_frame(pose_file: Path, depth_camera: Path, color_camera: Path) -> Frame:
    name = pose_file.name.removesuffix(_POSE_SUFFIX)
    choices = [pose_file.with_name(f"{name}.color.{suffix}") for suffix in ("jpg", "png", "jpeg", "JPG", "PNG")]
    color_file = next((path for path in choices if path.exists()), choices[0])
    rgb = read_rgb(color_file)
    millimetres = read_integer_map(pose_file.with_name(f"{name}.depth.png"))
    if color_camera == depth_camera and millimetres.shape != rgb.shape[:2]:
        raise InputError(
            f"{color_file} and its depth image differ in size, so one matrix cannot serve both. "
            "Write the colour camera's into color-intrinsics.txt."
        )
    depth = np.where(millimetres == 65535, 0, millimetres / 1000).astype(np.float32)
    intrinsics = _read_intrinsics(color_camera, rgb.shape[:2])
    depth = register(depth, _read_intrinsics(depth_camera, depth.shape), intrinsics, rgb.shape[:2])
    return Frame(name, rgb, intrinsics, as_pose(read_matrix(pose_file), str(pose_file)), sensor_depth=depth)


def _read_intrinsics(path: Path, size: tuple[int, int]) -> np.ndarray:
    intrinsics = as_intrinsics(read_matrix(path), size, str(path))
    intrinsics[:2, 2] += 0.5  # these files put pixel centres on whole numbers
    return intrinsics
