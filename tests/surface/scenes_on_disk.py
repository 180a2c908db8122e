"""Small scenes, and writers that put them on disk in each format."""

import functools
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.surface import ball
from toolkit.images.files import matching_images
from toolkit.scenes import SceneSettings, preparing
from toolkit.scenes.normalise import make_scene
from toolkit.scenes.readers.built_in import built_in_room
from toolkit.surface import Views

# Turns by 90 degrees, triples and shifts.
SIMILARITY = np.array([[0, -3, 0, 10], [3, 0, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1.0]])


@functools.cache
def small_room():
    return make_scene(built_in_room(frames=8, size=(24, 32))[0], SceneSettings())


def all_rays(scene, backdrop=None):
    views = Views(scene, scene.frames, torch.device("cpu"), backdrop)
    return views.rays(torch.arange(len(views)), views.first_pixels[:, None] + torch.arange(views.fewest_pixels))


def edit(path, change):
    """Change a JSON file, or a folder's meta_data.json, in place."""
    path = path / "meta_data.json" if path.is_dir() else path
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def write_meta_data(folder, depth_unit=1.0, channels_first=False, sensor_depth=False, **changes):
    folder = Path(folder)
    folder.mkdir()
    entries = []
    for index, frame in enumerate(small_room().frames):
        maps = frame.load()
        normal = (maps.prior_normal + 1) / 2
        Image.fromarray(maps.rgb).save(folder / f"{index}.png")
        np.save(folder / f"{index}_depth.npy", maps.prior_depth * depth_unit)
        np.save(folder / f"{index}_normal.npy", np.moveaxis(normal, 2, 0) if channels_first else normal)
        if sensor_depth:  # not true to the room, but with a share of holes that differs from frame to frame
            np.save(folder / f"{index}_sensor.npy", maps.prior_depth * (np.arange(32) >= 3 * index))
        entries.append(
            {
                "rgb_path": f"{index}.png",
                "mono_depth_path": f"{index}_depth.npy",
                "mono_normal_path": f"{index}_normal.npy",
                "mask_path": f"{index}_mask.npy",
                "sensor_depth_path": f"{index}_sensor.npy",
                "camtoworld": frame.camera_to_world.tolist(),
                "intrinsics": frame.intrinsics.tolist(),
            }
        )
    description = {"height": 24, "width": 32, "has_mono_depth": True, "has_mono_normal": True, "frames": entries}
    description["has_sensor_depth"] = sensor_depth
    (folder / "meta_data.json").write_text(json.dumps(description | {"worldtogt": SIMILARITY.tolist()} | changes))
    return folder


SPHERE_CENTRE, SPHERE_RADIUS = np.array([4.0, -7.0, 2.0]), 2.0


def write_rgbd(folder, frames=12):
    """Views from inside a sphere, by a depth camera that is narrower and smaller than the colour camera."""
    folder = Path(folder)
    folder.mkdir()
    depth_camera = np.array([[22.0, 0, 19.5], [0, 22.0, 14.5], [0, 0, 1]])
    np.savetxt(folder / "camera-intrinsics.txt", depth_camera)
    np.savetxt(folder / "color-intrinsics.txt", [[28, 0, 30], [0, 28, 25], [0, 0, 1]])
    rows, columns = np.mgrid[:30, :40]
    in_camera = np.stack([columns, rows, np.ones_like(rows)], -1) @ np.linalg.inv(depth_camera).T
    rng = np.random.default_rng(0)
    for index, rotation in enumerate(Rotation.create_group("T").as_matrix()[:frames]):
        offset = rng.uniform(-0.4, 0.4, 3)
        directions = in_camera @ rotation.T
        a, b = (directions**2).sum(-1), directions @ offset
        depth = (np.sqrt(b**2 - a * (offset @ offset - SPHERE_RADIUS**2)) - b) / a
        millimetres = np.rint(depth * 1000).astype(np.uint16)
        millimetres[4:8, 4:8], millimetres[20:24, 30:34] = 0, 65535
        Image.fromarray(millimetres).save(folder / f"frame-{index:02d}.depth.png")
        Image.new("RGB", (64, 48), (200, 120, 40)).save(folder / f"frame-{index:02d}.color.jpg")
        pose = np.eye(4)
        pose[:3] = np.column_stack([rotation * 1.0002, SPHERE_CENTRE + offset])
        np.savetxt(folder / f"frame-{index:02d}.pose.txt", pose)
    return folder


def colmap_places(monkeypatch, count):
    """A stand-in that finds the ball's true poses for the first frames."""

    calls = []

    def estimate_poses(project, *_):
        calls.append(project)
        (model := project / "sparse").mkdir()
        (fx, _, cx), (_, fy, cy), _ = ball.INTRINSICS
        (model / "cameras.txt").write_text(f"1 PINHOLE {ball.SIZE[1]} {ball.SIZE[0]} {fx} {fy} {cx} {cy}")
        rows, frames = [], matching_images(project / "images", "*/*")
        for index, pose in enumerate(np.linalg.inv(ball.poses()[:count])):
            numbers = [*np.roll(Rotation.from_matrix(pose[:3, :3]).as_quat(), 1), *pose[:3, 3]]
            rows.append(f"{index + 1} {' '.join(map(str, numbers))} 1 camera-0/{frames[index].name}\n\n")
        (model / "images.txt").write_text("".join(rows))

    monkeypatch.setattr(preparing, "estimate_poses", estimate_poses)
    return calls
