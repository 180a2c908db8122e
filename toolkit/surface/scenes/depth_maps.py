"""Geometry from z-depth maps in which 0 means unknown."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

_CELLS = 32  # across the picture, of which each keeps its nearest point


def pixel_directions(intrinsics: np.ndarray, size: tuple[int, int], stride: int = 1) -> np.ndarray:
    """(H, W, 3) directions with z = 1, in camera axes."""
    rows, columns = np.mgrid[: size[0] : stride, : size[1] : stride] + 0.5
    return np.stack([columns, rows, np.ones_like(rows)], -1) @ np.linalg.inv(intrinsics).T


def back_project(depth: np.ndarray, intrinsics: np.ndarray, stride: int = 1) -> np.ndarray:
    """(N, 3) measured points in camera axes."""
    directions, depth = pixel_directions(intrinsics, depth.shape, stride), depth[::stride, ::stride]
    return (directions * depth[..., None])[depth > 0]


def register(
    depth: np.ndarray, intrinsics: np.ndarray, new_intrinsics: np.ndarray, new_size: tuple[int, int]
) -> np.ndarray:
    """The depth as another camera at the same pose sees it. Nearest pixels, so that no edge is blended."""
    columns, rows, _ = np.moveaxis(pixel_directions(new_intrinsics, new_size) @ intrinsics.T, -1, 0)
    return ndimage.map_coordinates(depth, [rows - 0.5, columns - 0.5], order=0, mode="grid-constant")


def normals_from_depth(depth: np.ndarray, intrinsics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normals (H, W, 3) in camera axes, facing the camera, and where they are clear of holes and edges."""
    known = depth > 0
    # A plane's inverse depth is linear in the pixel coordinates, so smoothing it bends no wall.
    inverse = np.divide(1, depth, out=np.zeros_like(depth), where=known)
    sigma = max(intrinsics[0, 0] / 130, 0.7)  # just under half a degree
    smooth = ndimage.gaussian_filter(inverse, sigma)
    down, right = np.gradient(smooth)
    rows, columns = np.mgrid[: depth.shape[0], : depth.shape[1]] + 0.5
    normals = -np.stack([right, down, smooth - right * columns - down * rows], -1) @ intrinsics
    normals /= np.maximum(np.linalg.norm(normals, axis=-1, keepdims=True), 1e-12)
    on_a_surface = known & (np.abs(smooth - inverse) < 0.02 * inverse)
    valid = ndimage.minimum_filter(on_a_surface, size=2 * int(np.ceil(sigma)) + 1, mode="constant")
    return normals.astype(np.float32), valid


class Anchors(NamedTuple):
    """Pixels whose depth is known."""

    rows: np.ndarray
    columns: np.ndarray
    depths: np.ndarray


def find_anchors(points_in_camera: np.ndarray, intrinsics: np.ndarray, size: tuple[int, int]) -> Anchors:
    """Of the points (N, 3) that fall close together in the picture, the nearest is taken to hide the others."""
    x, y, z = intrinsics @ points_in_camera[np.argsort(points_in_camera[:, 2])].T
    inside = (x >= 0) & (y >= 0) & (x < size[1] * z) & (y < size[0] * z)
    rows, columns, z = (y[inside] / z[inside]).astype(int), (x[inside] / z[inside]).astype(int), z[inside]
    cells = rows * _CELLS // max(size) * _CELLS + columns * _CELLS // max(size)
    nearest = np.unique(cells, return_index=True)[1]
    return Anchors(rows[nearest].clip(max=size[0] - 1), columns[nearest].clip(max=size[1] - 1), z[nearest])
