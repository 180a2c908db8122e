"""The part of a surface that an asset keeps. A plane (4,) keeps the points p with plane · (p, 1) ≥ 0."""

from collections.abc import Sequence

import numpy as np
import trimesh
from scipy.spatial import KDTree

from toolkit.common.errors import InputError
from toolkit.meshes.extraction import component_labels, keep_faces
from toolkit.meshes.raster import rasterize
from toolkit.meshes.visibility import project
from toolkit.scenes.frames import Frame, evenly_spaced

_GAZE = 48  # pixels across the middle of a picture, in which the object is sought
_FEWEST_FACES = 100
_GROUND_CELLS = 2.0  # how far from its plane the ground may lie, at least


def without_crumbs(mesh: trimesh.Trimesh, size: float) -> trimesh.Trimesh:
    """Without the connected parts whose longest side is under `size`. The largest always stays."""
    labels = component_labels(mesh)
    sides = np.ptp(_bounds(mesh, labels), axis=0).max(1)
    return keep_faces(mesh, (sides >= min(size, sides.max()))[labels])


def box_planes(box: Sequence[float], from_cube: np.ndarray) -> np.ndarray:
    """(6, 4) in the cube, from the lowest and the highest corner in the upright frame."""
    planes = np.block([[np.eye(3), -np.array(box[:3])[:, None]], [-np.eye(3), np.array(box[3:])[:, None]]]) @ from_cube
    return planes / np.linalg.norm(planes[:, :3], axis=1, keepdims=True)


def cut(mesh: trimesh.Trimesh, planes: np.ndarray) -> trimesh.Trimesh:
    """Faces that cross a plane are pressed onto it, which gives a straight edge and adds no sliver."""
    for plane in planes:
        mesh = keep_faces(mesh, (np.asarray(mesh.vertices) @ plane[:3] + plane[3] > 0)[mesh.faces].any(1))
        mesh.vertices -= (np.asarray(mesh.vertices) @ plane[:3] + plane[3]).clip(max=0)[:, None] * plane[:3]
    return mesh


def looked_at_object(
    mesh: trimesh.Trimesh, frames: Sequence[Frame], cell: float
) -> tuple[trimesh.Trimesh, np.ndarray, float]:
    """The object in the middle of the pictures; the plane (0 or 1, 4) that cut it off, and how far over the ground."""
    frames = evenly_spaced(frames, 40)
    planes, height = _ground(mesh, frames, cell)
    planes[:, 3] -= height
    mesh = cut(mesh, planes)
    labels = component_labels(mesh)
    seen = [np.bincount(labels[faces], minlength=len(labels)) for faces in _gazes(mesh, frames)]
    # What lies behind the object is seen from one side alone, however large it is.
    if not np.any(seen) or (labels == (main := np.sqrt(seen).sum(0).argmax())).sum() < _FEWEST_FACES:
        raise InputError("export.object finds nothing but ground in the middle of the pictures. Use export.crop.")
    bounds = _bounds(mesh, labels)
    low, high = bounds[:, main] + np.array([[-1], [1]]) * (0.05 * np.ptp(bounds[:, main], axis=0).max() + 2 * cell)
    inside = ((bounds[0] > low) & (bounds[1] < high)).all(1)  # such as a leg that has come off
    heights = np.zeros(len(inside))
    for plane in planes:
        np.maximum.at(heights, labels, mesh.triangles_center @ plane[:3] + plane[3])
        inside &= heights > 0.15 * heights[main]  # not the ground's own bumps
    inside[main] = True
    return keep_faces(mesh, inside[labels]), planes, height


def _ground(mesh: trimesh.Trimesh, frames: Sequence[Frame], cell: float) -> tuple[np.ndarray, float]:
    """The largest nearby plane with all cameras before it (a floor, a table or a wall), and its bumps' height."""
    centres, normals, areas = mesh.triangles_center, mesh.face_normals, mesh.area_faces
    cameras = np.stack([frame.camera_to_world[:3, 3] for frame in frames])
    if not len(gazed := centres[np.concatenate(_gazes(mesh, frames))]):
        return np.empty((0, 4)), 0.0
    focus = np.median(gazed, axis=0)
    reach = 0.7 * np.median(np.linalg.norm(cameras - focus, axis=1))
    near = np.flatnonzero(np.linalg.norm(centres - focus, axis=1) < reach)
    if len(near) < 100:
        return np.empty((0, 4)), 0.0
    drawn = np.random.default_rng(0).choice(near, 5000, p=areas[near] / areas[near].sum())
    points, normals = centres[drawn], normals[drawn]
    directions = trimesh.unitize(normals[KDTree(points).query(points[:400], 24)[1]].sum(1))
    planes = np.column_stack([directions, -(directions * points[:400]).sum(1)])
    band = max(_GROUND_CELLS * cell, 0.02 * reach)

    def on(planes: np.ndarray) -> np.ndarray:
        return (np.abs(planes[..., :3] @ points.T + planes[..., 3:]) < band) & (planes[..., :3] @ normals.T > 0.7)

    before, behind = (planes[:, :3] @ each.T + planes[:, 3:] for each in (cameras, gazed))
    possible = ((before > 0).mean(1) > 0.95) & ((behind < -2 * band).mean(1) < 0.1)
    plane = planes[(on(planes).mean(1) * possible).argmax()]
    if not possible.any() or on(plane).mean() < 0.15:
        return np.empty((0, 4)), 0.0
    for _ in range(4):
        middle = (ground := points[on(plane)]).mean(0)
        normal = np.linalg.eigh(np.cov(ground.T))[1][:, 0]
        plane = np.append(normal, -normal @ middle) * np.sign(normal @ plane[:3])
    roughness = (points[on(plane)] @ plane[:3] + plane[3]).std()
    return plane[None], max(_GROUND_CELLS * cell, 3 * roughness)


def _gazes(mesh: trimesh.Trimesh, frames: Sequence[Frame]) -> list[np.ndarray]:
    """For each frame, the faces in the middle third of its picture, one per pixel."""
    found = []
    for frame in frames:
        zoom, (height, width) = 3 * _GAZE / min(frame.size), frame.size
        crop = np.array([[zoom, 0, (_GAZE - zoom * width) / 2], [0, zoom, (_GAZE - zoom * height) / 2], [0, 0, 1]])
        projected = project(np.asarray(mesh.vertices), crop @ frame.intrinsics, frame.camera_to_world)
        nearest = rasterize(projected, np.asarray(mesh.faces), _GAZE, _GAZE, True)[1]
        found.append(nearest[nearest >= 0])
    return found


def _bounds(mesh: trimesh.Trimesh, labels: np.ndarray) -> np.ndarray:
    """(2, parts, 3)"""
    bounds = np.full((2, labels.max(initial=0) + 1, 3), np.inf) * [[[1]], [[-1]]]
    for corners in np.asarray(mesh.faces).T:
        for axis, values in enumerate(np.asarray(mesh.vertices)[corners].T):
            np.minimum.at(bounds[0, :, axis], labels, values)
            np.maximum.at(bounds[1, :, axis], labels, values)
    return bounds
