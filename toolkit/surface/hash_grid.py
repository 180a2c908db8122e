"""A multi-resolution hash grid (Müller et al. 2022) whose levels can be switched on one by one."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from toolkit.surface.kernels import grid_numba, grid_plain
from toolkit.surface.kernels.grid_layout import FEATURES_PER_LEVEL, level_growth, make_layout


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
        self.layout = make_layout(levels, coarsest, finest, log2_rows, interpolation == "smoothstep")
        table = torch.empty(int(self.layout.offsets[-1]), FEATURES_PER_LEVEL).uniform_(-1e-4, 1e-4)
        self.table = nn.Parameter(table) if levels else nn.Buffer(table, persistent=False)
        self.width = levels * FEATURES_PER_LEVEL
        self.growth = level_growth(levels, coarsest, finest)
        self._coarsest, self._finest, self._fused = coarsest, finest, kernels == "fused"
        self.active_levels = self.annealed_level = levels

    def set_progress(self, step: int, steps_per_level: float, initial_levels: int) -> None:
        """Activate the levels that are due after `step` steps; all of them if `steps_per_level` is 0."""
        levels = self.layout.levels
        self.annealed_level = min(max(int(step / steps_per_level), 1), levels) if steps_per_level else levels
        self.active_levels = min(max(self.annealed_level, initial_levels), levels)

    @property
    def epsilon(self) -> float:
        """The step of finite differences: a quarter of a cell of the annealed level."""
        resolution = math.floor(self._coarsest * self.growth ** (self.annealed_level - 1)) + 1
        return 2 / (4 * (min(resolution, self._finest) if self.width else self._finest))

    @property
    def backend(self) -> Literal["numba", "plain"]:
        fits = self.table.device.type == "cpu" and self.table.dtype == torch.float32
        return "numba" if self._fused and fits and grid_numba.usable_in_this_process() else "plain"

    def describe_backend(self) -> str:
        if self._fused and self.backend == "plain":
            return f"plain PyTorch, as no fused kernel can run here on {self.table.device.type}"
        return self.backend

    def forward(self, points: Tensor, jacobian: bool = False) -> Tensor:
        """(N, 3) points to (1, width, N) features, or to (4, width, N) with their x, y, z derivatives."""
        if not self.width:
            return points.new_zeros(4 if jacobian else 1, 0, len(points))
        # Only the plain version passes gradients on to the points.
        fused = self.backend == "numba" and not points.requires_grad
        encode = grid_numba.encode if fused else grid_plain.encode
        return encode(points, self.table, self.layout, self.active_levels, jacobian)
