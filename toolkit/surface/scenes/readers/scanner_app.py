"""3D Scanner App's "All Data" export: a JSON camera per frame, LiDAR depth, and a photo for some of the frames."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from toolkit.common.text import read_json
from toolkit.images.files import natural_order, read_header
from toolkit.surface.scenes.capture import Capture, MapKind, Shot
from toolkit.surface.scenes.files.listings import checked, locate_photo
from toolkit.surface.scenes.files.maps import map_file
from toolkit.surface.scenes.files.matrices import as_intrinsics, as_pose

_FROM_OPENGL = np.diag([1.0, -1, -1, 1])


class _Camera(BaseModel):
    intrinsics: list[float] = Field(min_length=9, max_length=9)
    pose: list[float] = Field(alias="cameraPoseARFrame", min_length=16, max_length=16)


def is_scanner_app(folder: Path) -> bool:
    return any(folder.glob("frame_[0-9]*.json"))


def read_scanner_app(folder: Path) -> Capture:
    shots = []
    for path in sorted(folder.glob("frame_[0-9]*.json"), key=natural_order):
        camera, number = checked(_Camera, read_json(path), path), path.stem.removeprefix("frame_")
        files: dict[MapKind, Path] = {
            "sensor_depth": folder / f"depth_{number}.png",
            "depth_confidence": folder / f"conf_{number}.png",
        }
        maps = {kind: map_file(kind, file, 0.001) for kind, file in files.items() if file.is_file()}
        pose = as_pose(np.reshape(camera.pose, (4, 4)) @ _FROM_OPENGL, str(path))
        intrinsics = partial(as_intrinsics, np.reshape(camera.intrinsics, (3, 3)), str(path))
        shots.append(Shot(path.stem, locate_photo(folder, f"{path.stem}.jpg"), pose, intrinsics, maps=maps))
    with_photo = [shot for shot in shots if Path(str(shot.photo)).is_file()]
    depth_shots = []
    if with_photo:
        size, names = read_header(Path(str(with_photo[0].photo))).stored_size, {shot.name for shot in with_photo}
        for shot in shots:
            if shot.name not in names and "sensor_depth" in shot.maps:
                depth_size = read_header(Path(shot.maps["sensor_depth"].name)).stored_size
                depth_shots.append(replace(shot, photo=np.broadcast_to(np.uint8(0), (*depth_size, 3)), size=size))
    up = np.array([0.0, 1, 0])
    return Capture(
        "a 3D Scanner App export", folder, with_photo or shots, ignores_exif=True, up=up, depth_shots=depth_shots
    )
