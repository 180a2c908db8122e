"""Fixed encodings of positions and directions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.surface.kernels.fusing import fused


def frequency_encoding(x: Tensor, octaves: int) -> Tensor:
    """(..., C) to (..., 2·C·octaves): for each j, sin(2ʲx) and then cos(2ʲx)."""
    angles = x[..., None, :] * _frequencies(x, octaves)[:, None]
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)


def frequency_gradient(encoding: Tensor, upstream: Tensor) -> Tensor:
    """Carry a gradient with respect to `frequency_encoding`'s result back to x."""
    sin, cos = encoding.unflatten(-1, (-1, 2, 3)).unbind(-2)
    by_sin, by_cos = upstream.unflatten(-1, (-1, 2, 3)).unbind(-2)
    return ((by_sin * cos - by_cos * sin) * _frequencies(sin, sin.shape[-2])[:, None]).sum(-2)


def _frequencies(like: Tensor, octaves: int) -> Tensor:
    return 2 ** torch.arange(octaves, device=like.device, dtype=like.dtype)


def spherical_harmonics(directions: Tensor, degree: int) -> Tensor:
    """Unit vectors (..., 3) to (..., (degree + 1)²): real, orthonormal, with Condon–Shortley signs."""
    x, y, z = directions.unbind(-1)
    values = {}
    real, imaginary = torch.ones_like(x), torch.zeros_like(x)  # (x + iy)^m
    for m in range(degree + 1):
        # Associated Legendre polynomials, less the factor sin^m θ that (x + iy)^m brings.
        previous: Tensor | float = 0.0
        legendre: Tensor | float = (-1) ** m * math.prod(range(1, 2 * m, 2))
        for n in range(m, degree + 1):
            norm = math.sqrt((2 * n + 1) / (4 * math.pi) / math.prod(range(n - m + 1, n + m + 1)))
            scaled = legendre * (norm * math.sqrt(2) if m else norm)
            values[n * n + n + m] = scaled * real
            if m:
                values[n * n + n - m] = scaled * imaginary
            if n < degree:
                previous, legendre = legendre, ((2 * n + 1) * z * legendre - (n + m) * previous) / (n + 1 - m)
        real, imaginary = real * x - imaginary * y, real * y + imaginary * x
    return torch.stack([values[index] for index in range(len(values))], -1)


@fused("encodings.cubic_harmonics", "3 -> 16")
def cubic_harmonics(directions: Tensor) -> Tensor:
    return spherical_harmonics(directions, 3)


@fused("encodings.with_four_octaves", "3 -> 27")
def with_four_octaves(directions: Tensor) -> Tensor:
    return torch.cat([directions, frequency_encoding(directions, 4)], -1)


@fused("rendering.unit", "3, - -> 3", gradients=1)
def unit(vectors: Tensor, eps: float = 1e-12) -> Tensor:
    """v / max(‖v‖, eps) along the last axis."""
    return F.normalize(vectors, dim=-1, eps=eps)
