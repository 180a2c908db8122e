"""Looking up N surface points in one photo. Positions (u, v) run from 0 to 1 across it, whatever a map's size."""

from typing import NamedTuple

import numpy as np
from numba import njit

from toolkit.surface.kernels.caching import cached_njit

_MIN_COSINE = 0.05
WHITE = 260.0  # the level that a camera approaches as the light grows
_OUTLIER = 30.0  # of 255: a colour this far from the expected one counts half


class Sight(NamedTuple):
    """What a camera sees of a mesh."""

    projection: np.ndarray  # (3, 4) to (u z, v z, z)
    centre: np.ndarray  # (3,)
    pixel_angle: float  # of the depth's pixels, in radians
    depth: np.ndarray  # (H, W) float32
    clearance: np.ndarray  # (H, W, 1) uint8: low near a silhouette, where a small error shows another surface


@cached_njit(nogil=True, fastmath=True)
def observe(points: np.ndarray, normals: np.ndarray, sight: Sight, tolerance: float) -> np.ndarray:
    """(N, 3): u, v and a weight, which is 0 for a point that is out of view or hidden."""
    found = np.zeros((len(points), 3), np.float32)
    projection, centre, pixel_angle, depth, clearance = sight
    for n in range(len(points)):
        point, normal = _row(points, n), _row(normals, n)
        u, v, z = _project(projection, point)
        if z > 0:
            found[n, 0], found[n, 1] = u, v
            found[n, 2] = _weight(point, normal, u, v, z, centre, pixel_angle, depth, clearance, tolerance)
    return found


@cached_njit(nogil=True, fastmath=True)
def look_up(image: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """(H, W, C) at (N, 2), bilinearly."""
    values = np.empty((len(positions), image.shape[2]), np.float32)
    for n in range(len(positions)):
        cell = _cell(image, positions[n, 0], positions[n, 1])
        for channel in range(image.shape[2]):
            values[n, channel] = _blend(image, cell, channel)
    return values


@cached_njit(nogil=True, fastmath=True)
def add_photo(
    sums: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    expected: np.ndarray,
    sight: Sight,
    tolerance: float,
    corrections: np.ndarray,
    blurred: np.ndarray,
    pixels: np.ndarray,
    quality: float,
    selectivity: int,
) -> None:
    """Add w · colour and w to `sums` (N, 4), where w is the photo's weight to the power of `selectivity`.

    `corrections` (h, w, 5) are shifts of u and v, and gains. `blurred` (H, W, 4) is a small copy of `pixels`, with its
    usability. Where that differs from the `expected` colours (N, 3), if there are any, the photo shows something else.
    """
    projection, centre, pixel_angle, depth, clearance = sight
    for n in range(len(points)):
        point = _row(points, n)
        u, v, z = _project(projection, point)
        if z <= 0:
            continue
        weight = _weight(point, _row(normals, n), u, v, z, centre, pixel_angle, depth, clearance, tolerance)
        if weight == 0:
            continue
        cell = _cell(corrections, u, v)
        u, v = u + _blend(corrections, cell, 0), v + _blend(corrections, cell, 1)
        gains = _blend(corrections, cell, 2), _blend(corrections, cell, 3), _blend(corrections, cell, 4)
        cell = _cell(blurred, u, v)
        weight *= quality * _blend(blurred, cell, 3) / 255
        if len(expected):
            miss = 0.0
            for channel in range(3):
                miss += (_exposed(_blend(blurred, cell, channel), gains[channel]) - expected[n, channel]) ** 2
            weight /= 1 + miss / (3 * _OUTLIER**2)
        weight, cell = weight**selectivity, _cell(pixels, u, v)
        for channel in range(3):
            sums[n, channel] += weight * _exposed(_blend(pixels, cell, channel), gains[channel])
        sums[n, 3] += weight


Vector = tuple[float, float, float]
Cell = tuple[int, int, float, float]


@njit(inline="always")
def _exposed(level: float, gain: float) -> float:
    """With more light, under the response x / ⁴√(1 + (x / WHITE)⁴). So a gain neither clips nor tints a white."""
    return gain * level / np.sqrt(np.sqrt(1 + (gain**4 - 1) * (level / WHITE) ** 4))


@njit(inline="always")
def _row(values: np.ndarray, n: int) -> Vector:
    return values[n, 0], values[n, 1], values[n, 2]


@njit(inline="always")
def _project(matrix: np.ndarray, point: Vector) -> Vector:
    """u, v and z, which is 0 out of view."""
    u = matrix[0, 0] * point[0] + matrix[0, 1] * point[1] + matrix[0, 2] * point[2] + matrix[0, 3]
    v = matrix[1, 0] * point[0] + matrix[1, 1] * point[1] + matrix[1, 2] * point[2] + matrix[1, 3]
    z = matrix[2, 0] * point[0] + matrix[2, 1] * point[1] + matrix[2, 2] * point[2] + matrix[2, 3]
    return (u / z, v / z, z) if 0 <= u < z and 0 <= v < z else (0.0, 0.0, 0.0)


@njit(fastmath=True)
def _weight(
    point: Vector,
    normal: Vector,
    u: float,
    v: float,
    z: float,
    centre: np.ndarray,
    pixel_angle: float,
    depth: np.ndarray,
    clearance: np.ndarray,
    tolerance: float,
) -> float:
    """cos θ / z², which is the density of the photo's pixels on the surface, times the clearance."""
    x, y, w = centre[0] - point[0], centre[1] - point[1], centre[2] - point[2]
    cosine = (normal[0] * x + normal[1] * y + normal[2] * w) / np.sqrt(x * x + y * y + w * w)
    if cosine < _MIN_COSINE:
        return 0.0
    height, width = depth.shape
    slack = tolerance + z * pixel_angle / max(cosine, 0.2)  # a slanted surface changes depth within a pixel
    if z > depth[min(int(v * height), height - 1), min(int(u * width), width - 1)] + slack:
        return 0.0
    return cosine / (z * z) * _blend(clearance, _cell(clearance, u, v), 0) / 255


@njit(inline="always")
def _cell(image: np.ndarray, u: float, v: float) -> Cell:
    height, width = image.shape[0], image.shape[1]
    x, y = min(max(u * width - 0.5, 0.0), width - 1.0001), min(max(v * height - 0.5, 0.0), height - 1.0001)
    return int(y), int(x), y - int(y), x - int(x)


@njit(inline="always")
def _blend(image: np.ndarray, cell: Cell, channel: int) -> float:
    row, column, down, right = cell
    upper = (1 - right) * image[row, column, channel] + right * image[row, column + 1, channel]
    lower = (1 - right) * image[row + 1, column, channel] + right * image[row + 1, column + 1, channel]
    return (1 - down) * upper + down * lower
