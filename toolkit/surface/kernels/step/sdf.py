"""The SDF's network with one hidden layer of ReLUs, and its gradient by position. N points, C grid channels, W units.

    x = [point, grid features, 1]    h = relu(Aᵀ x)    [f, features] = B h + b    ∇f = Jᵀ V [h > 0]

V is A with its columns scaled by B's first row, and J is the Jacobian of x. A tile's arrays have a column per point,
except those of the backward pass that have a row: BLAS is slow where it has to sum along both arrays' rows.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import float32, int64, prange, uint64
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from toolkit.surface.kernels.caching import cached_njit, helper
from toolkit.surface.kernels.fusing import as_array
from toolkit.surface.kernels.grid import cpu
from toolkit.surface.kernels.grid.layout import FEATURES_PER_LEVEL, GridLayout
from toolkit.surface.kernels.step.scalars import inlined, relu
from toolkit.surface.kernels.step.tiles import TILE, Layer, add_to, count_parts, rectify, scratch, through_rectifier
from toolkit.surface.kernels.threads import match_torch_threads


class Options(NamedTuple):
    layout: GridLayout
    active_levels: int
    accumulates_in_place: bool  # whether the backward pass may add straight to an existing `table.grad`
    share_grid: bool  # whether the features end in the grid's
    start: tuple[ndarray, ndarray]  # (N,) and (N, 3), which become f and ∇f when the network's are added
    gain: float  # on the network's f


class Network(torch.autograd.Function):
    """From points (..., 3) and a hash grid's table to f (...), ∇f (..., 3) and features (..., F).

    `parameters` are those of the layers for h, for f and for the features. Without the last, f is the only result.
    """

    @staticmethod
    def forward(ctx: Any, options: Options, points: Tensor, table: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(table, *parameters)  # so that a change in place is noticed
        ctx.set_materialize_grads(False)
        ctx.layers = hidden, *outputs = [Layer(*parameters[n : n + 3]) for n in range(0, len(parameters), 3)]
        first, last = hidden.by_inputs(), np.concatenate([layer.weight for layer in outputs])
        bias = np.concatenate([layer.bias for layer in outputs])
        last[0] *= options.gain
        bias[0] *= options.gain
        (sdf, gradient), shape, full = options.start, points.shape[:-1], len(outputs) > 1
        coordinates = as_array(points).reshape(-1, 3).T.copy()
        grid = np.empty((4 if full else 1, len(first) - 4, len(sdf)), np.float32)
        grid[:, options.active_levels * FEATURES_PER_LEVEL :] = 0
        cpu.run(coordinates, as_array(table), options.layout, options.active_levels, grid, backward=False)
        features = np.empty((len(sdf), len(last) - 1), np.float32)
        ctx.options, ctx.arrays = options, (coordinates, grid, first, last, first[:-1] * last[0], features)
        _forward(count_parts(len(sdf)), *ctx.arrays, bias, sdf, gradient)
        if not full:
            return (torch.from_numpy(sdf.reshape(shape)),)
        features = np.concatenate([features, grid[0].T], 1) if options.share_grid else features
        results = sdf.reshape(shape), gradient.reshape(*shape, 3), features.reshape(*shape, features.shape[1])
        tensors = tuple(map(torch.from_numpy, results))
        ctx.save_for_backward(table, tensors[2], *parameters)
        return tensors

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, by_sdf: Tensor | None, by_gradient: Tensor | None = None, by_features: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        table, options, (coordinates, grid, first, last, slopes, features) = (
            ctx.saved_tensors[0],
            ctx.options,
            ctx.arrays,
        )
        last, (count, own) = last[:1] if by_features is None else last, features.shape
        upstream = (
            np.zeros(count, np.float32) if by_sdf is None else as_array(by_sdf).reshape(count),
            np.zeros((count, 3), np.float32) if by_gradient is None else as_array(by_gradient).reshape(count, 3),
            features if by_features is None else as_array(by_features).reshape(count, by_features.shape[-1]),
        )
        rows = len(first), len(first) + len(slopes), len(first) + len(slopes) + len(last)
        by_grid, sums = np.empty_like(grid), np.zeros((count_parts(count), rows[2], first.shape[1]), np.float32)
        by_bias = np.zeros((len(sums), len(last)), np.float32)
        match_torch_threads()
        _backward(coordinates, grid, first, last, slopes, features, *upstream, by_grid, sums, by_bias)
        if upstream[2].shape[1] > own:
            by_grid[0] += upstream[2][:, own:].T

        in_place = options.accumulates_in_place and table.grad is not None and table.grad.is_contiguous()
        by_table = table.grad if in_place else table.new_zeros(table.shape)
        cpu.run(coordinates, as_array(by_table), options.layout, options.active_levels, by_grid, backward=True)

        (hidden, to_sdf, *to_features), gain, sums, by_bias = ctx.layers, options.gain, sums.sum(0), by_bias.sum(0)
        by_first, by_slopes, by_last = sums[: rows[0]], sums[rows[0] : rows[1]], sums[rows[1] :]
        found = hidden.gradients((by_first[:-1] + by_slopes * last[0]).T, by_first[-1])
        found += to_sdf.gradients(gain * (by_last[:1] + (by_slopes * first[:-1]).sum(0)), gain * by_bias[:1])
        for layer in to_features:
            found += (None,) * 3 if by_features is None else layer.gradients(by_last[1:], by_bias[1:])
        return None, None, None if in_place else by_table, *found


@cached_njit(parallel=True)
def _forward(
    parts: int,
    coordinates: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    slopes: ndarray,
    features: ndarray,
    bias: ndarray,
    sdf: ndarray,
    gradient: ndarray,
) -> None:
    for part in prange(parts):
        start, stop = _share_of(grid.shape[2], int64(part), parts)
        _forward_part(start, stop, coordinates, grid, first, last, slopes, features, bias, sdf, gradient)


@cached_njit(parallel=True)
def _backward(
    coordinates: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    slopes: ndarray,
    features: ndarray,
    by_sdf: ndarray,
    by_gradient: ndarray,
    by_features: ndarray,
    by_grid: ndarray,
    sums: ndarray,
    by_bias: ndarray,
) -> None:
    for part in prange(len(sums)):
        start, stop = _share_of(grid.shape[2], int64(part), len(sums))
        given = coordinates, grid, first, last, slopes, features, by_sdf, by_gradient, by_features
        _backward_part(start, stop, *given, by_grid, sums[part], by_bias[part])


@inlined
def _share_of(total: int, part: int, parts: int) -> tuple[int, int]:
    """Where a part starts and stops. All but the last have whole tiles."""
    tiles = (total + TILE - 1) // TILE
    return tiles * part // parts * TILE, min(tiles * (part + 1) // parts * TILE, total)


@helper(_nrt=False)
def _fill_inputs(coordinates: ndarray, grid: ndarray, n: int, count: int, x: ndarray) -> None:
    """The tile has `count` points from n on. Both are unsigned, as a test for negative indices would not vectorise."""
    for axis in range(3):
        for t in range(count):
            x[axis, t] = coordinates[axis, n + t]
    for t in range(count):
        x[len(x) - 1, t] = 1
    for c in range(grid.shape[1]):
        for t in range(count):
            x[3 + c, t] = grid[0, c, n + t]


@helper(_nrt=False)
def _to_steps(h: ndarray) -> None:
    flat = h.reshape(h.size)
    for n in range(len(flat)):
        flat[n] = float32(1) if flat[n] > 0 else float32(0)


@helper()
def _forward_part(
    start: int,
    stop: int,
    coordinates: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    slopes: ndarray,
    features: ndarray,
    bias: ndarray,
    sdf: ndarray,
    gradient: ndarray,
) -> None:
    x, h = scratch(len(first), TILE), scratch(first.shape[1], TILE)
    out, by_x = scratch(len(last), TILE), scratch(len(slopes), TILE)
    for index in range(start, stop, TILE):
        n, count = uint64(index), uint64(min(TILE, stop - index))
        _fill_inputs(coordinates, grid, n, count, x)
        rectify(np.dot(first.T, x, h), 0.0)
        np.dot(last, h, out)
        for t in range(count):
            sdf[n + t] += out[0, t] + bias[0]
        if len(grid) == 1:
            continue
        for t in range(count):
            for feature in range(features.shape[1]):
                features[n + t, feature] = relu(out[1 + feature, t] + bias[1 + feature])
        _to_steps(h)
        np.dot(slopes, h, by_x)
        for axis in range(3):
            for c in range(grid.shape[1]):
                for t in range(count):
                    by_x[axis, t] += grid[1 + axis, c, n + t] * by_x[3 + c, t]
            for t in range(count):
                gradient[n + t, axis] += by_x[axis, t]


@helper()
def _backward_part(
    start: int,
    stop: int,
    coordinates: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    slopes: ndarray,
    features: ndarray,
    by_sdf: ndarray,
    by_gradient: ndarray,
    by_features: ndarray,
    by_grid: ndarray,
    sums: ndarray,
    by_bias: ndarray,
) -> None:
    """`sums` gains the gradients of A, V and B. h is computed again, which costs less than reading it from memory."""
    (inputs, units), channels = first.shape, grid.shape[1]
    x, along, by_x = scratch(inputs, TILE), scratch(inputs - 1, TILE), scratch(channels, TILE)
    h, by_h, by_out, terms = scratch(TILE, units), scratch(TILE, units), scratch(TILE, len(last)), scratch(*sums.shape)
    aligned = scratch(inputs, units), scratch(len(last), units)
    add_to(aligned[0], first)
    add_to(aligned[1], last)
    for index in range(start, stop, TILE):
        n, count = uint64(index), uint64(min(TILE, stop - index))
        if count < TILE:  # the other points must add nothing to the sums
            by_out, along = scratch(TILE, len(last)), scratch(inputs - 1, TILE)
        _fill_inputs(coordinates, grid, n, count, x)
        rectify(np.dot(x.T, aligned[0], h), 0.0)
        _fill_upstream(by_sdf, by_features, features, n, count, by_out, by_bias)
        np.dot(by_out.T, h, terms[2 * inputs - 1 :])
        through_rectifier(np.dot(by_out, aligned[1], by_h), h, 0.0)
        np.dot(x, by_h, terms[:inputs])
        np.dot(aligned[0][3:-1], by_h.T, by_x)
        for c in range(channels):
            for t in range(count):
                by_grid[0, c, n + t] = by_x[c, t]
        if len(grid) > 1:
            _to_steps(h)
            _through_jacobian(grid, by_gradient, np.dot(slopes[3:], h.T, by_x), n, count, along, by_grid)
            np.dot(along, h, terms[inputs : 2 * inputs - 1])
        add_to(sums, terms)


@helper(_nrt=False)
def _fill_upstream(
    by_sdf: ndarray, by_features: ndarray, features: ndarray, n: int, count: int, by_out: ndarray, by_bias: ndarray
) -> None:
    for t in range(count):
        by_out[t, 0] = by_sdf[n + t]
        for feature in range(by_out.shape[1] - 1):
            by_out[t, 1 + feature] = by_features[n + t, feature] * float32(features[n + t, feature] > 0)
    for t in range(count):
        for column in range(len(by_bias)):
            by_bias[column] += by_out[t, column]


@helper(_nrt=False)
def _through_jacobian(
    grid: ndarray, by_gradient: ndarray, slope: ndarray, n: int, count: int, along: ndarray, by_grid: ndarray
) -> None:
    """From the upstream gradient g of ∇f and f's `slope` by the grid's features: `along` = J g, and J's gradient."""
    for t in range(count):
        along[0, t], along[1, t], along[2, t] = by_gradient[n + t, 0], by_gradient[n + t, 1], by_gradient[n + t, 2]
    for c in range(grid.shape[1]):
        row, x, y, z = along[3 + c], along[0], along[1], along[2]
        for t in range(count):
            row[t] = grid[1, c, n + t] * x[t] + grid[2, c, n + t] * y[t] + grid[3, c, n + t] * z[t]
        for axis in range(3):
            for t in range(count):
                by_grid[1 + axis, c, n + t] = along[axis, t] * slope[c, t]
