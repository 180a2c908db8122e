"""The kernels of `fields/encodings.py` and `fused_start.py`. N directions or points."""

import math

import numpy as np
from numba import float32, prange, uint64
from numpy import ndarray

from toolkit.surface.kernels.caching import cached_njit
from toolkit.surface.kernels.step.scalars import from_half, get, inlined, kernel

# The norms √(k / π) of the spherical harmonics' polynomials.
_NORMS = np.sqrt(np.array([8, 24, 24, 24, 120, 120, 10, 120, 30, 35, 840, 21, 14, 21, 210, 35]) / (32 * math.pi))


@kernel
def cubic_harmonics(directions: ndarray, out: ndarray) -> None:
    for n in range(len(directions)):
        x, y, z = get(directions, n)
        xx, yy, zz = x * x, y * y, z * z
        lower = 1.0, -y, z, -x, x * y, -y * z, 3 * zz - 1, -x * z, xx - yy
        cubic = y * (yy - 3 * xx), x * y * z, y * (1 - 5 * zz), z * (5 * zz - 3)
        for index, value in enumerate(lower + cubic + (x * (1 - 5 * zz), z * (xx - yy), x * (3 * yy - xx))):
            out[n, index] = _NORMS[index] * value


@kernel
def with_four_octaves(directions: ndarray, out: ndarray) -> None:
    for n in range(len(directions)):
        for axis in range(3):
            out[n, axis] = x = directions[n, axis]
            sin, cos = np.sin(x + 0.0), np.cos(x + 0.0)
            for first in range(3, 27, 6):
                out[n, first + axis], out[n, first + 3 + axis] = sin, cos
                sin, cos = 2 * sin * cos, cos * cos - sin * sin


@inlined
def _block(x: float, origin: float, size: float, end: float) -> tuple[int, float]:
    place = ((x if x == x else float32(0)) - origin) / size
    place = min(place if place > 0 else float32(0), end)
    return uint64(int(place)), place - float32(int(place))


@inlined
def _edge(values: ndarray, index: int, share: float) -> tuple[float, float]:
    """The value on a cell's edge along z, and its rise."""
    low = from_half(values[index])
    rise = from_half(values[index + uint64(1)]) - low
    return low + share * rise, rise


@cached_njit(parallel=True, error_model="numpy")
def look_up_lattice(
    points: ndarray,
    values: ndarray,
    firsts: ndarray,
    origin: ndarray,
    ends: ndarray,
    strides: ndarray,
    cell: float,
    side: int,
    distances: ndarray,
    gradients: ndarray,
) -> None:
    """A block has `side` cells along each axis. `gradients` (N, 3) may be empty."""
    size = float32(side * cell)
    for n in prange(len(points)):
        i, u = _block(points[n, 0], origin[0], size, ends[0])
        j, v = _block(points[n, 1], origin[1], size, ends[1])
        k, w = _block(points[n, 2], origin[2], size, ends[2])
        across, down, slope = uint64(strides[0]), uint64(strides[1]), float32(1 / side)
        index = i * across + j * down + k
        if firsts[index] > 0:
            across, down, slope = uint64((side + 1) ** 2), uint64(side + 1), float32(1)
            u, v, w = u * float32(side), v * float32(side), w * float32(side)
            index = uint64(firsts[index]) + uint64(int(u)) * across + uint64(int(v)) * down + uint64(int(w))
            u, v, w = u - float32(int(u)), v - float32(int(v)), w - float32(int(w))
        (a, da), (b, db) = _edge(values, index, w), _edge(values, index + down, w)
        (c, dc), (d, dd) = _edge(values, index + across, w), _edge(values, index + across + down, w)
        low, high = a + v * (b - a), c + v * (d - c)
        distances[n] = float32(cell) * (low + u * (high - low))
        if len(gradients):
            rise_low, rise_high = da + v * (db - da), dc + v * (dd - dc)
            gradients[n, 0] = slope * (high - low)
            gradients[n, 1] = slope * (b - a + u * (d - c - b + a))
            gradients[n, 2] = slope * (rise_low + u * (rise_high - rise_low))
