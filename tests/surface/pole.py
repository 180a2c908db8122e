"""A bare room with one thin pole, traced exactly. The photos show the pole, and the priors show the room without it."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.surface.ball import pixel_rays

HALF_SIDES = np.array([1.0, 1.0, 0.5])  # z is up
FOOT, HEIGHT, RADIUS = np.array([0.1, -0.05, -0.5]), 0.5, 0.06
SIZE = (48, 48)
INTRINSICS = np.array([[40.0, 0, 24], [0, 40, 24], [0, 0, 1]])


def poses(count=32):
    """A walk around the pole, in turn low and high."""
    for index in range(count):
        turn = 2 * np.pi * index / count
        origin = np.array([0.75 * np.cos(turn), 0.75 * np.sin(turn), (-0.1, 0.2)[index % 2]])
        forward = np.array([0, 0, -0.25]) - origin
        right = np.cross(forward, [0, 0, 1])
        axes = np.column_stack([right, np.cross(forward, right), forward])
        yield np.block([[axes / np.linalg.norm(axes, axis=0), origin[:, None]], [0, 0, 0, 1]])


def trace(pose):
    """The photo, and the empty room's z-depth and normals in camera axes."""
    origin, directions = pose[:3, 3], pixel_rays(INTRINSICS, SIZE) @ pose[:3, :3].T
    exits = (np.sign(directions) * HALF_SIDES - origin) / directions
    depth, normals = exits.min(-1), -np.eye(3)[exits.argmin(-1)] * np.sign(directions)
    rgb = [0.8, 0.78, 0.72] + (normals @ [0.08, 0.04, -0.1])[..., None]

    offset, level = (origin - FOOT)[:2], directions[..., :2]
    a, b = (level**2).sum(-1), level @ offset
    square = b**2 - a * (offset @ offset - RADIUS**2)
    heights = [
        origin[2] - FOOT[2] + directions[..., 2] * (-b + side * np.sqrt(square.clip(min=0))) / a for side in (-1, 1)
    ]
    rgb[(square > 0) & (np.minimum(*heights) < HEIGHT) & (np.maximum(*heights) > 0) & (heights[0] > 0)] = 0.1
    return np.rint(255 * rgb).astype(np.uint8), depth, normals @ pose[:3, :3]


def write_room(folder):
    folder, frames = Path(folder), []
    folder.mkdir()
    for index, pose in enumerate(poses()):
        rgb, depth, normals = trace(pose)
        paths = {"rgb_path": f"{index}.png", "mono_depth_path": f"{index}_depth.npy"}
        paths["mono_normal_path"] = f"{index}_normal.npy"
        Image.fromarray(rgb).save(folder / paths["rgb_path"])
        np.save(folder / paths["mono_depth_path"], depth)
        np.save(folder / paths["mono_normal_path"], (normals + 1) / 2)
        frames.append(paths | {"camtoworld": pose.tolist(), "intrinsics": INTRINSICS.tolist()})
    box = {"aabb": [(-1.1 * HALF_SIDES).tolist(), (1.1 * HALF_SIDES).tolist()]}
    content = {"has_mono_prior": True, "mode": "room", "scene_box": box, "frames": frames}
    (folder / "meta_data.json").write_text(json.dumps(content))
    return folder
