"""Geometry from z-depth maps in which 0 means unknown."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from toolkit.scenes.filters import blurred, eroded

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
    cameras = (matrix.astype(float).tobytes() for matrix in (intrinsics, new_intrinsics))
    return np.append(depth, depth.dtype.type(0)).take(_registered_pixels(*cameras, depth.shape, new_size))


@functools.lru_cache(maxsize=2)  # most captures have one camera
def _registered_pixels(given: bytes, new: bytes, size: tuple[int, int], new_size: tuple[int, int]) -> np.ndarray:
    """Each new pixel's flat index in the given map, or the index past its end."""
    intrinsics, new_intrinsics = (np.frombuffer(matrix).reshape(3, 3) for matrix in (given, new))
    columns, rows, _ = np.moveaxis(pixel_directions(new_intrinsics, new_size) @ intrinsics.T, -1, 0)
    indices = np.arange(size[0] * size[1]).reshape(size)
    return ndimage.map_coordinates(
        indices, [rows - 0.5, columns - 0.5], order=0, mode="grid-constant", cval=indices.size
    )


def normals_from_depth(
    depth: np.ndarray, intrinsics: np.ndarray, blur: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Normals (H, W, 3) in camera axes, facing the camera, and where they are clear of holes and edges.

    `blur` is in pixels, and by default just under half a degree.
    """
    known = depth > 0
    # A plane's inverse depth is linear in the pixel coordinates, so smoothing it bends no wall.
    inverse = np.divide(1, depth, out=np.zeros_like(depth), where=known)
    sigma = blur or max(intrinsics[0, 0] / 130, 0.7)
    smooth = blurred(inverse, sigma)
    down, right = np.gradient(smooth)
    rows, columns = (np.arange(side, dtype=smooth.dtype) + 0.5 for side in depth.shape)
    plane = np.stack([right, down, smooth - right * columns - down * rows[:, None]])  # channels first, which vectorises
    normals = np.einsum("ij,ihw->jhw", -intrinsics.astype(plane.dtype), plane)
    normals /= np.maximum(np.sqrt(np.einsum("ihw,ihw->hw", normals, normals)), 1e-12)
    on_a_surface = known & (np.abs(smooth - inverse) < 0.02 * inverse)
    return np.stack(list(normals), -1, dtype=np.float32), eroded(on_a_surface, int(np.ceil(sigma)))


def clay(normals: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """(H, W, 3) in [0, 1]: a surface with these normals (H, W, 3) in camera axes, lit from ahead and above."""
    rays = pixel_directions(intrinsics, normals.shape[:2])
    headlight = -np.einsum("hwi,hwi->hw", normals, rays) / np.sqrt(np.einsum("hwi,hwi->hw", rays, rays))
    key_light = (normals @ [-0.45, -0.75, -0.48]).clip(min=0)
    return (0.2 + 0.35 * headlight + 0.5 * key_light)[..., None] * [0.95, 0.93, 0.88]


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


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's, or 0 if either (N,) is constant. Importing scipy.stats would slow every start."""
    ranks = []
    for values in (a, b):
        _, group, ties = np.unique(values, return_inverse=True, return_counts=True)
        if len(ties) < 2:
            return 0.0
        ranks.append((np.cumsum(ties) - ties / 2)[group])
    return float(np.ravel(np.corrcoef(ranks))[1])
