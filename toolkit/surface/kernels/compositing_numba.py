"""`density.compositing_weights` and `density.composite`, fused for a CPU. N rays, S samples, C channels.

They run on one thread: starting a second would take about as long as they do.
"""

from typing import Any

import numpy as np
import torch
from numba import float32
from torch import Tensor
from torch.autograd.function import once_differentiable

from toolkit.surface.kernels.caching import cached_njit

_MAX_OPAQUE, _DIMMEST = float32(1 - 1e-7), float32(np.exp(-40))


def _per_ray(values: Tensor, axes: int = 1) -> np.ndarray:
    return values.detach().contiguous().view(-1, *values.shape[values.ndim - axes :]).numpy()


class Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, alpha: Tensor) -> Tensor:
        transmittance = torch.from_numpy(_transmittance(_per_ray(alpha))).view(alpha.shape)
        ctx.save_for_backward(alpha, transmittance)
        return alpha * transmittance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return torch.from_numpy(_by_alpha(*map(_per_ray, (*ctx.saved_tensors, upstream)))).view(upstream.shape)


class Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(weights, values)
        out = values.new_empty(*weights.shape[:-1], values.shape[-1])
        _composite(_per_ray(weights), _per_ray(values, 2), _per_ray(out))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        weights, values = ctx.saved_tensors
        by_weight, by_value = _by_inputs(_per_ray(weights), _per_ray(values, 2), _per_ray(upstream))
        return torch.from_numpy(by_weight).view(weights.shape), torch.from_numpy(by_value).view(values.shape)


@cached_njit()
def _transmittance(alpha: np.ndarray) -> np.ndarray:
    """Tᵢ = Π_{j<i} (1 − αⱼ)."""
    transmittance = np.empty_like(alpha)
    for ray in range(len(alpha)):
        left = float32(1)
        for sample in range(alpha.shape[1]):
            transmittance[ray, sample] = left
            left = max(left * (float32(1) - min(alpha[ray, sample], _MAX_OPAQUE)), _DIMMEST)
    return transmittance


@cached_njit()
def _by_alpha(alpha: np.ndarray, transmittance: np.ndarray, upstream: np.ndarray) -> np.ndarray:
    gradient = np.empty_like(alpha)
    for ray in range(len(alpha)):
        behind = float32(0)  # the later samples' contribution, per unit of transmittance
        for sample in range(alpha.shape[1] - 1, -1, -1):
            opacity, own = alpha[ray, sample], upstream[ray, sample]
            gradient[ray, sample] = transmittance[ray, sample] * (own - behind if opacity <= _MAX_OPAQUE else own)
            behind += opacity * (own - behind)
    return gradient


@cached_njit()
def _composite(weights: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for ray in range(len(values)):
        for channel in range(values.shape[2]):
            total = float32(0)
            for sample in range(values.shape[1]):
                total += weights[ray, sample] * values[ray, sample, channel]
            out[ray, channel] = total


@cached_njit()
def _by_inputs(weights: np.ndarray, values: np.ndarray, upstream: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    by_weight, by_value = np.empty_like(weights), np.empty_like(values)
    for ray in range(len(values)):
        for sample in range(values.shape[1]):
            total = float32(0)
            for channel in range(values.shape[2]):
                total += upstream[ray, channel] * values[ray, sample, channel]
                by_value[ray, sample, channel] = upstream[ray, channel] * weights[ray, sample]
            by_weight[ray, sample] = total
    return by_weight, by_value
