"""A head with one hidden layer, composited along rays. S samples per ray, W units, C outputs.

    h = leaky_relu(Aᵀ [the sample's inputs, the ray's inputs, 1])    out = Σ weight · activation(B h + b)

A tile's arrays have a row per sample, and it holds only those whose weight counts.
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
from toolkit.surface.kernels.step.scalars import exp
from toolkit.surface.kernels.step.tiles import TILE, Layer, add_to, count_parts, rectify, scratch, through_rectifier

_RAYS_AT_ONCE = 32


class _Given(NamedTuple):
    weights: ndarray  # (rays, S)
    per_ray: ndarray  # (rays, inputs)
    points: ndarray  # (3, rays · S), as `Rays.points_at` stores them
    normals: ndarray  # (rays · S, 3)
    features: ndarray
    first: ndarray  # A
    last: ndarray  # B
    bias: ndarray
    min_weight: float
    leak: float
    unit: bool  # whether the activation scales the outputs to unit length; otherwise it is a sigmoid


class Composited(torch.autograd.Function):
    """`options` are the last three fields of `_Given`. `tensors` are its first five, and two layers' parameters.

    `plain` gives the same in PyTorch, from the `tensors`.
    """

    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Tensor], options: tuple[float, float, bool], *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)  # so that a change in place is noticed
        ctx.plain = plain
        ctx.layers = hidden, last = Layer(*tensors[5:8]), Layer(*tensors[8:])
        arrays = [tensor.numpy(force=True).reshape(-1, tensor.shape[-1]) for tensor in tensors[:5]]
        arrays = [np.ascontiguousarray(each) for each in (*arrays[:2], arrays[2].T, *arrays[3:])]
        ctx.given = *arrays, hidden.by_inputs(), last.weight, last.bias, *options
        ctx.raw = np.empty((arrays[0].size, len(last.bias)), np.float32)
        out = np.zeros((*tensors[0].shape[:-1], len(last.bias)), np.float32)
        match_torch_threads()
        _forward(count_parts(len(ctx.raw)), *ctx.given, ctx.raw, out.reshape(-1, len(last.bias)))
        return torch.from_numpy(out)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not kernel_can_go_back([upstream]):
            return None, None, *plain_gradients(ctx.plain, saved, [upstream])
        (hidden, last), inputs = ctx.layers, len(ctx.given[5])
        by_inputs = [np.empty(tensor.shape, np.float32) for tensor in saved[:5]]
        flat = [gradient.reshape(-1, gradient.shape[-1]) for gradient in by_inputs]
        sums = np.zeros((count_parts(len(ctx.raw)), inputs + len(last.bias), len(hidden.bias)), np.float32)
        by_bias = np.zeros((len(sums), len(last.bias)), np.float32)
        match_torch_threads()
        _backward(len(sums), *ctx.given, ctx.raw, as_array(upstream).reshape(-1, len(last.bias)), *flat, sums, by_bias)
        sums = sums.sum(0)
        found = hidden.gradients(sums[: inputs - 1].T, sums[inputs - 1]) + last.gradients(sums[inputs:], by_bias.sum(0))
        wanted = zip(by_inputs, ctx.needs_input_grad[2:], strict=False)
        return None, None, *(torch.from_numpy(gradient) if needed else None for gradient, needed in wanted), *found


@cached_njit(nogil=True)
def _forward(tasks: int, *arguments: Any) -> None:
    in_parallel(_forward_part, tasks, arguments)


@cached_njit(nogil=True)
def _backward(tasks: int, *arguments: Any) -> None:
    in_parallel(_backward_part, tasks, arguments)


@helper()
def _begin_rays(given: _Given, start: int, stop: int, first: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """For some rays: the index, ray and place on it of each sample that counts; their inputs; and their part of h."""
    samples, own = given.weights.shape[1], given.per_ray.shape[1]
    chosen, count = np.empty(((stop - start) * samples + 1, 3), np.uint64), 0
    z, ray_terms = scratch(stop - start, own + 1), scratch(stop - start, first.shape[1])
    for ray in range(start, stop):
        for s in range(samples):
            chosen[count, 0], chosen[count, 1], chosen[count, 2] = ray * samples + s, ray, s
            count += not given.weights[ray, s] < given.min_weight
        for column in range(own + 1):
            z[ray - start, column] = given.per_ray[ray, column] if column < own else 1
    return chosen[:count], z, np.dot(z, first[-own - 1 :], ray_terms)


@helper()
def _fill_hidden(
    given: _Given, tile: ndarray, start: int, first: ndarray, ray_terms: ndarray, x: ndarray, h: ndarray
) -> None:
    points, normals, features = given.points, given.normals, given.features
    for t in range(len(tile)):
        n = tile[t, 0]
        for axis in range(3):
            x[t, axis], x[t, 3 + axis] = points[axis, n], normals[n, axis]
        for column in range(features.shape[1]):
            x[t, 6 + column] = features[n, column]
    np.dot(x, first[: x.shape[1]], h)
    for t in range(len(tile)):
        ray = tile[t, 1] - uint64(start)
        for column in range(h.shape[1]):
            h[t, column] += ray_terms[ray, column]
    rectify(h, given.leak)


@helper(_nrt=False, forceinline=True)
def _inverse_length(raw: ndarray, n: int) -> float:
    squares = float32(0)
    for c in range(raw.shape[1]):
        squares += raw[n, c] * raw[n, c]
    return float32(1) / max(np.sqrt(squares), float32(1e-12))


@helper()
def _forward_part(part: int, parts: int, *arguments: Any) -> None:
    """`raw` gets the outputs of the samples that count: after a sigmoid, but before a scaling."""
    given, (raw, out) = _Given(*arguments[:11]), arguments[11:]
    begin, end = len(out) * part // parts, len(out) * (part + 1) // parts
    weights, units, bias = given.weights, given.first.shape[1], given.bias
    first, result = scratch(*given.first.shape), scratch(len(bias), TILE)
    x, h = scratch(TILE, 6 + given.features.shape[1]), scratch(TILE, units)
    add_to(first, given.first)
    for start in range(begin, end, _RAYS_AT_ONCE):
        chosen, _, ray_terms = _begin_rays(given, start, min(start + _RAYS_AT_ONCE, end), first)
        for index in range(0, len(chosen), TILE):
            tile = chosen[index : index + TILE]
            _fill_hidden(given, tile, start, first, ray_terms, x[: len(tile)], h[: len(tile)])
            np.dot(given.last, h.T, result)
            for c in range(len(bias)):
                for t in range(TILE):
                    value = result[c, t] + bias[c]
                    result[c, t] = value if given.unit else float32(1) / (float32(1) + exp(-value))
            for t in range(len(tile)):
                n, ray = tile[t, 0], tile[t, 1]
                for c in range(len(bias)):
                    raw[n, c] = result[c, t]
                share = weights[ray, tile[t, 2]] * (_inverse_length(raw, n) if given.unit else float32(1))
                for c in range(len(bias)):
                    out[ray, c] += share * raw[n, c]


@helper(_nrt=False)
def _through_activation(
    given: _Given, tile: ndarray, raw: ndarray, upstream: ndarray, by_weight: ndarray, by_out: ndarray, by_bias: ndarray
) -> None:
    for t in range(len(tile)):
        n, ray, s = tile[t, 0], tile[t, 1], tile[t, 2]
        factor, along = _inverse_length(raw, n) if given.unit else float32(1), float32(0)
        for c in range(len(by_bias)):
            along += upstream[ray, c] * raw[n, c] * factor
        by_weight[ray, s] = along
        for c in range(len(by_bias)):
            value, own = raw[n, c] * factor, upstream[ray, c]
            slope = (own - along * value) * factor if given.unit else own * value * (float32(1) - value)
            by_out[t, c] = given.weights[ray, s] * slope
            by_bias[c] += by_out[t, c]


@helper(_nrt=False)
def _clear(rows: ndarray) -> None:
    flat = rows.reshape(rows.size)
    for n in range(len(flat)):
        flat[n] = 0


@helper()
def _backward_part(part: int, parts: int, *arguments: Any) -> None:
    """Its `sums` gain the gradients of A and B."""
    given, sums, by_bias = _Given(*arguments[:11]), arguments[18][part], arguments[19][part]
    raw, upstream, by_weight, by_ray, by_point, by_normal, by_feature = arguments[11:18]
    begin, end = len(upstream) * part // parts, len(upstream) * (part + 1) // parts
    (rows, units), inputs, samples = given.first.shape, 6 + given.features.shape[1], given.weights.shape[1]
    first, transposed, terms = scratch(rows, units), scratch(units, inputs), scratch(*sums.shape)
    xs, by_xs, hs, by_hs = scratch(TILE, inputs), scratch(TILE, inputs), scratch(TILE, units), scratch(TILE, units)
    by_outs = scratch(TILE, len(by_bias))
    add_to(first, given.first)
    for unit in range(units):
        for column in range(inputs):
            transposed[unit, column] = first[column, unit]
    for start in range(begin, end, _RAYS_AT_ONCE):
        stop = min(start + _RAYS_AT_ONCE, end)
        chosen, z, ray_terms = _begin_rays(given, start, stop, first)
        by_terms = scratch(stop - start, units)
        _clear(by_weight[start:stop])
        for gradient in (by_point, by_normal, by_feature):
            _clear(gradient[start * samples : stop * samples])
        for index in range(0, len(chosen), TILE):
            tile = chosen[index : index + TILE]
            count = len(tile)
            x, h, by_h, by_x, by_out = xs[:count], hs[:count], by_hs[:count], by_xs[:count], by_outs[:count]
            _fill_hidden(given, tile, start, first, ray_terms, x, h)
            _through_activation(given, tile, raw, upstream, by_weight, by_out, by_bias)
            add_to(sums[rows:], np.dot(by_out.T, h, terms[rows:]))
            through_rectifier(np.dot(by_out, given.last, by_h), h, given.leak)
            add_to(sums[:inputs], np.dot(x.T, by_h, terms[:inputs]))
            np.dot(by_h, transposed, by_x)
            for t in range(count):
                n, ray = tile[t, 0], tile[t, 1] - uint64(start)
                for axis in range(3):
                    by_point[n, axis], by_normal[n, axis] = by_x[t, axis], by_x[t, 3 + axis]
                for column in range(inputs - 6):
                    by_feature[n, column] = by_x[t, 6 + column]
                for column in range(units):
                    by_terms[ray, column] += by_h[t, column]
        add_to(sums[inputs:rows], np.dot(z.T, by_terms, terms[inputs:rows]))
        np.dot(by_terms, first[inputs:-1].T, by_ray[start:stop])
