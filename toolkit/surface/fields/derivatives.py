"""Finite differences of a scalar field, with four taps on a tetrahedron or six on the axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def finite_differences(
    field: Callable[[Tensor], Tensor], points: Tensor, values: Tensor, epsilon: Tensor | float, taps: int = 4
) -> tuple[Tensor, Tensor]:
    """The gradient (..., 3) and the Laplacian (...) at `points`, where the field has `values`."""
    axes = torch.eye(3, dtype=points.dtype, device=points.device)  # made there, as a CUDA graph takes no host copy
    directions = torch.cat([axes, -axes] if taps == 6 else [2 * axes - 1, torch.ones_like(axes[:1])])
    directions = directions if taps == 6 else directions / math.sqrt(3)
    rises = field(points[..., None, :] + epsilon * directions) - values[..., None]  # (..., taps)
    # Both stencils are unit vectors with a zero sum and a mean outer product of I/3.
    return 3 / epsilon * (rises[..., None] * directions).mean(-2), 6 / epsilon**2 * rises.mean(-1)
