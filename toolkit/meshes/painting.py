"""Looking up N surface points in one photo. Positions (u, v) run from 0 to 1 across it, whatever a map's size."""

from typing import NamedTuple

import numpy as np
from numba import njit

from toolkit.common.numba_cache import cached_njit

_MIN_COSINE = 0.05
_SILHOUETTE_RAMP = 0.012  # over which a photo fades in, as a share of its longer side
# A photo's trust rises between these cosines; or between the lower ones, so many cells from its silhouettes.
_SLANTED, _GRAZING, _CLEAR_CELLS = (0.25, 0.45), (0.05, 0.08), (4.0, 6.0)
WHITE = 260.0  # the level that a camera approaches as the light grows


class Sight(NamedTuple):
    """What a camera sees of a mesh."""

    projection: np.ndarray  # (3, 4) to (u z, v z, z)
    centre: np.ndarray  # (3,)
    pixel_angle: float  # of the depth's pixels, in radians
    depth: np.ndarray  # (H, W) float32
    clearance: np.ndarray  # (H, W, 1) uint8: pixels to a silhouette, near which a small error shows another surface


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def observe(points: np.ndarray, normals: np.ndarray, sight: Sight, tolerance: float) -> np.ndarray:
    """(N, 3): u, v and a weight, which is 0 for a point that is out of view or hidden."""
    found = np.zeros((len(points), 3), np.float32)
    projection, centre, pixel_angle, depth, clearance = sight
    for n in range(len(points)):
        point, normal = _row(points, n), _row(normals, n)
        u, v, z = _project(projection, point)
        if z > 0:
            found[n, 0], found[n, 1] = u, v
            found[n, 2] = _view(point, normal, u, v, z, centre, pixel_angle, depth, clearance, tolerance)[0]
    return found


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def look_up(image: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """(H, W, C) at (N, 2), bilinearly."""
    values = np.empty((len(positions), image.shape[2]), np.float32)
    for n in range(len(positions)):
        cell = _cell(image, positions[n, 0], positions[n, 1])
        for channel in range(image.shape[2]):
            values[n, channel] = _blend(image, cell, channel)
    return values


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def judge(
    points: np.ndarray,
    normals: np.ndarray,
    sight: Sight,
    tolerance: float,
    mesh_cell: float,
    corrections: np.ndarray,
    small: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The M points that the photo shows, and (M, 10) for each: its weight, colour, corrections and trust.

    `corrections` (h, w, 5) are shifts of u and v, and gains. `small` (H, W, 4) is the photo with its usability.
    """
    projection, centre, pixel_angle, depth, clearance = sight
    indices, found, count = np.empty(len(points), np.int64), np.empty((len(points), 10), np.float32), 0
    for n in range(len(points)):
        point = _row(points, n)
        u, v, z = _project(projection, point)
        if z <= 0:
            continue
        weight, cosine, clear = _view(
            point, _row(normals, n), u, v, z, centre, pixel_angle, depth, clearance, tolerance
        )
        if weight == 0:
            continue
        in_the_open = _ramp(cosine, _GRAZING) * _ramp(clear / mesh_cell, _CLEAR_CELLS)
        found[count, 9] = max(_ramp(cosine, _SLANTED), in_the_open)
        cell = _cell(corrections, u, v)
        for channel in range(5):
            found[count, 4 + channel] = _blend(corrections, cell, channel)
        cell = _cell(small, u + found[count, 4], v + found[count, 5])
        indices[count], found[count, 0] = n, weight * _blend(small, cell, 3) / 255
        for channel in range(3):
            found[count, 1 + channel] = _exposed(_blend(small, cell, channel), found[count, 6 + channel])
        count += found[count, 0] > 0
    return indices[:count], found[:count]


@cached_njit(nogil=True)
def add_verdicts(sums: np.ndarray, best: np.ndarray, indices: np.ndarray, found: np.ndarray) -> None:
    """Add the weighted colours and the weights that `judge` found to `sums` (N, 4).

    `best` (2, N) keeps the largest weight and trust.
    """
    for m in range(len(indices)):
        n, weight = indices[m], found[m, 0]
        for channel in range(3):
            sums[n, channel] += weight * found[m, 1 + channel]
        sums[n, 3] += weight
        best[0, n], best[1, n] = max(best[0, n], weight), max(best[1, n], found[m, 9])


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def add_photo(
    colors: np.ndarray,
    points: np.ndarray,
    spans: np.ndarray,
    shares: np.ndarray,
    corrections: np.ndarray,
    projection: np.ndarray,
    pixels: np.ndarray,
) -> None:
    """Add the photo to `colors` (N, 3). Each of M `spans` (M, 2) of the points has one share and one correction."""
    for m in range(len(spans)):
        for n in range(spans[m, 0], spans[m, 1]):
            u, v, z = _transform(projection, _row(points, n))
            cell = _cell(pixels, u / max(z, 1e-9) + corrections[m, 0], v / max(z, 1e-9) + corrections[m, 1])
            for channel in range(3):
                colors[n, channel] += shares[m] * _exposed(_blend(pixels, cell, channel), corrections[m, 2 + channel])


Vector = tuple[float, float, float]
Cell = tuple[np.uint32, np.uint32, float, float]  # unsigned, so that Numba need not test for negative indices
# Inlined by LLVM, as Numba's own inlining compiles a helper again at each call.
_helper = njit(fastmath=True, error_model="numpy", forceinline=True)


@_helper
def _exposed(level: float, gain: float) -> float:
    """With more light, under the response x / ⁴√(1 + (x / WHITE)⁴). So a gain neither clips nor tints a white."""
    return gain * level / np.sqrt(np.sqrt(1 + (gain**4 - 1) * (level / WHITE) ** 4))


@_helper
def _row(values: np.ndarray, n: int) -> Vector:
    return values[n, 0], values[n, 1], values[n, 2]


@_helper
def _transform(matrix: np.ndarray, point: Vector) -> Vector:
    u = matrix[0, 0] * point[0] + matrix[0, 1] * point[1] + matrix[0, 2] * point[2] + matrix[0, 3]
    v = matrix[1, 0] * point[0] + matrix[1, 1] * point[1] + matrix[1, 2] * point[2] + matrix[1, 3]
    z = matrix[2, 0] * point[0] + matrix[2, 1] * point[1] + matrix[2, 2] * point[2] + matrix[2, 3]
    return u, v, z


@_helper
def _project(matrix: np.ndarray, point: Vector) -> Vector:
    """u, v and z, which is 0 out of view."""
    u, v, z = _transform(matrix, point)
    return (u / z, v / z, z) if 0 <= u < z and 0 <= v < z else (0.0, 0.0, 0.0)


@_helper
def _ramp(value: float, ends: tuple[float, float]) -> float:
    return min(max((value - ends[0]) / (ends[1] - ends[0]), 0.0), 1.0)


@_helper
def _view(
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
) -> Vector:
    """A weight, cos θ, and the distance to a silhouette. The weight follows the pixels' density, cos θ / z²."""
    x, y, w = centre[0] - point[0], centre[1] - point[1], centre[2] - point[2]
    cosine = (normal[0] * x + normal[1] * y + normal[2] * w) / np.sqrt(x * x + y * y + w * w)
    if cosine < _MIN_COSINE:
        return 0.0, 0.0, 0.0
    height, width = depth.shape
    slack = tolerance + z * pixel_angle / max(cosine, 0.2)  # a slanted surface changes depth within a pixel
    if z > depth[min(int(v * height), height - 1), min(int(u * width), width - 1)] + slack:
        return 0.0, 0.0, 0.0
    pixels = _blend(clearance, _cell(clearance, u, v), 0)
    # It stays above 0, as a thin part lies near a silhouette in every photo.
    fading = 0.2 + 0.8 * min(pixels / max(_SILHOUETTE_RAMP * max(height, width), 1.0), 1.0)
    return fading * cosine / (z * z), cosine, pixels * z * pixel_angle


@_helper
def _cell(image: np.ndarray, u: float, v: float) -> Cell:
    height, width = image.shape[0], image.shape[1]
    x, y = min(max(u * width - 0.5, 0.0), width - 1.0001), min(max(v * height - 0.5, 0.0), height - 1.0001)
    return np.uint32(y), np.uint32(x), y - np.uint32(y), x - np.uint32(x)


@_helper
def _blend(image: np.ndarray, cell: Cell, channel: int) -> float:
    row, column, down, right = cell
    upper = (1 - right) * image[row, column, channel] + right * image[row, column + 1, channel]
    lower = (1 - right) * image[row + 1, column, channel] + right * image[row + 1, column + 1, channel]
    return (1 - down) * upper + down * lower
