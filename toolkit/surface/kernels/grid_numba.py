"""The hash grid as fused CPU kernels, with the same results as `grid_plain`.

Features and their Jacobian are both linear in the table. Returning them together means that a loss on the
SDF's gradient needs one scatter into the table, and no double backward through the grid.
"""

import os
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, int32, njit, prange, uint32
from torch import Tensor

from toolkit.surface.kernels.grid_layout import FEATURES_PER_LEVEL, HASH_Y, HASH_Z, GridLayout

# Points go through each stage a block at a time. The arithmetic stages then vectorise, and the stage that
# touches the table has many independent loads in flight.
_BLOCK = 256
_threads_started_in: int | None = None


def usable_in_this_process() -> bool:
    """Numba's OpenMP threads do not survive a fork: a child that used them would be aborted."""
    return _threads_started_in in (None, os.getpid())


@torch.compiler.disable
def encode(points: Tensor, table: Tensor, layout: GridLayout, active_levels: int, jacobian: bool) -> Tensor:
    return _Encode.apply(points, table, layout, active_levels, jacobian)


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, table: Tensor, layout: GridLayout, active: int, jacobian: bool) -> Tensor:
        coordinates = points.T.contiguous()  # (3, N)
        ctx.save_for_backward(coordinates)
        ctx.grid = (layout.scales[:active], layout.sides, layout.offsets, layout.smoothstep)
        ctx.table_shape = table.shape
        out = table.new_empty(4 if jacobian else 1, layout.levels * FEATURES_PER_LEVEL, len(points))
        out[:, active * FEATURES_PER_LEVEL :] = 0
        _match_torch_threads()
        _gather(coordinates.numpy(), table.detach().numpy(), *ctx.grid, out.numpy())  # type: ignore[call-arg]
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = torch.zeros(ctx.table_shape, dtype=torch.float32)
        _match_torch_threads()
        coordinates = ctx.saved_tensors[0].numpy()
        _scatter(coordinates, upstream.contiguous().numpy(), *ctx.grid, gradient.numpy())  # type: ignore[call-arg]
        return None, gradient, None, None, None


def _match_torch_threads() -> None:
    global _threads_started_in
    _threads_started_in = os.getpid()
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # Numba's start-up resets the OpenMP runtime that the two share
        torch.set_num_threads(threads)


@njit(cache=True, error_model="numpy")
def _locate(
    coordinates: np.ndarray, scale: float, smoothstep: bool, cells: np.ndarray, weights: np.ndarray, slopes: np.ndarray
) -> None:
    """Along one axis: each point's cell, its upper corner's weight, and that weight's derivative."""
    for n in range(len(coordinates)):
        x = coordinates[n]
        inside = abs(x) <= float32(1)  # false for NaN, which must not become an index
        unit = (x + float32(1)) * float32(0.5) if inside else float32(x > float32(1))
        slope = scale * float32(0.5) if inside else float32(0)
        position = unit * scale + float32(0.5)
        floor = np.floor(position)
        t = position - floor
        cells[n] = int32(floor)
        weights[n] = t * t * (float32(3) - float32(2) * t) if smoothstep else t
        slopes[n] = slope * float32(6) * t * (float32(1) - t) if smoothstep else slope


@njit(cache=True, error_model="numpy")
def _corner_rows(cells: np.ndarray, count: int, side: int, size: int, rows: np.ndarray) -> None:
    """Rows (8, count) within a level of `size` rows. Corner c lies at the offset (c & 1, c >> 1 & 1, c >> 2)."""
    xs, ys, zs = cells[0], cells[1], cells[2]
    for corner in range(8):
        i, j, k, out = corner & 1, corner >> 1 & 1, corner >> 2, rows[corner]
        if side:
            for n in range(count):
                row = uint32(xs[n] + i + side * (ys[n] + j) + side * side * (zs[n] + k))
                out[n] = row - uint32(size) if row >= uint32(size) else row  # it never reaches twice the size
        else:
            for n in range(count):
                out[n] = uint32((xs[n] + i) ^ ((ys[n] + j) * HASH_Y) ^ ((zs[n] + k) * HASH_Z)) & uint32(size - 1)


@njit(cache=True)
def _scratch() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A block's cells, weights, slopes, corner rows, and values (features, corners, points)."""
    return (
        np.empty((3, _BLOCK), np.uint32),
        np.empty((3, _BLOCK), np.float32),
        np.empty((3, _BLOCK), np.float32),
        np.empty((8, _BLOCK), np.uint32),
        np.empty((FEATURES_PER_LEVEL, 8, _BLOCK), np.float32),
    )


@njit(inline="always")
def _lerp(low: float, high: float, weight: float) -> float:
    return low + weight * (high - low)


@njit(cache=True, error_model="numpy")
def _blend(v: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Trilinear interpolation of corner values `v` (8, block)."""
    for n in range(len(out)):
        x, y, z = weights[0, n], weights[1, n], weights[2, n]
        low = _lerp(_lerp(v[0, n], v[1, n], x), _lerp(v[2, n], v[3, n], x), y)
        high = _lerp(_lerp(v[4, n], v[5, n], x), _lerp(v[6, n], v[7, n], x), y)
        out[n] = _lerp(low, high, z)


@njit(cache=True, error_model="numpy")
def _differentiate(v: np.ndarray, weights: np.ndarray, slopes: np.ndarray, axis: int, out: np.ndarray) -> None:
    """The derivative along `axis`: the rises along the cell's four edges, blended over the other two axes."""
    second, third = (axis + 1) % 3, (axis + 2) % 3
    a, b, c = 1 << axis, 1 << second, 1 << third
    for n in range(len(out)):
        low = _lerp(v[a, n] - v[0, n], v[a + b, n] - v[b, n], weights[second, n])
        high = _lerp(v[a + c, n] - v[c, n], v[7, n] - v[b + c, n], weights[second, n])
        out[n] = slopes[axis, n] * _lerp(low, high, weights[third, n])


@njit(parallel=True, cache=True, error_model="numpy")
def _gather(
    coordinates: np.ndarray,
    table: np.ndarray,
    scales: np.ndarray,
    sides: np.ndarray,
    offsets: np.ndarray,
    smoothstep: bool,
    out: np.ndarray,
) -> None:
    total = coordinates.shape[1]
    for block in prange((total + _BLOCK - 1) // _BLOCK):
        cells, weights, slopes, rows, values = _scratch()
        start, stop = block * _BLOCK, min((block + 1) * _BLOCK, total)
        for level in range(len(scales)):
            entries = table[offsets[level] : offsets[level + 1]].reshape(-1)
            for axis in range(3):
                _locate(
                    coordinates[axis, start:stop], scales[level], smoothstep, cells[axis], weights[axis], slopes[axis]
                )
            _corner_rows(cells, stop - start, sides[level], offsets[level + 1] - offsets[level], rows)
            for corner in range(8):
                for n in range(stop - start):
                    first = uint32(rows[corner, n] * FEATURES_PER_LEVEL)
                    values[0, corner, n], values[1, corner, n] = entries[first], entries[uint32(first + 1)]
            for feature in range(FEATURES_PER_LEVEL):
                channel = level * FEATURES_PER_LEVEL + feature
                _blend(values[feature], weights, out[0, channel, start:stop])
                for axis in range(len(out) - 1):
                    _differentiate(values[feature], weights, slopes, axis, out[1 + axis, channel, start:stop])


@njit(cache=True, error_model="numpy")
def _spread(
    upstream: np.ndarray, channel: int, start: int, stop: int, weights: np.ndarray, slopes: np.ndarray, v: np.ndarray
) -> None:
    """The transpose of `_blend` and `_differentiate`: one channel's gradient at the corners, `v` (8, block)."""
    by_value = upstream[0, channel, start:stop]
    for corner in range(8):
        # An upper corner's weight is w and a lower one's 1 - w: in both cases base + sign · w.
        base_x, base_y, base_z = float32(~corner & 1), float32(~corner >> 1 & 1), float32(~corner >> 2 & 1)
        sign_x, sign_y, sign_z = float32(1 - 2 * base_x), float32(1 - 2 * base_y), float32(1 - 2 * base_z)
        out = v[corner]
        if len(upstream) == 1:
            for n in range(stop - start):
                x, y, z = (
                    base_x + sign_x * weights[0, n],
                    base_y + sign_y * weights[1, n],
                    base_z + sign_z * weights[2, n],
                )
                out[n] = by_value[n] * x * y * z
        else:
            by_x, by_y, by_z = (
                upstream[1, channel, start:stop],
                upstream[2, channel, start:stop],
                upstream[3, channel, start:stop],
            )
            for n in range(stop - start):
                x, y, z = (
                    base_x + sign_x * weights[0, n],
                    base_y + sign_y * weights[1, n],
                    base_z + sign_z * weights[2, n],
                )
                dx, dy, dz = sign_x * slopes[0, n], sign_y * slopes[1, n], sign_z * slopes[2, n]
                out[n] = (by_value[n] * x + by_x[n] * dx) * y * z + x * (by_y[n] * dy * z + by_z[n] * y * dz)


@njit(parallel=True, cache=True, error_model="numpy")
def _scatter(
    coordinates: np.ndarray,
    upstream: np.ndarray,
    scales: np.ndarray,
    sides: np.ndarray,
    offsets: np.ndarray,
    smoothstep: bool,
    gradient: np.ndarray,
) -> None:
    total = coordinates.shape[1]
    # Levels own separate rows, so threads never race and their number does not change a bit of the result.
    for level in prange(len(scales)):
        cells, weights, slopes, rows, values = _scratch()
        entries = gradient[offsets[level] : offsets[level + 1]].reshape(-1)
        for start in range(0, total, _BLOCK):
            stop = min(start + _BLOCK, total)
            for axis in range(3):
                _locate(
                    coordinates[axis, start:stop], scales[level], smoothstep, cells[axis], weights[axis], slopes[axis]
                )
            _corner_rows(cells, stop - start, sides[level], offsets[level + 1] - offsets[level], rows)
            for feature in range(FEATURES_PER_LEVEL):
                _spread(upstream, level * FEATURES_PER_LEVEL + feature, start, stop, weights, slopes, values[feature])
            for n in range(stop - start):
                for corner in range(8):
                    first = uint32(rows[corner, n] * FEATURES_PER_LEVEL)
                    entries[first] += values[0, corner, n]
                    entries[uint32(first + 1)] += values[1, corner, n]
