"""The hash grid as CPU kernels, with the same results as `plain`.

They take 8 or 16 points at a time, and finish a level before the next, so that its rows stay in the cache.
A cell's corner c lies at the offset (c & 1, c >> 1 & 1, c >> 2).
"""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from toolkit.common.numba_cache import cached_njit, helper
from toolkit.common.numba_parallel import in_parallel
from toolkit.common.numba_threads import match_torch_threads
from toolkit.surface.kernels.dispatch import as_array
from toolkit.surface.kernels.grid import lanes
from toolkit.surface.kernels.grid.lanes import LANES
from toolkit.surface.kernels.grid.layout import HASH_Y, HASH_Z, GridLayout

Lanes = Any
# Without reference counts, which threads would contend for.
_called, _inlined = (helper(_nrt=False, forceinline=inline) for inline in (False, True))


def gather(points: Tensor, table: Tensor, layout: GridLayout, active_levels: int, out: Tensor) -> None:
    """Write the active levels' channels of `out` (1 or 4, channels, N)."""
    _run(points, table, layout, active_levels, out, backward=False)


def scatter(points: Tensor, upstream: Tensor, layout: GridLayout, active_levels: int, gradient: Tensor) -> None:
    """Add the table's gradient to `gradient`."""
    _run(points, gradient, layout, active_levels, upstream, backward=True)


def _run(points: Tensor, table: Tensor, layout: GridLayout, active: int, channels: Tensor, backward: bool) -> None:
    coordinates, rows, planes = as_array(points.T), as_array(table), as_array(channels)
    grid = planes[0].size if len(planes) == 4 else 0, layout.scales, layout.sides, layout.offsets, layout.smoothstep
    tasks = _tasks(active, match_torch_threads(), backward)
    _each_level(len(tasks[0]), coordinates, rows.reshape(-1), planes.reshape(-1), *grid, *tasks, backward)


@functools.cache
def _tasks(levels: int, threads: int, backward: bool) -> tuple[np.ndarray, int]:
    """Their order, and into how many each level's points are split."""
    # Going backward, one thread takes a whole level. So threads never race, and their number changes no bit.
    parts = 1 if backward else -(-2 * threads // levels)
    # Each thread takes a run of tasks, and should get both cheap coarse levels and costly fine ones.
    return np.concatenate([np.arange(first, levels * parts, threads) for first in range(threads)]), parts


@cached_njit(nogil=True)
def _each_level(tasks: int, *arguments: Any) -> None:
    in_parallel(_one_level, tasks, arguments)


@_called
def _one_level(
    task: int,
    _: int,
    coordinates: np.ndarray,
    table: np.ndarray,
    channels: np.ndarray,
    plane: int,
    scales: np.ndarray,
    sides: np.ndarray,
    offsets: np.ndarray,
    smoothstep: bool,
    tasks: np.ndarray,
    parts: int,
    backward: bool,
) -> None:
    """`plane` is the distance in `channels` from a feature to its derivative along x, or 0 if there is none."""
    total = coordinates.shape[1]
    share = -(-total // (parts * LANES)) * LANES
    level, part = tasks[task] // parts, tasks[task] % parts
    rows, own = table[2 * offsets[level] : 2 * offsets[level + 1]], channels[2 * level * total :]
    start, stop = part * share, min((part + 1) * share, total)
    if backward:
        _scatter(coordinates, start, stop, scales[level], sides[level], smoothstep, rows, own, plane)
    else:
        _gather(coordinates, start, stop, scales[level], sides[level], smoothstep, rows, own, plane)


@_inlined
def _locate(x: Lanes, scale: float, smoothstep: bool) -> tuple[Lanes, Lanes, Lanes]:
    """Along one axis: each point's cell, its upper corner's weight, and that weight's derivative."""
    clamped = lanes.at_most(lanes.at_least(x, -1), 1)  # also a NaN, which must not become an index
    cell, t = lanes.whole_and_fraction((clamped + 1) * 0.5 * scale + 0.5)
    slope = lanes.equal(x, clamped) * (scale / 2)
    return (cell, t * t * (3 - 2 * t), slope * 6 * t * (1 - t)) if smoothstep else (cell, t, slope)


@_inlined
def _cell(coordinates: np.ndarray, n: int, count: int, scale: float, side: int, size: int, smoothstep: bool) -> tuple:
    """The rows of the eight corners, and the weights and the slopes along the three axes."""
    total = coordinates.shape[1]
    x0, u, du = _locate(lanes.load(coordinates, n, count), scale, smoothstep)
    j, v, dv = _locate(lanes.load(coordinates, n + total, count), scale, smoothstep)
    k, w, dw = _locate(lanes.load(coordinates, n + 2 * total, count), scale, smoothstep)
    if side:
        first = x0 + (j + k * side) * side
        low, high = _dense_face(first, side, size), _dense_face(first + side * side, side, size)
    else:
        y, z = j * HASH_Y, k * HASH_Z
        low, high = _hashed_face(x0, y, z, size), _hashed_face(x0, y, z + HASH_Z, size)
    return low + high, (u, v, w), (du, dv, dw)


@_inlined
def _look_ahead(coordinates: np.ndarray, n: int, stop: int, scale: float, side: int, table: np.ndarray) -> None:
    """Prefetch the rows of later points. Corners that differ in x alone mostly share a cache line."""
    if n + 3 * LANES <= stop and len(table) > 2**18:  # a smaller level stays in the second cache
        rows = _cell(coordinates, n + 2 * LANES, LANES, scale, side, len(table) // 2, False)[0]
        for row in (rows[0], rows[2], rows[4], rows[6]):
            lanes.prefetch_pairs(table, row)


@_inlined
def _dense_face(row: Lanes, side: int, size: int) -> tuple[Lanes, ...]:
    a, b, c, d = row, row + 1, row + side, row + (side + 1)
    # No row reaches twice the size, and one below the size wraps round to a huge number.
    return (
        lanes.at_most(a, a - size),
        lanes.at_most(b, b - size),
        lanes.at_most(c, c - size),
        lanes.at_most(d, d - size),
    )


@_inlined
def _hashed_face(x: Lanes, y: Lanes, z: Lanes, size: int) -> tuple[Lanes, ...]:
    low, high, mask = y ^ z, (y + HASH_Y) ^ z, size - 1
    return (x ^ low) & mask, ((x + 1) ^ low) & mask, (x ^ high) & mask, ((x + 1) ^ high) & mask


@_inlined
def _lerp(low: Lanes, high: Lanes, weight: Lanes) -> Lanes:
    return low + weight * (high - low)


@_inlined
def _write_feature(c: tuple, weights: tuple, slopes: tuple, out: np.ndarray, n: int, count: int, plane: int) -> None:
    """Interpolate the corner values `c` along x, y and z in turn."""
    u, v, w = weights
    e0, e1, e2, e3 = _lerp(c[0], c[1], u), _lerp(c[2], c[3], u), _lerp(c[4], c[5], u), _lerp(c[6], c[7], u)
    low, high = _lerp(e0, e1, v), _lerp(e2, e3, v)
    lanes.store(out, n, count, _lerp(low, high, w))
    if plane:
        rise = _lerp(_lerp(c[1] - c[0], c[3] - c[2], v), _lerp(c[5] - c[4], c[7] - c[6], v), w)
        lanes.store(out, n + plane, count, slopes[0] * rise)
        lanes.store(out, n + 2 * plane, count, slopes[1] * _lerp(e1 - e0, e3 - e2, w))
        lanes.store(out, n + 3 * plane, count, slopes[2] * (high - low))


@_called
def _gather(
    coordinates: np.ndarray,
    start: int,
    stop: int,
    scale: float,
    side: int,
    smoothstep: bool,
    table: np.ndarray,
    out: np.ndarray,
    plane: int,
) -> None:
    for n in range(start, stop, LANES):
        count = stop - n
        _look_ahead(coordinates, n, stop, scale, side, table)
        rows, weights, slopes = _cell(coordinates, n, count, scale, side, len(table) // 2, smoothstep)
        (a0, b0), (a1, b1) = lanes.read_pairs(table, rows[0]), lanes.read_pairs(table, rows[1])
        (a2, b2), (a3, b3) = lanes.read_pairs(table, rows[2]), lanes.read_pairs(table, rows[3])
        (a4, b4), (a5, b5) = lanes.read_pairs(table, rows[4]), lanes.read_pairs(table, rows[5])
        (a6, b6), (a7, b7) = lanes.read_pairs(table, rows[6]), lanes.read_pairs(table, rows[7])
        _write_feature((a0, a1, a2, a3, a4, a5, a6, a7), weights, slopes, out, n, count, plane)
        _write_feature((b0, b1, b2, b3, b4, b5, b6, b7), weights, slopes, out, n + coordinates.shape[1], count, plane)


@_inlined
def _split(value: Lanes, weight: Lanes, rise: Lanes) -> tuple[Lanes, Lanes]:
    """The gradients of an edge's two ends, from those of a point on it and of its rise."""
    high = value * weight + rise
    return value - high, high


@_inlined
def _corner_gradients(weights: tuple, slopes: tuple, upstream: np.ndarray, n: int, count: int, plane: int) -> tuple:
    """The transpose of `_write_feature`."""
    u, v, w = weights
    value = lanes.load(upstream, n, count)
    by_x = by_y = by_z = zero = u * 0
    if plane:
        by_x = slopes[0] * lanes.load(upstream, n + plane, count)
        by_y = slopes[1] * lanes.load(upstream, n + 2 * plane, count)
        by_z = slopes[2] * lanes.load(upstream, n + 3 * plane, count)
    (low, high), (y_low, y_high), (x_low, x_high) = _split(value, w, by_z), _split(by_y, w, zero), _split(by_x, w, zero)
    (e0, e1), (e2, e3) = _split(low, v, y_low), _split(high, v, y_high)
    (x0, x1), (x2, x3) = _split(x_low, v, zero), _split(x_high, v, zero)
    return _split(e0, u, x0) + _split(e1, u, x1) + _split(e2, u, x2) + _split(e3, u, x3)


@_called
def _scatter(
    coordinates: np.ndarray,
    start: int,
    stop: int,
    scale: float,
    side: int,
    smoothstep: bool,
    gradient: np.ndarray,
    upstream: np.ndarray,
    plane: int,
) -> None:
    for n in range(start, stop, LANES):
        count = stop - n
        _look_ahead(coordinates, n, stop, scale, side, gradient)
        rows, weights, slopes = _cell(coordinates, n, count, scale, side, len(gradient) // 2, smoothstep)
        first = _corner_gradients(weights, slopes, upstream, n, count, plane)
        second = _corner_gradients(weights, slopes, upstream, n + coordinates.shape[1], count, plane)
        lanes.add_to_pairs(gradient, rows, first, second)
