"""What is meshed. N points."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class FusedStart(Protocol):
    cell: float
    surface: Tensor  # (N, 3) points that were measured
    thin: Tensor  # (N, 3) points within thin parts
    planar: Tensor  # (N, 3) points where planes go on unmeasured
    hidden: Tensor  # (N, 3) those that count even if no camera sees them

    def __call__(self, points: Tensor, /) -> tuple[Tensor, Tensor | None]: ...


class Field(NamedTuple):
    """A trained surface in a scene's cube, as functions of points (N, 3) on `device`."""

    distance: Callable[[Tensor], Tensor]
    """Signed distances (N,), positive in free space."""
    shade: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Colours (N, 3) from 0 to 1, for where no photo gives one, and unit normals (N, 3)."""
    device: torch.device
    start: FusedStart | None = None
    """The fused depth that it started from. That sets the mesh's cells, and tells what was only guessed."""
