"""A multi-resolution hash grid (Müller et al. 2022) whose levels can be switched on one by one."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from toolkit.surface.kernels import grid_fused, grid_plain, self_check
from toolkit.surface.kernels.grid_layout import FEATURES_PER_LEVEL, level_growth, make_layout
from toolkit.surface.kernels.threads import numba_can_take


class HashGrid(nn.Module):
    """Two features per level for points in [-1, 1]³, coarse levels first. With no levels it gives no features."""

    def __init__(
        self,
        levels: int,
        coarsest: int,
        finest: int,
        log2_rows: int,
        interpolation: Literal["linear", "smoothstep"] = "smoothstep",
        kernels: Literal["fused", "plain"] = "fused",
    ) -> None:
        super().__init__()
        self._shape = [levels, coarsest, finest, log2_rows, int(interpolation == "smoothstep")]
        self.layout = make_layout(*self._shape)
        table = torch.empty(int(self.layout.offsets[-1]), FEATURES_PER_LEVEL).uniform_(-1e-4, 1e-4)
        self.table = nn.Parameter(table) if levels else nn.Buffer(table, persistent=False)
        self.width = levels * FEATURES_PER_LEVEL
        self.growth = level_growth(levels, coarsest, finest)
        self._coarsest, self._finest, self._fused = coarsest, finest, kernels == "fused"
        self.accumulates_in_place = False  # whether a backward pass may add straight to an existing `table.grad`
        self.set_progress(0, 0, levels)

    def set_progress(self, step: int, steps_per_level: float, initial_levels: int) -> None:
        """Activate the levels that are due after `step` steps; all of them if `steps_per_level` is 0."""
        levels = self.layout.levels
        self.annealed_level = min(max(int(step / steps_per_level), 1), levels) if steps_per_level else levels
        self.active_levels = min(max(self.annealed_level, initial_levels), levels)
        resolution = math.floor(self._coarsest * self.growth ** (self.annealed_level - 1)) + 1
        # The step of finite differences: a quarter of a cell of the annealed level.
        self.epsilon = torch.tensor(2 / (4 * (min(resolution, self._finest) if levels else self._finest)))

    @property
    def active_levels(self) -> int:
        return int(self._active)

    @active_levels.setter
    def active_levels(self, count: int) -> None:
        if not min(1, self.layout.levels) <= count <= self.layout.levels:  # the kernels check no index
            raise ValueError(f"{count} of {self.layout.levels} levels cannot be active.")
        self._active = torch.tensor(count, device="cpu")

    @property
    def active_rows(self) -> int:
        """The table's first rows, which the active levels own."""
        return int(self.layout.offsets[self.active_levels])

    @property
    def backend(self) -> Literal["numba", "triton", "plain"]:
        if self._fused and numba_can_take(self.table):
            return "numba"
        fits = self._fused and self.table.is_cuda and self.table.dtype == torch.float32
        return "triton" if fits and _triton_works(self.table.device, self.layout.smoothstep) else "plain"

    def describe_backend(self) -> str:
        if self._fused and self.backend == "plain":
            return f"plain PyTorch, as no fused kernel can run here on {self.table.device.type}"
        return self.backend

    def forward(self, points: Tensor, jacobian: bool = False) -> Tensor:
        """(N, 3) points to (1, width, N) features, or to (4, width, N) with their x, y, z derivatives.

        The fused kernels pass gradients on to the points from the features, but not from those derivatives.
        """
        if points.ndim != 2 or points.shape[1] != 3:  # the kernels check no index
            raise ValueError(f"A hash grid takes points of shape (N, 3), not {tuple(points.shape)}.")
        if not self.width:
            return points.new_zeros(4 if jacobian else 1, 0, len(points))
        if self.backend == "plain":
            return self._plain(points, jacobian)
        fixed, moving = points.detach().float(), points.requires_grad and torch.is_grad_enabled()
        out = grid_fused.encode(
            fixed, self.table, self._active, self._shape, jacobian or moving, self.accumulates_in_place
        )
        if not moving:
            return out
        features, derivatives = out.split([1, 3])
        features = features + (derivatives * (points - fixed).T[:, None]).sum(0)  # adds 0, and the points' gradient
        return torch.cat([features, derivatives]) if jacobian else features

    @torch.compiler.disable  # its loop over the active levels would be compiled anew for each count
    def _plain(self, points: Tensor, jacobian: bool) -> Tensor:
        return grid_plain.encode(points, self.table, self.layout, self.active_levels, jacobian)


@torch.compiler.assume_constant_result
def _triton_works(device: torch.device, smoothstep: bool) -> bool:
    return self_check.triton_works(device, smoothstep, torch.are_deterministic_algorithms_enabled())
