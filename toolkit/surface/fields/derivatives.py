"""Finite differences of a scalar field, with four taps on a tetrahedron or six on the axes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_DIRECTIONS = {
    4: [[c / math.sqrt(3) for c in corner] for corner in ((1, -1, -1), (-1, -1, 1), (-1, 1, -1), (1, 1, 1))],
    6: [[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]],
}


def finite_differences(
    field: Callable[[Tensor], Tensor], points: Tensor, values: Tensor, epsilon: Tensor | float, taps: int = 4
) -> tuple[Tensor, Tensor]:
    """The gradient (..., 3) and the Laplacian (...) at `points`, where the field has `values`."""
    directions = torch.tensor(_DIRECTIONS[taps], dtype=points.dtype).to(points.device, non_blocking=True)
    rises = field(points[..., None, :] + epsilon * directions) - values[..., None]  # (..., taps)
    # Both stencils are unit vectors with a zero sum and a mean outer product of I/3.
    return 3 / epsilon * (rises[..., None] * directions).mean(-2), 6 / epsilon**2 * rises.mean(-1)
