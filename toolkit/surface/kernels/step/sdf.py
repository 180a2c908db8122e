"""The SDF's network with one hidden layer of ReLUs, and its gradient by position. N points, C grid channels, W units.

    x = [point, grid features, 1]    h = relu(A x)    [f, features] = B h    ∇f = Jᵀ V [h > 0]

The last unit of h is 1, so A and B hold the biases. V is Aᵀ scaled by B's first row, and J is the Jacobian of x.
A tile's arrays hold one point per column.
"""

from typing import Any

import numpy as np
import torch
from numba import float32, njit, prange, uint64
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from toolkit.surface.kernels.caching import cached_njit
from toolkit.surface.kernels.fusing import as_array
from toolkit.surface.kernels.step.scalars import inlined, relu
from toolkit.surface.kernels.step.tiles import PARTS, TILE, add_product, rectify, scratch, share_of, through_rectifier
from toolkit.surface.kernels.threads import match_torch_threads


class Network(torch.autograd.Function):
    """From points (N, 3) and the grid's output (1 or 4, C, N) to f (N,), ∇f (N, 3) and features (N, F).

    f and ∇f are `gain` times the network's, plus those of a `start`. Without the grid's Jacobian and the features'
    layer, the last two results are empty. `layers` are the weight and bias for h, for f and for the features.
    """

    @staticmethod
    def forward(
        ctx: Any, points: Tensor, grid: Tensor, start: tuple[Tensor, Tensor | None] | None, gain: float, *layers: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden_weight, hidden_bias, *outputs = map(as_array, layers)
        (width, inputs), rows, count = hidden_weight.shape, sum(map(len, outputs[1::2])), len(points)
        first, last = np.zeros((width + 1, inputs + 1), np.float32), np.empty((rows, width + 1), np.float32)
        first[:-1, :-1], first[:-1, -1], first[-1, -1] = hidden_weight, hidden_bias, 1
        last[:, :-1], last[:, -1] = np.concatenate(outputs[::2]), np.concatenate(outputs[1::2])
        last[0] *= gain
        slopes = np.ascontiguousarray(first.T[:-1] * last[0])
        sdf, gradient = np.zeros(count, np.float32), np.zeros((count * (len(grid) > 1), 3), np.float32)
        for total, given in zip((sdf, gradient), start or (), strict=False):
            if given is not None:
                total[:] = as_array(given)
        features = np.empty((count, rows - 1), np.float32)
        match_torch_threads()
        _forward(as_array(points), as_array(grid), first, last, slopes, sdf, gradient, features)
        results = torch.from_numpy(sdf), torch.from_numpy(gradient), torch.from_numpy(features)
        ctx.save_for_backward(points, grid, results[2])
        ctx.set_materialize_grads(False)
        ctx.matrices, ctx.gain, ctx.layers = (first, last, slopes), gain, len(layers)
        return results

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, by_sdf: Tensor | None, by_gradient: Tensor | None, by_features: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (points, grid, features), (first, last, slopes) = map(as_array, ctx.saved_tensors), ctx.matrices
        last = last[:1] if by_features is None else last
        upstream = (
            np.zeros(len(points), np.float32) if by_sdf is None else as_array(by_sdf),
            np.zeros((len(points) * (len(grid) > 1), 3), np.float32) if by_gradient is None else as_array(by_gradient),
            features[:0] if by_features is None else as_array(by_features),
        )
        by_grid, parts = np.empty_like(grid), [np.zeros((PARTS, *x.shape), np.float32) for x in (first, last, slopes)]
        match_torch_threads()
        _backward(points, grid, first, last, slopes, features, *upstream, by_grid, *parts)
        by_first, by_last, by_slopes = (part.sum(0) for part in parts)
        by_first[:, :-1] += (by_slopes * last[0]).T
        by_last[0] = ctx.gain * (by_last[0] + (by_slopes * first.T[:-1]).sum(0))
        found = [by_first[:-1, :-1], by_first[:-1, -1], by_last[:1, :-1], by_last[:1, -1]]
        found += [] if by_features is None else [by_last[1:, :-1], by_last[1:, -1]]
        by_layers = [torch.from_numpy(gradient.copy()) for gradient in found] + [None] * (ctx.layers - len(found))
        return None, torch.from_numpy(by_grid), None, None, *by_layers


@cached_njit(parallel=True)
def _forward(
    points: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    slopes: ndarray,
    sdf: ndarray,
    gradient: ndarray,
    features: ndarray,
) -> None:
    for part in prange(PARTS):
        _forward_part(np.int64(part), points, grid, first, last, slopes, sdf, gradient, features)


@cached_njit(parallel=True)
def _backward(
    points: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    slopes: ndarray,
    features: ndarray,
    by_sdf: ndarray,
    by_gradient: ndarray,
    by_features: ndarray,
    by_grid: ndarray,
    by_first: ndarray,
    by_last: ndarray,
    by_slopes: ndarray,
) -> None:
    for part in prange(PARTS):
        _backward_part(
            np.int64(part),
            *(points, grid, first, last, slopes, features, by_sdf, by_gradient, by_features, by_grid),
            *(by_first[part], by_last[part], by_slopes[part]),
        )


@njit
def _fill_hidden(points: ndarray, grid: ndarray, n: int, count: int, first: ndarray, x: ndarray, h: ndarray) -> None:
    """The tile has `count` points from n on. Both are unsigned, as a test for negative indices would not vectorise."""
    for t in range(count):
        x[0, t], x[1, t], x[2, t], x[-1, t] = points[n + t, 0], points[n + t, 1], points[n + t, 2], 1
    for c in range(grid.shape[1]):
        for t in range(count):
            x[3 + c, t] = grid[0, c, n + t]
    np.dot(first, x, h)
    rectify(h, 0.0)


@inlined
def _to_steps(h: ndarray) -> None:
    for unit in range(len(h)):
        for t in range(h.shape[1]):
            h[unit, t] = float32(1) if h[unit, t] > 0 else float32(0)


@njit
def _forward_part(
    part: int,
    points: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    slopes: ndarray,
    sdf: ndarray,
    gradient: ndarray,
    features: ndarray,
) -> None:
    x, h = scratch(first.shape[1], TILE), scratch(len(first), TILE)
    out, by_x = scratch(len(last), TILE), scratch(len(slopes), TILE)
    start, stop = share_of(len(points), part)
    for index in range(start, stop, TILE):
        n, count = uint64(index), uint64(min(TILE, stop - index))
        _fill_hidden(points, grid, n, count, first, x, h)
        np.dot(last, h, out)
        for t in range(count):
            sdf[n + t] += out[0, t]
            for feature in range(features.shape[1]):
                features[n + t, feature] = relu(out[1 + feature, t])
        if len(gradient):
            _to_steps(h)
            np.dot(slopes, h, by_x)
            for axis in range(3):
                for c in range(grid.shape[1]):
                    for t in range(count):
                        by_x[axis, t] += grid[1 + axis, c, n + t] * by_x[3 + c, t]
                for t in range(count):
                    gradient[n + t, axis] += by_x[axis, t]


@njit
def _backward_part(
    part: int,
    points: ndarray,
    grid: ndarray,
    first: ndarray,
    last: ndarray,
    slopes: ndarray,
    features: ndarray,
    by_sdf: ndarray,
    by_gradient: ndarray,
    by_features: ndarray,
    by_grid: ndarray,
    by_first: ndarray,
    by_last: ndarray,
    by_slopes: ndarray,
) -> None:
    """The hidden layer is computed again, which costs less than reading it from memory."""
    (units, inputs), channels = first.shape, grid.shape[1]
    x, h, by_h, by_out = scratch(inputs, TILE), scratch(units, TILE), scratch(units, TILE), scratch(len(last), TILE)
    by_x, along = scratch(inputs, TILE), scratch(len(slopes), TILE)
    products = scratch(units, inputs), scratch(len(last), units), scratch(len(slopes), units)
    start, stop = share_of(len(points), part)
    for index in range(start, stop, TILE):
        n, count = uint64(index), uint64(min(TILE, stop - index))
        if count < TILE:  # the other columns must add nothing to the weights' gradients
            by_out, along = scratch(len(last), TILE), scratch(len(slopes), TILE)
        _fill_hidden(points, grid, n, count, first, x, h)
        for t in range(count):
            by_out[0, t] = by_sdf[n + t]
            for feature in range(len(last) - 1):
                by_out[1 + feature, t] = by_features[n + t, feature] * float32(features[n + t, feature] > 0)
        add_product(by_out, h.T, products[1], by_last)
        np.dot(last.T, by_out, by_h)
        through_rectifier(by_h, h, 0.0)
        add_product(by_h, x.T, products[0], by_first)
        np.dot(first.T, by_h, by_x)
        for c in range(channels):
            for t in range(count):
                by_grid[0, c, n + t] = by_x[3 + c, t]
        if not len(by_gradient):
            continue

        _to_steps(h)
        slope = by_x[:-1]  # of f by x
        np.dot(slopes, h, slope)
        for t in range(count):  # `along` is J times the upstream gradient of ∇f
            along[0, t], along[1, t], along[2, t] = by_gradient[n + t, 0], by_gradient[n + t, 1], by_gradient[n + t, 2]
        for c in range(channels):
            for t in range(count):
                along[3 + c, t] = (
                    grid[1, c, n + t] * along[0, t] + grid[2, c, n + t] * along[1, t] + grid[3, c, n + t] * along[2, t]
                )
            for axis in range(3):
                for t in range(count):
                    by_grid[1 + axis, c, n + t] = along[axis, t] * slope[3 + c, t]
        add_product(along, h.T, products[2], by_slopes)
