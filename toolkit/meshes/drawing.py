"""Shaded views of a mesh, and what a report must know of its scene."""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from toolkit.common.files import write_json, writing_to
from toolkit.common.results import writing_result
from toolkit.images import save_panels
from toolkit.images.threads import read_ahead
from toolkit.meshes.assets.upright import find_placement
from toolkit.meshes.settings import ExportSettings
from toolkit.meshes.visibility import shaded_view
from toolkit.scenes.frames import Frame
from toolkit.scenes.scene import Scene
from toolkit.training.report.mesh_view import VIEWPOINT_FILE, simplify

_MESH_VIEW_WIDTH = 480
_CAMERA_SIZE = 0.04  # the depth of a camera's pyramid, in the cube's units


def save_mesh_views(path: Path, mesh: trimesh.Trimesh, scene: Scene) -> None:
    """The mesh, still in the scene's cube, from above and from three of the cameras."""
    frames = [scene.frames[index * len(scene.frames) // 3] for index in range(3)]
    cameras = {"overview": _overview_camera(mesh, scene)}
    for frame in frames:
        zoom = _MESH_VIEW_WIDTH / max(frame.size)
        size = round(frame.size[0] * zoom), round(frame.size[1] * zoom)
        cameras[f"from {frame.name}"] = (frame.intrinsics * [[zoom], [zoom], [1]], frame.camera_to_world, size)
    pictures = dict(zip(cameras, read_ahead(lambda camera: shaded_view(mesh, *camera), cameras.values()), strict=True))
    with writing_result(path, "views of a mesh") as partial:
        save_panels(partial, [{label: pair[kind] for label, pair in pictures.items()} for kind in range(2)])
    with writing_to(viewpoint := path.with_name(VIEWPOINT_FILE)):
        write_json(viewpoint, _upright_axes(mesh, scene) | _photos(scene) | {"metric": scene.metric})


def _upright_axes(mesh: trimesh.Trimesh, scene: Scene) -> dict[str, Any]:
    """Along the floor and the walls, as an asset's are. The input's coordinates may have any direction up."""
    vertices, faces, _ = simplify(np.asarray(mesh.vertices), np.asarray(mesh.faces), np.asarray(mesh.vertices), 20_000)
    coarse = trimesh.Trimesh(vertices, faces, process=False)
    placement = find_placement(coarse, scene, coarse.scale / 200, ExportSettings())
    right, up = trimesh.unitize(placement.from_cube[:2, :3] @ scene.to_world[:3, :3].T)
    return {"right": right.tolist(), "up": up.tolist(), "back": np.cross(right, up).tolist()}


def _photos(scene: Scene) -> dict[str, Any]:
    """The cameras of those that were used, as pyramids in the input's coordinates, and the names of the others."""

    def pyramid(frame: Frame) -> list[list[float]]:
        height, width = frame.size
        pixels = np.array([[0, 0, 0], [0, 0, 1], [width, 0, 1], [width, height, 1], [0, height, 1]])
        corners = _CAMERA_SIZE * pixels @ np.linalg.inv(frame.intrinsics).T
        return trimesh.transform_points(corners, scene.to_world @ frame.camera_to_world).tolist()

    used = {frame.name for frame in (*scene.training_frames, *scene.held_out_frames)}
    left_out = (
        ("held out to score the renders (data.held_out)", [frame.name for frame in scene.held_out_frames]),
        ("not listed in data.frames", [frame.name for frame in scene.frames if frame.name not in used]),
        *scene.left_out,
    )
    return {"cameras": list(map(pyramid, scene.training_frames)), "left_out": [each for each in left_out if each[1]]}


def _usual_right_and_down(scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    rotations = np.stack([frame.camera_to_world[:3, :3] for frame in scene.frames])
    # The first photo's small extra vote settles the direction when the others cancel, as on a full turn.
    _, down, ahead = (rotations.mean(0) + 0.05 * (rotations[0] + 0.5 * rotations[0][:, [2, 1, 0]])).T
    down = down if scene.up is None else -scene.up
    return trimesh.unitize(np.cross(down, ahead)), trimesh.unitize(down)


def _overview_camera(mesh: trimesh.Trimesh, scene: Scene) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """Behind and above the photographer, where up is what was up in the average photo."""
    right, down = _usual_right_and_down(scene)
    forward = trimesh.unitize(np.cross(right, down) + 0.7 * down)
    pose = np.eye(4)
    pose[:3, :3] = np.column_stack([right, np.cross(forward, right), forward])
    low, high = np.quantile(np.asarray(mesh.vertices) @ pose[:3, :3], [0.002, 0.998], axis=0)
    height, width = _MESH_VIEW_WIDTH * 3 // 4, _MESH_VIEW_WIDTH
    focal = 2 * width
    distance = 1.1 * focal * max((high - low)[:2] / [width, height])
    pose[:3, 3] = pose[:3, :3] @ ((low + high) / 2 - [0, 0, distance])
    return np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]]), pose, (height, width)
