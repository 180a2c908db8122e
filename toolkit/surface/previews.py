"""Pictures that show how a reconstruction is going."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import trimesh

from toolkit.images import false_color, save_panels
from toolkit.surface.losses import psnr
from toolkit.surface.rays import Rays
from toolkit.surface.rendering import Render
from toolkit.surface.scenes.scene import Frame, Scene
from toolkit.surface.views import Views
from toolkit.surface.visibility import shaded_view

_RAYS_PER_CHUNK = 2048
_LONGEST_SIDE = 640
_MESH_VIEW_WIDTH = 480


@torch.no_grad()
def preview_views(
    path: Path, render: Callable[[Rays], Render], frames: Sequence[Frame], box: np.ndarray, device: torch.device
) -> float:
    """Render frames that training has not seen, write a row of panels for each, and return the mean PSNR."""
    views = Views(frames, box, device)
    rows, scores = [], []
    for index, frame in enumerate(frames):
        stride = math.ceil(max(frame.size) / _LONGEST_SIDE)
        pixels = torch.arange(math.prod(frame.size), device=device).view(frame.size)[::stride, ::stride]
        image = torch.tensor([index], device=device)
        chunks = (views.first_pixels[index] + pixels.reshape(1, -1)).split(_RAYS_PER_CHUNK, 1)
        parts = [render(views.rays(image, chunk)._replace(images=None))[:5] for chunk in chunks]
        rgb, depth, normal, deflected, angle = (
            torch.cat(maps, 1)[0].unflatten(0, pixels.shape).cpu().numpy() for maps in zip(*parts, strict=True)
        )
        photo = frame.rgb[::stride, ::stride] / np.float32(255)
        scores.append(float(psnr(torch.from_numpy(rgb), torch.from_numpy(photo))))
        rotation = frame.camera_to_world[:3, :3]
        rows.append(
            {
                f"photo {frame.name}": photo,
                f"render, {scores[-1]:.1f} dB": rgb,
                "error, 0 to 0.3": false_color(np.abs(rgb - photo).mean(-1), 0, 0.3),
                "depth": false_color(depth, depth.min(), depth.max(), "viridis"),
                "normal": (1 - normal @ rotation) / 2,
                "deflected normal": (1 - deflected @ rotation) / 2,
                "angle, 0 to 60 degrees": false_color(np.degrees(angle), 0, 60),
            }
        )
    save_panels(path, rows)
    return float(np.mean(scores))


def save_mesh_views(path: Path, mesh: trimesh.Trimesh, scene: Scene) -> None:
    """The mesh, still in the scene's cube, from above and from three of the cameras."""
    frames = [scene.frames[index * len(scene.frames) // 3] for index in range(3)]
    cameras = {"overview": _overview_camera(mesh, scene)}
    for frame in frames:
        zoom = _MESH_VIEW_WIDTH / frame.size[1]
        size = round(frame.size[0] * zoom), _MESH_VIEW_WIDTH
        cameras[f"from {frame.name}"] = (frame.intrinsics * [[zoom], [zoom], [1]], frame.camera_to_world, size)
    pictures = {label: shaded_view(mesh, *camera) for label, camera in cameras.items()}
    save_panels(path, [{label: pair[kind] for label, pair in pictures.items()} for kind in range(2)])


def _overview_camera(mesh: trimesh.Trimesh, scene: Scene) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """Behind and above the photographer, where up is what was up in the average photo."""
    rotations = np.stack([frame.camera_to_world[:3, :3] for frame in scene.frames])
    # The first photo's small extra vote settles the direction when the others cancel, as on a full turn.
    _, down, ahead = (rotations.mean(0) + 0.05 * (rotations[0] + 0.5 * rotations[0][:, [2, 1, 0]])).T
    down = trimesh.unitize(down)
    right = trimesh.unitize(np.cross(down, ahead))
    forward = trimesh.unitize(np.cross(right, down) + 0.7 * down)
    pose = np.eye(4)
    pose[:3, :3] = np.column_stack([right, np.cross(forward, right), forward])
    low, high = np.quantile(np.asarray(mesh.vertices) @ pose[:3, :3], [0.002, 0.998], axis=0)
    height, width = _MESH_VIEW_WIDTH * 3 // 4, _MESH_VIEW_WIDTH
    focal = 2 * width
    distance = 1.1 * focal * max((high - low)[:2] / [width, height])
    pose[:3, 3] = pose[:3, :3] @ ((low + high) / 2 - [0, 0, distance])
    return np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]]), pose, (height, width)
