"""The kernels of `samplers/cached.py`. They take (B, R, ...) tensors, and give ascending distances (B, R, count)."""

import numpy as np
import torch
from numba import float32, njit, prange
from torch import Tensor

from toolkit.surface.kernels.caching import cached_njit
from toolkit.surface.kernels.fusing import as_array
from toolkit.surface.kernels.step.scalars import kernel
from toolkit.surface.kernels.threads import match_torch_threads

_RAYS_PER_TASK = 32


def place_queries(
    cache: Tensor, lines: Tensor, blur: Tensor | float, lookups: int, hidden: float, count: int
) -> Tensor:
    """A line is a ray's origin, direction, near, far and two jitters."""
    out = torch.empty(*lines.shape[:-1], count)
    match_torch_threads()
    _place_queries(cache.numpy(), _per_ray(lines), float32(float(blur)), lookups, float32(hidden), _per_ray(out))
    return out


def place_samples(
    edges: Tensor, sdf: Tensor, beta: Tensor | float, jitter: Tensor, hidden: float, count: int
) -> Tensor:
    out = torch.empty(*edges.shape[:-1], count)
    match_torch_threads()
    _place_samples(*map(_per_ray, (edges, sdf, jitter, out)), float32(float(beta)), float32(hidden))
    return out


def _per_ray(values: Tensor) -> np.ndarray:
    return as_array(values).reshape(-1, values.shape[-1])


@njit(error_model="numpy")
def _exp(exponent: float) -> float:
    return np.exp(max(exponent, float32(-40)))


@njit(error_model="numpy", _nrt=False)
def _draw(edges: np.ndarray, a: np.ndarray, a_share: float, b: np.ndarray, jitter: float, out: np.ndarray) -> None:
    """From a mixture of the masses `a` and `b`, which count `a_share` to 1."""
    a_total = b_total = 0.0
    for n in range(len(a)):
        a_total, b_total = a_total + a[n], b_total + b[n]
    a_factor, b_factor = a_share / max(a_total, 1e-30), 1 / max(b_total, 1e-30)
    total, n, before = a_total * a_factor + b_total * b_factor, 0, 0.0
    mass = a[0] * a_factor + b[0] * b_factor
    for sample in range(len(out)):
        quantile = (sample + jitter) * total / len(out)
        while before + mass <= quantile and n < len(a) - 1:
            before, n = before + mass, n + 1
            mass = a[n] * a_factor + b[n] * b_factor
        out[sample] = edges[n] + min((quantile - before) / max(mass, 1e-12), 1) * (edges[n + 1] - edges[n])


@njit(error_model="numpy")
def _cell(x: float, side: int) -> int:
    position = (x + float32(1)) * float32(side / 2)
    return int(min(position, side - 1)) if position > 0 else 0  # false for NaN


@cached_njit(parallel=True, error_model="numpy")
def _place_queries(
    cache: np.ndarray, lines: np.ndarray, blur: float, lookups: int, hidden: float, out: np.ndarray
) -> None:
    side = len(cache)
    for task in prange(-(-len(lines) // _RAYS_PER_TASK)):
        edges = np.empty(lookups + 1, np.float32)
        close, spread = np.empty(lookups, np.float32), np.empty(lookups, np.float32)
        for ray in range(task * _RAYS_PER_TASK, min((task + 1) * _RAYS_PER_TASK, len(lines))):
            x, y, z, dx, dy, dz, near, far, look_up_jitter, draw_jitter = lines[ray]
            stride, lowest, visible = (far - near) / float32(lookups), float32(0), float32(1)
            for n in range(lookups):
                edges[n] = near + float32(n) * stride
                t = edges[n] + look_up_jitter * stride
                sdf = cache[_cell(x + t * dx, side), _cell(y + t * dy, side), _cell(z + t * dz, side)]
                if sdf < lowest:
                    lowest, visible = sdf, _exp(sdf / blur)
                close[n], spread[n] = _exp(-abs(sdf) / blur) * visible, visible + hidden
            edges[lookups] = far
            _draw(edges, close, 1, spread, draw_jitter, out[ray])


@njit(error_model="numpy")
def _mean_density(first: float, second: float, first_tail: float, second_tail: float, beta: float) -> float:
    """Between two values of the SDF. A tail is exp(-|value| / beta) / 2."""
    if abs(second - first) > 0.01 * beta:
        return max(((max(-first, 0) - max(-second, 0)) / beta + first_tail - second_tail) / (second - first), 0)
    return (second_tail if second >= 0 else 1 - second_tail) / beta


@cached_njit(parallel=True, error_model="numpy")
def _place_samples(
    edges: np.ndarray, sdf: np.ndarray, jitter: np.ndarray, out: np.ndarray, beta: float, hidden: float
) -> None:
    intervals = edges.shape[1] - 1
    for task in prange(-(-len(edges) // _RAYS_PER_TASK)):
        solid, spread = np.empty(intervals, np.float32), np.empty(intervals, np.float32)
        for ray in range(task * _RAYS_PER_TASK, min((task + 1) * _RAYS_PER_TASK, len(edges))):
            second, optical_depth = sdf[ray, 0], 0.0
            b = _exp(-abs(second) / (beta + beta))  # at 2β; its square is that at β
            for n in range(intervals):
                first, a = second, b
                second = sdf[ray, min(n, intervals - 2)]
                b = _exp(-abs(second) / (beta + beta))
                length, visible = edges[ray, n + 1] - edges[ray, n], _exp(float32(-0.5 * optical_depth))
                optical_depth += _mean_density(first, second, 0.5 * a * a, 0.5 * b * b, beta) * length
                opacity = -np.expm1(float32(-_mean_density(first, second, 0.5 * a, 0.5 * b, beta + beta) * length))
                solid[n], spread[n] = opacity * visible, (visible + hidden) * length
            _draw(edges[ray], solid, 3, spread, jitter[ray, 0], out[ray])


@kernel
def with_expected(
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
