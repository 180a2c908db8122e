"""A head with one hidden layer, at chosen samples. N samples, S per ray, K inputs, W units, C outputs.

    h = leaky_relu(A x + the ray's own term)    out = B h + b

A tile's arrays hold one sample per row.
"""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from toolkit.surface.kernels.caching import cached_njit
from toolkit.surface.kernels.fusing import as_array
from toolkit.surface.kernels.step.scalars import inlined
from toolkit.surface.kernels.step.tiles import PARTS, TILE, add_product, rectify, scratch, through_rectifier
from toolkit.surface.kernels.threads import match_torch_threads


class Network(torch.autograd.Function):
    """From samples (..., S, K) and the rays' terms (..., W) to (..., S, C), with zeros where they are not `valid`."""

    @staticmethod
    def forward(
        ctx: Any,
        samples: Tensor,
        per_ray: Tensor,
        first: Tensor,
        last: Tensor,
        bias: Tensor,
        valid: Tensor | None,
        leak: float,
    ) -> Tensor:
        ctx.save_for_backward(samples, per_ray, first, last)
        shape = per_ray.numel() // len(first), samples.shape[-2]
        ctx.valid, ctx.leak = np.ones(shape, bool) if valid is None else as_array(valid).reshape(shape).copy(), leak
        out = np.zeros((*samples.shape[:-1], len(last)), np.float32)
        match_torch_threads()
        matrices = np.ascontiguousarray(as_array(first).T), as_array(last), as_array(bias)
        _forward(_rows(as_array(samples)), _rows(as_array(per_ray)), ctx.valid, leak, *matrices, _rows(out))
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        samples, per_ray, first, last = map(as_array, ctx.saved_tensors)
        by_samples, by_ray = np.empty_like(samples), np.zeros_like(per_ray)
        parts = [np.zeros((PARTS, *shape), np.float32) for shape in (first.T.shape, last.shape, (len(last),))]
        match_torch_threads()
        given = _rows(samples), _rows(per_ray), ctx.valid, ctx.leak, np.ascontiguousarray(first.T), first, last
        _backward(*given, _rows(as_array(upstream)), _rows(by_samples), _rows(by_ray), *parts)
        by_first, by_last, by_bias = (part.sum(0) for part in parts)
        return *map(torch.from_numpy, (by_samples, by_ray, by_first.T, by_last, by_bias)), None, None


def _rows(array: ndarray) -> ndarray:
    return array.reshape(-1, array.shape[-1])


@cached_njit(parallel=True)
def _forward(
    samples: ndarray,
    per_ray: ndarray,
    valid: ndarray,
    leak: float,
    first_transposed: ndarray,
    last: ndarray,
    bias: ndarray,
    out: ndarray,
) -> None:
    for part in prange(PARTS):
        _forward_part(np.int64(part), samples, per_ray, valid, leak, first_transposed, last, bias, out)


@cached_njit(parallel=True)
def _backward(
    samples: ndarray,
    per_ray: ndarray,
    valid: ndarray,
    leak: float,
    first_transposed: ndarray,
    first: ndarray,
    last: ndarray,
    upstream: ndarray,
    by_samples: ndarray,
    by_ray: ndarray,
    by_first: ndarray,
    by_last: ndarray,
    by_bias: ndarray,
) -> None:
    for part in prange(PARTS):
        _backward_part(
            np.int64(part),
            *(samples, per_ray, valid, leak, first_transposed, first, last, upstream, by_samples, by_ray),
            *(by_first[part], by_last[part], by_bias[part]),
        )


@njit
def _chosen(valid: ndarray, part: int) -> tuple[ndarray, int, int]:
    """The valid samples (2, count) of a part's rays, each with its ray; and where all of its samples start and stop."""
    start, stop, per_ray = len(valid) * part // PARTS, len(valid) * (part + 1) // PARTS, valid.shape[1]
    chosen, count = np.empty(((stop - start) * per_ray + 1, 2), np.uint64), 0
    for ray in range(start, stop):
        for s in range(per_ray):
            chosen[count, 0], chosen[count, 1] = ray * per_ray + s, ray
            count += valid[ray, s]
    return chosen[:count], start * per_ray, stop * per_ray


@njit
def _fill_hidden(
    samples: ndarray, per_ray: ndarray, chosen: ndarray, leak: float, first_transposed: ndarray, x: ndarray, h: ndarray
) -> None:
    for t in range(len(chosen)):
        _copy_row(samples, chosen[t, 0], x, np.uint64(t))
    np.dot(x, first_transposed, h)
    for t in range(len(chosen)):
        _add_row(per_ray, chosen[t, 1], h, np.uint64(t))
    rectify(h, leak)


@inlined
def _copy_row(source: ndarray, row: int, target: ndarray, to: int) -> None:
    for column in range(source.shape[1]):
        target[to, column] = source[row, column]


@inlined
def _add_row(source: ndarray, row: int, target: ndarray, to: int) -> None:
    for column in range(source.shape[1]):
        target[to, column] += source[row, column]


@njit
def _forward_part(
    part: int,
    samples: ndarray,
    per_ray: ndarray,
    valid: ndarray,
    leak: float,
    first_transposed: ndarray,
    last: ndarray,
    bias: ndarray,
    out: ndarray,
) -> None:
    (inputs, units), chosen = first_transposed.shape, _chosen(valid, part)[0]
    x, h, result = scratch(TILE, inputs), scratch(TILE, units), scratch(len(last), TILE)
    for index in range(0, len(chosen), TILE):
        tile = chosen[index : index + TILE]
        _fill_hidden(samples, per_ray, tile, leak, first_transposed, x, h)
        np.dot(last, h.T, result)
        for t in range(len(tile)):
            for c in range(len(last)):
                out[tile[t, 0], c] = result[c, t] + bias[c]


@njit
def _backward_part(
    part: int,
    samples: ndarray,
    per_ray: ndarray,
    valid: ndarray,
    leak: float,
    first_transposed: ndarray,
    first: ndarray,
    last: ndarray,
    upstream: ndarray,
    by_samples: ndarray,
    by_ray: ndarray,
    by_first: ndarray,
    by_last: ndarray,
    by_bias: ndarray,
) -> None:
    (units, inputs), (chosen, start, stop) = first.shape, _chosen(valid, part)
    xs, hs, by_hs, by_xs = scratch(TILE, inputs), scratch(TILE, units), scratch(TILE, units), scratch(TILE, inputs)
    by_outs, products = scratch(TILE, len(last)), (scratch(inputs, units), scratch(len(last), units))
    by_samples[start:stop] = 0
    for index in range(0, len(chosen), TILE):
        tile = chosen[index : index + TILE]
        count = len(tile)
        x, h, by_h, by_x, by_out = xs[:count], hs[:count], by_hs[:count], by_xs[:count], by_outs[:count]
        _fill_hidden(samples, per_ray, tile, leak, first_transposed, x, h)
        for t in range(count):
            for c in range(len(last)):
                by_out[t, c] = upstream[tile[t, 0], c]
                by_bias[c] += by_out[t, c]
        add_product(by_out.T, h, products[1], by_last)
        np.dot(by_out, last, by_h)
        through_rectifier(by_h, h, leak)
        add_product(x.T, by_h, products[0], by_first)
        np.dot(by_h, first, by_x)
        for t in range(count):
            _copy_row(by_x, np.uint64(t), by_samples, tile[t, 0])
            _add_row(by_h, np.uint64(t), by_ray, tile[t, 1])
