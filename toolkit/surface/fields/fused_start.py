"""An SDF that starts as fused depth: fixed distances on a sparse lattice, plus a learned residual. N points."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.scenes.fusion.tsdf import BLOCK, Lattice
from toolkit.scenes.fusion.volume import Volume
from toolkit.surface.fields.hash_grid import HashGrid
from toolkit.surface.fields.sdf import SignedDistanceField
from toolkit.surface.kernels.dispatch import as_array, kernel_fits, needs_gradient, step_kernels

_POINTS = "surface", "thin", "slack", "planar", "hidden"  # as in a `Volume`


class DistanceLattice(nn.Module):
    """Trilinear look-ups in a `Volume`. It is saved with the model, so that a trained run needs no fusion."""

    variable_length = ("values", "poses", *_POINTS)  # they take the length of what is loaded

    def __init__(self, lattice: Lattice) -> None:
        super().__init__()
        self.cell, self._block = lattice.cell, BLOCK * lattice.cell
        self._frame = np.array([lattice.origin, lattice.blocks, [lattice.cell] * 3], np.float32)
        self.filled = False
        coarse = np.add(lattice.blocks, 1)
        strides = np.array([[coarse[1] * coarse[2], coarse[2], 1], [(BLOCK + 1) ** 2, BLOCK + 1, 1]])
        self._origin = nn.Buffer(torch.tensor(lattice.origin, dtype=torch.float32), persistent=False)
        self._ends = nn.Buffer(torch.tensor(lattice.blocks) * (1 - 1e-6), persistent=False)
        self._strides = nn.Buffer(torch.tensor(strides[0]), persistent=False)
        self._fine_strides = nn.Buffer(torch.tensor(strides[1]), persistent=False)
        self._corners = nn.Buffer(torch.tensor(np.array(list(np.ndindex(2, 2, 2))) @ strides.T), persistent=False)
        self.values: Tensor = nn.Buffer(torch.zeros(int(coarse.prod()), dtype=torch.float16))  # in cells; coarse first
        self.firsts: Tensor = nn.Buffer(torch.zeros(int(coarse.prod()), dtype=torch.int32))  # of fine values, or 0
        self.surface: Tensor = nn.Buffer(torch.zeros(0, 3))
        self.thin: Tensor = nn.Buffer(torch.zeros(0, 3))
        self.slack: Tensor = nn.Buffer(torch.zeros(0))
        self.planar: Tensor = nn.Buffer(torch.zeros(0, 3))
        self.hidden: Tensor = nn.Buffer(torch.zeros(0, 3))
        self.poses: Tensor = nn.Buffer(torch.zeros(0, 4, 4))  # those of the training frames, as the depth was fused
        self.placement = nn.Buffer(torch.tensor([*lattice.origin, lattice.cell], dtype=torch.float32))
        self.register_state_dict_post_hook(_fill_empties)
        self.register_load_state_dict_pre_hook(DistanceLattice._resize_for)

    def fill(self, volume: Volume, poses: np.ndarray) -> None:
        firsts, device = np.zeros(volume.coarse.shape, np.int32), self.values.device
        firsts[tuple(volume.blocks.T)] = volume.coarse.size + (BLOCK + 1) ** 3 * np.arange(len(volume.blocks))
        values = np.concatenate([volume.coarse.ravel(), volume.fine.ravel()]) / self.cell
        self.values = torch.tensor(values, dtype=torch.float16, device=device)
        self.firsts = torch.tensor(firsts.ravel(), device=device)
        for name, array in ({name: getattr(volume, name) for name in _POINTS} | {"poses": poses}).items():
            setattr(self, name, torch.tensor(array, dtype=torch.float32, device=device))
        self.filled = len(volume.surface) > 0

    def _resize_for(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        theirs = state.get(prefix + "placement") if prefix + "firsts" in state else None
        if theirs is None or not torch.allclose(theirs.cpu(), self.placement.cpu(), rtol=1e-3):
            state.update(self.state_dict(prefix=prefix))  # another scene's distances would mean nothing here
        for name in self.variable_length:
            if (key := prefix + name) not in state or state[key].isposinf().all():
                state[key] = getattr(self, name)[:0]
            setattr(self, name, getattr(self, name).new_empty(state[key].shape))
        self.filled = len(self.surface) > 0

    def forward(self, points: Tensor, gradient: bool = False) -> tuple[Tensor, Tensor | None]:
        """(N, 3) to distances (N,) and their gradients (N, 3). The points come last throughout, which vectorises."""
        if kernel_fits(points) and kernel_fits(self.values, dtype=torch.float16) and not needs_gradient(points):
            return self._by_kernel(points, gradient)  # on a CPU; delete this branch to run the rest
        place = (points.T.contiguous().nan_to_num(0) - self._origin[:, None]) / self._block
        place = torch.minimum(place.clamp(min=0), self._ends[:, None])
        block = place.detach().floor()
        index = (block.long() * self._strides[:, None]).sum(0)
        first = self.firsts.index_select(0, index)
        fine = first > 0
        zoom = torch.where(fine, BLOCK, 1.0)
        place = (place - block) * zoom
        cell = place.detach().floor()
        index = torch.where(fine, first + (cell.long() * self._fine_strides[:, None]).sum(0), index)
        corners = index + torch.where(fine, self._corners[:, 1:], self._corners[:, :1])  # (8, N)
        parts = [self.values.index_select(0, corners.flatten()).view(2, 2, 2, -1).float()]
        for share in place - cell:
            (low, high), *slopes = parts
            parts = [torch.lerp(low, high, share), *(torch.lerp(a, b, share) for a, b in slopes)]
            parts += [high - low] * gradient
        return self.cell * parts[0], (torch.stack(parts[1:], 1) * (zoom / BLOCK)[:, None] if gradient else None)

    def _by_kernel(self, points: Tensor, gradient: bool) -> tuple[Tensor, Tensor | None]:
        count = points.shape[0]
        distances, gradients = np.empty(count, np.float32), np.empty((count * gradient, 3), np.float32)
        lattice = as_array(self.values).view(np.uint16), as_array(self.firsts), self._frame, BLOCK
        step_kernels("lattice").look_up(as_array(points.view(count, 3).T), *lattice, distances, gradients)
        return torch.from_numpy(distances), torch.from_numpy(gradients) if gradient else None


def _fill_empties(lattice: DistanceLattice, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """One row of infinities stands for none. Accelerate takes empty tensors for a shared one, and drops them."""
    for key in (prefix + name for name in lattice.variable_length):
        if not len(state[key]):
            state[key] = state[key].new_full((1, *state[key].shape[1:]), math.inf)


class FusedField(SignedDistanceField):
    """f = start + a few cells · network, once it has a start. Without one, it is the plain field and its sphere."""

    start: DistanceLattice

    def __init__(self, lattice: Lattice, grid: HashGrid, **options: Any) -> None:
        super().__init__(grid, **options)
        self.start = DistanceLattice(lattice)

    @property
    def cell(self) -> float:  # type: ignore[override]
        start = self.start
        return start.cell if start.filled else math.inf

    def start_from(self, volume: Volume, poses: np.ndarray) -> None:
        """The network's output becomes 0, so the first surface is fusion's."""
        self.start.fill(volume, poses)
        nn.init.zeros_(self.to_sdf.weight)
        nn.init.zeros_(self.to_sdf.bias)
