"""A house front under a clear sky, traced exactly: patterned ground, a wall with a bare panel, and a ball. z is up."""

import functools
import json
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from tests.surface.ball import pixel_rays
from toolkit.scenes.thumbnails import Thumbnails

SIZE, INTRINSICS = (90, 120), np.array([[100.0, 0, 60], [0, 100, 45], [0, 0, 1]])
ROOF, BALL, RADIUS = 1.6, np.array([0.9, -0.6, 0.35]), 0.35  # the wall is y = 0
_PATTERN = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(64, 64, 64)), 0.8, mode="wrap")


def distance(points):
    """To the surfaces, from free space."""
    wall = np.hypot(points[..., 1], (points[..., 2] - ROOF).clip(min=0))
    return np.minimum(np.minimum(wall, np.abs(points[..., 2])), np.abs(np.linalg.norm(points - BALL, axis=-1) - RADIUS))


def on_panel(points):
    return (np.abs(points - [-0.5, 0, 0.85]) < [0.6, 0.03, 0.45]).all(-1)


def poses():
    for index, x in enumerate(np.linspace(-1.4, 1.4, 8)):
        origin = np.array([x, -3.2 + 0.15 * (index % 3), 1.1 + 0.3 * (index % 2)])
        forward = np.array([0.3 * x, 0, 1.0]) - origin
        right = np.cross(forward, [0, 0, 1])
        axes = np.column_stack([right, np.cross(forward, right), forward])
        yield np.block([[axes / np.linalg.norm(axes, axis=0), origin[:, None]], [0, 0, 0, 1]])


def trace(pose, zoom):
    """The photo, and the z-depth, which is 0 in the sky."""
    origin = pose[:3, 3]
    rays = pixel_rays(INTRINSICS * [[zoom], [zoom], [1]], (SIZE[0] * zoom, SIZE[1] * zoom)) @ pose[:3, :3].T
    wall, ground = -origin[1] / rays[..., 1], -origin[2] / rays[..., 2].clip(max=-1e-9)
    a, b = (rays**2).sum(-1), rays @ (origin - BALL)
    square = b**2 - a * ((origin - BALL) @ (origin - BALL) - RADIUS**2)
    depth = np.minimum(np.minimum(wall, ground), np.where(square > 0, (-b - np.sqrt(square.clip(min=0))) / a, np.inf))
    points = origin + depth[..., None] * rays
    pattern = ndimage.map_coordinates(_PATTERN, np.moveaxis(16 * points, -1, 0), order=1, mode="grid-wrap")
    rgb = (0.45 + 0.1 * pattern / _PATTERN.std())[..., None] * [1, 0.8, 0.7]
    rgb[on_panel(points)], rgb[sky := points[..., 2] > ROOF] = 0.9, (0.5, 0.7, 1)
    return np.rint(255 * rgb.clip(0, 1)).astype(np.uint8), (depth * ~sky).astype(np.float32)


@functools.cache
def views(zoom=1):
    """With exact depth and poses."""
    cameras = np.stack(list(poses()))
    rgb, depth = map(np.stack, zip(*(trace(pose, zoom) for pose in cameras), strict=True))
    sizes, intrinsics = np.tile(depth.shape[1:], (8, 1)), np.tile(INTRINSICS * [[zoom], [zoom], [1]], (8, 1, 1))
    return Thumbnails(rgb, depth >= 0, depth, (depth > 0).astype(np.float32), sizes, intrinsics, cameras)


def write(folder, cameras=None, zoom=1):
    """Photos and poses alone, as a transforms.json."""
    (folder := Path(folder)).mkdir()
    yard, frames = views(zoom), []
    for index, pose in enumerate(yard.poses if cameras is None else cameras):
        Image.fromarray(yard.rgb[index]).save(folder / (name := f"IMG {index}.png"))
        frames.append({"file_path": name, "transform_matrix": (pose * [1, -1, -1, 1]).tolist()})
    camera = zoom * np.array([100, 100, 60, 45, *SIZE])
    content = dict(zip(("fl_x", "fl_y", "cx", "cy", "h", "w"), camera.tolist(), strict=True))
    (folder / "transforms.json").write_text(json.dumps(content | {"frames": frames}))
    return folder
