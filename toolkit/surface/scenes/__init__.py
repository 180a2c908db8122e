"""A reader per capture format, chosen by what a folder holds."""

from pathlib import Path

from toolkit.surface.scenes.built_in import built_in_room
from toolkit.surface.scenes.meta_data import read_meta_data
from toolkit.surface.scenes.rgbd import pose_files, read_rgbd
from toolkit.surface.scenes.scene import Scene
from toolkit.training.errors import InputError, did_you_mean


def load_scene(path: Path | None) -> Scene:
    """Read a scene folder or its meta_data.json. None gives the built-in room."""
    if path is None:
        return built_in_room()
    if not path.exists():
        siblings = [str(other) for other in path.parent.glob("*") if other.name[:2] == path.name[:2]]
        raise InputError(f"data.path: {path} does not exist.{did_you_mean(str(path), siblings)} Name a scene folder.")
    if path.is_file() and path.suffix == ".json":
        return read_meta_data(path)
    if (path / "meta_data.json").is_file():
        return read_meta_data(path / "meta_data.json")
    if pose_files(path):
        return read_rgbd(path)
    raise InputError(
        f"data.path: {path} is not a scene. Name a folder that holds meta_data.json, or RGB-D frames as "
        "NAME.color.jpg, NAME.depth.png and NAME.pose.txt."
    )
