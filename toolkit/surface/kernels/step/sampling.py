"""The kernels of `samplers/cached.py`. They take (B, R, ...) tensors, and give ascending distances (B, R, count)."""

from typing import Any

import numpy as np
import torch
from numba import float32, uint32
from torch import Tensor

from toolkit.common.numba_cache import cached_njit, helper
from toolkit.common.numba_parallel import in_parallel
from toolkit.common.numba_threads import match_torch_threads
from toolkit.surface.kernels.dispatch import as_array
from toolkit.surface.kernels.step.scalars import exp, inlined, kernel, opacity, relu

_RAYS_PER_TASK = 32


def place_queries(
    cache: Tensor, lines: Tensor, blur: Tensor | float, lookups: int, hidden: float, count: int
) -> Tensor:
    """A line is a ray's origin, direction, near, far and two jitters."""
    out = np.empty((*lines.shape[:-1], count), np.float32)
    match_torch_threads()
    given = cache.numpy(), _per_ray(lines), np.float32(float(blur)), lookups, np.float32(hidden)
    _place_queries(-(-out.size // (count * _RAYS_PER_TASK)), *given, out.reshape(-1, count))
    return torch.from_numpy(out)


def place_samples(
    edges: Tensor, sdf: Tensor, beta: Tensor | float, jitter: Tensor, hidden: float, count: int
) -> Tensor:
    out = np.empty((*edges.shape[:-1], count), np.float32)
    match_torch_threads()
    given = *map(_per_ray, (edges, sdf, jitter)), out.reshape(-1, count), np.float32(float(beta)), np.float32(hidden)
    _place_samples(-(-out.size // (count * _RAYS_PER_TASK)), *given)
    return torch.from_numpy(out)


def with_expected(distances: Tensor, *others: Tensor, blur: Tensor | float) -> Tensor:
    out = np.empty((*distances.shape[:-1], distances.shape[-1] + 4), np.float32)
    _with_expected(*map(_per_ray, (distances, *others)), float(blur), out.reshape(-1, out.shape[-1]))
    return torch.from_numpy(out)


def _per_ray(values: Tensor) -> np.ndarray:
    return as_array(values).reshape(-1, values.shape[-1])


@helper(_nrt=False, fastmath={"reassoc"})
def _total(values: np.ndarray) -> float:
    total = float32(0)
    for n in range(len(values)):
        total += values[n]
    return max(total, float32(1e-30))


@helper(_nrt=False)
def _draw(edges: np.ndarray, a: np.ndarray, a_share: float, b: np.ndarray, jitter: float, out: np.ndarray) -> None:
    """From a mixture of the masses `a` and `b`, which count `a_share` to 1. It overwrites both."""
    a_factor, b_factor, count, total = float32(a_share) / _total(a), float32(1) / _total(b), len(out), float32(0)
    for n in range(len(a)):
        a[n] = a[n] * a_factor + b[n] * b_factor
    for n in range(len(a)):
        b[n], total = total, total + a[n]
    # A search would mispredict a branch for each sample. So each interval marks the first sample from its start on.
    per_mass = float32(count) / total
    for sample in range(count):
        out[sample] = 0
    for n in range(len(a)):
        sample = np.ceil(b[n] * per_mass - jitter)
        if sample < count:
            out[uint32(max(int(sample), 0))] = n
    n = uint32(0)
    for sample in range(count):
        n = max(n, uint32(out[sample]))
        within = ((float32(sample) + jitter) * (total / float32(count)) - b[n]) / max(a[n], float32(1e-12))
        out[sample] = edges[n] + min(max(within, float32(0)), float32(1)) * (edges[n + 1] - edges[n])


@inlined
def _cell(x: float, side: int) -> np.int32:
    position = (x + float32(1)) * float32(side / 2)
    return np.int32(min(position, float32(side - 1)) if position > 0 else float32(0))  # false for NaN


@cached_njit(nogil=True)
def _place_queries(tasks: int, *arguments: Any) -> None:
    in_parallel(_queries_of, tasks, arguments)


@helper()
def _queries_of(
    task: int, _: int, cache: np.ndarray, lines: np.ndarray, blur: float, lookups: int, hidden: float, out: np.ndarray
) -> None:
    side, values, sharpness = len(cache), cache.reshape(cache.size), float32(1) / blur
    edges, cells = np.empty(lookups + 1, np.float32), np.empty(lookups, np.uint32)
    close, spread = np.empty(lookups, np.float32), np.empty(lookups, np.float32)
    for ray in range(task * _RAYS_PER_TASK, min((task + 1) * _RAYS_PER_TASK, len(lines))):
        x, y, z, dx, dy, dz, near, far, look_up_jitter, draw_jitter = lines[ray]
        stride, lowest = (far - near) / float32(lookups), float32(0)
        for n in range(lookups):
            edges[n] = near + float32(np.int32(n)) * stride
            t = edges[n] + look_up_jitter * stride
            cells[n] = (_cell(x + t * dx, side) * side + _cell(y + t * dy, side)) * side + _cell(z + t * dz, side)
        edges[lookups] = far
        for n in range(lookups):
            close[n] = values[cells[n]]
            spread[n] = lowest = close[n] if close[n] < lowest else lowest
        for n in range(lookups):
            visible = exp(spread[n] * sharpness)
            close[n], spread[n] = exp(-abs(close[n]) * sharpness) * visible, visible + hidden
        _draw(edges, close, 1.0, spread, draw_jitter, out[ray])


@inlined
def _mean_density(first: float, second: float, first_tail: float, second_tail: float, sharpness: float) -> float:
    """Between two values of the SDF. A tail is exp(-|value| · sharpness) / 2."""
    exact = ((relu(-first) - relu(-second)) * sharpness + first_tail - second_tail) / (second - first)
    at_second = (second_tail if second >= 0 else float32(1) - second_tail) * sharpness
    return relu(exact) if abs(second - first) * sharpness > float32(0.01) else at_second


@cached_njit(nogil=True)
def _place_samples(tasks: int, *arguments: Any) -> None:
    in_parallel(_samples_of, tasks, arguments)


@helper()
def _samples_of(
    task: int,
    _: int,
    edges: np.ndarray,
    sdf: np.ndarray,
    jitter: np.ndarray,
    out: np.ndarray,
    beta: float,
    hidden: float,
) -> None:
    intervals, sharpness, half = edges.shape[1] - 1, float32(1) / beta, float32(0.5)
    values, tails = np.empty(intervals + 1, np.float32), np.empty(intervals + 1, np.float32)
    solid, spread = np.empty(intervals, np.float32), np.empty(intervals, np.float32)
    for ray in range(task * _RAYS_PER_TASK, min((task + 1) * _RAYS_PER_TASK, len(edges))):
        for n in range(intervals + 1):
            values[n] = sdf[ray, min(max(n - 1, 0), intervals - 2)]
        for n in range(intervals + 1):
            tails[n] = exp(-abs(values[n]) * sharpness * half)  # at 2β; its square is that at β
        for n in range(intervals):
            first, second, a, b, length = (
                values[n],
                values[n + 1],
                tails[n],
                tails[n + 1],
                edges[ray, n + 1] - edges[ray, n],
            )
            spread[n] = _mean_density(first, second, half * a * a, half * b * b, sharpness) * length
            solid[n] = _mean_density(first, second, half * a, half * b, half * sharpness) * length
        optical_depth = float32(0)
        for n in range(intervals):
            spread[n], optical_depth = optical_depth, optical_depth + spread[n]
        for n in range(intervals):
            visible = exp(-half * spread[n])
            solid[n], spread[n] = opacity(solid[n]) * visible, (visible + hidden) * (edges[ray, n + 1] - edges[ray, n])
        _draw(edges[ray], solid, 3.0, spread, jitter[ray, 0], out[ray])


@kernel
def _with_expected(
    distances: np.ndarray,
    expected: np.ndarray,
    nears: np.ndarray,
    fars: np.ndarray,
    offsets: np.ndarray,
    blur: float,
    out: np.ndarray,
) -> None:
    count = distances.shape[1]
    for ray in range(len(out)):
        near, far = nears[ray, 0], fars[ray, 0]
        for s in range(count + 4):
            if s < count:
                distance = distances[ray, s]
            elif s == count + 3:
                distance = far
            elif expected[ray, 0] > 0:
                distance = min(max(float32(expected[ray, 0] + (2 * offsets[ray, s - count] - 1) * blur), near), far)
            else:
                distance = near + offsets[ray, s - count] * (far - near)
            place = s  # an insertion sort
            while place and out[ray, place - 1] > distance:
                out[ray, place], place = out[ray, place - 1], place - 1
            out[ray, place] = distance
