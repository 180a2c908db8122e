"""The SDF's network with one hidden layer of ReLUs, and its gradient by position. N points, C grid channels, W units.

    x = [point, grid features, 1]    h = relu(Aᵀ x)    [f, features] = B h + b    ∇f = Jᵀ V [h > 0]

V is A with its columns scaled by B's first row, and J is the Jacobian of x. A tile's arrays have a column per point,
except those of the backward pass that have a row: BLAS is slow where it has to sum along both arrays' rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import float32, uint64
from numpy import ndarray
from torch import Tensor

from toolkit.common.numba_cache import cached_njit, helper
from toolkit.common.numba_parallel import in_parallel
from toolkit.common.numba_threads import match_torch_threads
from toolkit.surface.kernels.dispatch import as_array, kernel_can_go_back, plain_gradients
from toolkit.surface.kernels.step.scalars import inlined, relu
from toolkit.surface.kernels.step.tiles import TILE, Layer, add_to, count_parts, rectify, scratch, through_rectifier


class Options(NamedTuple):
    start: tuple[Tensor, Tensor | None] | None  # (N,) and (N, 3), which are added to f and ∇f
    gain: float  # on the network's f
    plain: Callable[..., Any]  # in PyTorch, from the grid's output and the parameters, without the start and the gain


class Network(torch.autograd.Function):
    """From points (..., 3) and the grid's output (1 or 4, C, N) to f (...), ∇f (..., 3) and features (..., F).

    `parameters` are those of the layers for h, for f and for the features. Without the last, f is the only result.
    """

    @staticmethod
    def forward(ctx: Any, options: Options, points: Tensor, grid: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        ctx.layers = hidden, *outputs = [Layer(*parameters[n : n + 3]) for n in range(0, len(parameters), 3)]
        first, last = hidden.by_inputs(), np.concatenate([layer.weight for layer in outputs])
        bias = np.concatenate([layer.bias for layer in outputs])
        last[0] *= options.gain
        bias[0] *= options.gain
        coordinates, shape, full = as_array(points.reshape(-1, 3).T), points.shape[:-1], len(outputs) > 1
        count = coordinates.shape[1]
        sdf, gradient = np.zeros(count, np.float32), np.zeros((count * full, 3), np.float32)
        for total, start in zip((sdf, gradient), options.start or (), strict=False):
            if start is not None:
                total[:] = as_array(start)
        features = np.empty((count, len(last) - 1), np.float32)
        by_channel = np.empty((grid.shape[1], count * full), np.float32)  # f's slope by the grid's features
        ctx.options, ctx.arrays = options, (coordinates, as_array(grid), first, last, by_channel, features)
        match_torch_threads()
        _forward(count_parts(count), *ctx.arrays, first[:-1] * last[0], bias, sdf, gradient)
        results = [sdf.reshape(shape)]
        results += [gradient.reshape(*shape, 3), features.reshape(*shape, len(last) - 1)] if full else []
        tensors = tuple(map(torch.from_numpy, results))
        ctx.save_for_backward(grid, *parameters, *tensors[2:])  # so that a change in place is noticed
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, gain, (hidden, to_sdf, *to_features) = ctx.saved_tensors, ctx.options.gain, ctx.layers
        if not kernel_can_go_back(upstream):
            scaled = [None if x is None else x * factor for x, factor in zip(upstream, (gain, gain, 1), strict=False)]
            return None, None, *plain_gradients(ctx.options.plain, saved[: 1 + 3 * len(ctx.layers)], scaled)
        coordinates, grid, first, last, by_channel, features = ctx.arrays
        by_sdf, by_gradient, by_features = (*upstream, None, None)[:3]
        last, count = last[:1] if by_features is None else last, len(features)
        given = (
            np.zeros(count * (by_features is not None), np.float32)
            if by_sdf is None
            else as_array(by_sdf).reshape(count),
            np.zeros((count, 3), np.float32) if by_gradient is None else as_array(by_gradient).reshape(count, 3),
            features if by_features is None else as_array(by_features).reshape(features.shape),
        )
        rows = len(first), 2 * len(first) - 1, 2 * len(first) - 1 + len(last)
        by_grid, sums = np.empty_like(grid), np.zeros((count_parts(count), rows[2], first.shape[1]), np.float32)
        by_bias = np.zeros((len(sums), len(last)), np.float32)
        match_torch_threads()
        _backward(len(sums), coordinates, grid, first, last, by_channel, features, *given, by_grid, sums, by_bias)

        sums, by_bias = sums.sum(0), by_bias.sum(0)
        by_first, by_slopes, by_last = sums[: rows[0]], sums[rows[0] : rows[1]], sums[rows[1] :]
        found = hidden.gradients((by_first[:-1] + by_slopes * last[0]).T, by_first[-1])
        found += to_sdf.gradients(gain * (by_last[:1] + (by_slopes * first[:-1]).sum(0)), gain * by_bias[:1])
        for layer in to_features:
            found += (None,) * 3 if by_features is None else layer.gradients(by_last[1:], by_bias[1:])
        return None, None, torch.from_numpy(by_grid), *found


@cached_njit(nogil=True)
def _forward(tasks: int, *arguments: Any) -> None:
    in_parallel(_forward_part, tasks, arguments)


@cached_njit(nogil=True)
def _backward(tasks: int, *arguments: Any) -> None:
    in_parallel(_backward_part, tasks, arguments)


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
    part: int,
    parts: int,
    coordinates: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    by_channel: ndarray,
    features: ndarray,
    slopes: ndarray,
    bias: ndarray,
    sdf: ndarray,
    gradient: ndarray,
) -> None:
    x, h = scratch(len(first), TILE), scratch(first.shape[1], TILE)
    out, by_x = scratch(len(last), TILE), scratch(len(slopes), TILE)
    start, stop = _share_of(grid.shape[2], part, parts)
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
        for c in range(grid.shape[1]):
            for t in range(count):
                by_channel[c, n + t] = by_x[3 + c, t]
        for axis in range(3):
            for c in range(grid.shape[1]):
                for t in range(count):
                    by_x[axis, t] += grid[1 + axis, c, n + t] * by_x[3 + c, t]
            for t in range(count):
                gradient[n + t, axis] += by_x[axis, t]


@helper()
def _backward_part(
    part: int,
    parts: int,
    coordinates: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    by_channel: ndarray,
    features: ndarray,
    by_sdf: ndarray,
    by_gradient: ndarray,
    by_features: ndarray,
    by_grid: ndarray,
    all_sums: ndarray,
    by_biases: ndarray,
) -> None:
    """Its sums gain the gradients of A, V and B. h is computed again, which costs less than reading it from memory."""
    (start, stop), sums, by_bias = _share_of(grid.shape[2], part, parts), all_sums[part], by_biases[part]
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
        if len(by_sdf):  # it is empty if only ∇f was used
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
            _through_jacobian(grid, by_gradient, by_channel, n, count, along, by_grid)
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
                by_grid[1 + axis, c, n + t] = along[axis, t] * slope[c, n + t]
