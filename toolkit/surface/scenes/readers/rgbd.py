"""Posed colour and depth frames: loose files as in 7-Scenes and 3DMatch, or ScanNet's exported folders."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from toolkit.images.files import natural_order, read_header
from toolkit.surface.scenes.capture import Capture, Shot
from toolkit.surface.scenes.lens import Size
from toolkit.surface.scenes.map_files import map_file
from toolkit.surface.scenes.matrices import as_intrinsics, as_pose, read_matrix
from toolkit.surface.scenes.readers.listings import locate_photo
from toolkit.training.errors import InputError

_POSE_SUFFIX = ".pose.txt"
Intrinsics = Callable[[Size], np.ndarray]


def pose_files(folder: Path, pattern: str = f"[!.]*{_POSE_SUFFIX}") -> list[Path]:
    return sorted(folder.glob(pattern), key=natural_order)


def read_rgbd(folder: Path) -> Capture:
    depth_camera, color_camera = folder / "camera-intrinsics.txt", folder / "color-intrinsics.txt"
    if not depth_camera.is_file():
        raise InputError(f"{depth_camera} does not exist. Write the depth camera's 3x3 matrix there.")
    for depth_file in folder.glob("[!.]*.depth.png"):
        pose_file = depth_file.with_name(depth_file.name.removesuffix(".depth.png") + _POSE_SUFFIX)
        if not pose_file.exists():
            raise InputError(f"{pose_file} does not exist. Restore it, or remove {depth_file.name}.")
    cameras = _intrinsics(color_camera if color_camera.is_file() else depth_camera), _intrinsics(depth_camera)
    shots = []
    for pose_file in pose_files(folder):
        name = pose_file.name.removesuffix(_POSE_SUFFIX)
        photo, depth_file = locate_photo(folder, f"{name}.color.jpg"), folder / f"{name}.depth.png"
        one_camera = not color_camera.is_file() and photo.is_file() and depth_file.is_file()
        if one_camera and read_header(photo).upright_size != read_header(depth_file).upright_size:
            raise InputError(
                f"{photo} and its depth image differ in size, so one matrix cannot serve both. "
                "Write the colour camera's into color-intrinsics.txt."
            )
        shots.append(_with_depth(_shot(name, photo, pose_file, cameras[0]), depth_file, cameras[1]))
    return Capture("RGB-D frames", folder, shots)


def is_scannet(folder: Path) -> bool:
    return bool(pose_files(folder / "pose", "[!.]*.txt"))


def read_scannet(folder: Path) -> Capture:
    def camera(kind: str) -> Intrinsics:
        name = f"intrinsic_{kind}.txt"
        return _intrinsics(folder / name if (folder / name).is_file() else folder / "intrinsic" / name)

    color_camera = camera("color")
    shots = [
        _shot(path.stem, locate_photo(folder / "color", f"{path.stem}.jpg"), path, color_camera)
        for path in pose_files(folder / "pose", "[!.]*.txt")
    ]
    if (folder / "depth").is_dir():
        depth_camera = camera("depth")
        shots = [_with_depth(shot, folder / "depth" / f"{shot.name}.png", depth_camera) for shot in shots]
    whole_video = len(shots) > 500 and shots[1].name == "1"
    return Capture("a ScanNet export", folder, shots, every=10 if whole_video else 1)


def _shot(name: str, photo: Path, pose_file: Path, camera: Intrinsics) -> Shot:
    return Shot(name, photo, as_pose(read_matrix(pose_file), str(pose_file)), camera)


def _with_depth(shot: Shot, depth_file: Path, camera: Intrinsics) -> Shot:
    return replace(shot, maps={"sensor_depth": map_file("sensor_depth", depth_file, 0.001)._replace(intrinsics=camera)})


def _intrinsics(path: Path) -> Intrinsics:
    rows = read_matrix(path)

    @functools.cache
    def for_size(size: Size) -> np.ndarray:
        intrinsics = as_intrinsics(rows, str(path), size)
        intrinsics[:2, 2] += 0.5  # these files put pixel centres on whole numbers
        return intrinsics

    return for_size
