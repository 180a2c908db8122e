"""A reader per capture format, chosen by what a path holds."""

from pathlib import Path

from toolkit.common.errors import InputError, did_you_mean
from toolkit.common.text import read_json
from toolkit.images.files import matching_images
from toolkit.images.video import VIDEO_SUFFIXES
from toolkit.surface.scenes.capture import Capture
from toolkit.surface.scenes.readers.cameras_npz import read_cameras_npz
from toolkit.surface.scenes.readers.colmap import find_model, other_models, read_colmap
from toolkit.surface.scenes.readers.meta_data import read_meta_data
from toolkit.surface.scenes.readers.rgbd import (
    is_scannet,
    pose_files,
    read_rgbd,
    read_scannet,
    read_sequences,
    sequence_folders,
)
from toolkit.surface.scenes.readers.scanner_app import is_scanner_app, read_scanner_app
from toolkit.surface.scenes.readers.transforms import read_transforms

_CAMERA_FILES = (
    "meta_data.json",
    "transforms.json",
    "transforms_train.json",
    "cameras.npz",
    "cameras_sphere.npz",
    "metadata.json",
)


class NoCamerasError(InputError):
    """The path holds no camera file of any known format."""


def read_capture(path: Path, crop: str = "auto", images: Path | None = None, reader_version: int = 2) -> Capture:
    """Read a scene's folder, or its camera file. `crop` is for MonoSDF's cameras, and `images` for COLMAP's."""
    if not path.exists():
        siblings = [str(other) for other in path.parent.glob("*") if other.name[:2] == path.name[:2]]
        raise InputError(f"data.path: {path} does not exist.{did_you_mean(str(path), siblings)} Name a scene folder.")
    if path.is_dir():
        if (path / "prepare.json").is_file() and not (path / "meta_data.json").is_file():
            raise InputError(f"{path} is not fully prepared. Repeat the prepare command, which continues.")
        if name := next((name for name in _CAMERA_FILES[:-1] if (path / name).is_file()), None):
            return read_capture(path / name, crop, reader_version=reader_version)
        if is_scanner_app(path):
            return read_scanner_app(path)
        if pose_files(path):
            return read_rgbd(path)
        if is_scannet(path):
            return read_scannet(path)
        if model := find_model(path):
            return read_colmap(model, images, reader_version, other_models(model) if model != path else ())
        if sequence_folders(path):
            return read_sequences(path)
        if (path / _CAMERA_FILES[-1]).is_file() and not matching_images(path):
            return _read_json_capture(path / _CAMERA_FILES[-1], reader_version)
    elif path.suffix.lower() == ".json":
        return _read_json_capture(path, reader_version)
    elif path.suffix.lower() == ".npz":
        return read_cameras_npz(path, crop, reader_version)
    elif path.stem in ("cameras", "images", "points3D") and path.suffix in (".bin", ".txt"):
        passed_over = [path] if path.suffix == ".txt" and path.with_name("cameras.bin").is_file() else []
        return read_colmap(path.parent, images, reader_version, passed_over)
    if path.suffix.lower() in VIDEO_SUFFIXES or matching_images(path) or matching_images(path, "*/*"):
        raise NoCamerasError(f"data.path: {path} has pictures but no cameras. The prepare verb makes a scene of it.")
    raise NoCamerasError(
        f"data.path: {path} is not a scene. Name a folder that holds meta_data.json, transforms.json, cameras.npz, "
        "a COLMAP model, a ScanNet export or RGB-D frames. docs/scenes.md describes them."
    )


def _read_json_capture(path: Path, reader_version: int) -> Capture:
    """By its keys, since the files' names are not reliable."""
    content = read_json(path)
    keys = set(content) if isinstance(content, dict) else set()
    if {"poses", "K"} <= keys:
        raise InputError(
            f"{path} is a Record3D export, which is not read. Convert it with nerfstudio's "
            "`ns-process-data record3d`, or give its photos to the prepare verb."
        )
    frames = content["frames"] if "frames" in keys else None
    if isinstance(frames, list) and frames and isinstance(frames[0], dict):
        keys |= set(frames[0])
    nerf = keys & {"transform_matrix", "file_path"} and "camtoworld" not in keys
    return read_transforms(path, content, reader_version) if nerf else read_meta_data(path, content)
