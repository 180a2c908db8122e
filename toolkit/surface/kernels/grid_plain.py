"""The hash grid in plain PyTorch, on any device. N points, L levels, F features per level."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.surface.kernels.grid_layout import HASH_Y, HASH_Z, GridLayout


def encode(points: Tensor, table: Tensor, layout: GridLayout, active_levels: int, jacobian: bool) -> Tensor:
    """Features of (N, 3) points in [-1, 1]³ as (1, L·F, N), or with their x, y, z derivatives as (4, L·F, N).

    A point outside the cube takes the features of the nearest point on it. Inactive levels are zero.
    """
    inside = points.abs() <= 1
    unit = ((points + 1) / 2).nan_to_num(0).clamp(0, 1)
    sign = torch.arange(2, device=points.device) * 2 - 1
    levels = []
    # Indexing the whole table would make each level's backward pass fill a gradient of that size.
    for level, rows in enumerate(table.tensor_split(layout.offsets[1:-1].tolist())[:active_levels]):
        scale = float(layout.scales[level])
        position = unit * scale + 0.5
        cell = position.floor()
        fraction = position - cell
        slope = inside.to(points.dtype) * (scale / 2)
        if layout.smoothstep:
            fraction, slope = fraction**2 * (3 - 2 * fraction), slope * 6 * fraction * (1 - fraction)
        blends = torch.stack([1 - fraction, fraction], -1).unbind(1)  # per axis: (N, 2)
        weights = [_corner_products(*blends)]
        if jacobian:
            x, y, z = blends
            dx, dy, dz = (slope[..., None] * sign).unbind(1)
            weights += [_corner_products(dx, y, z), _corner_products(x, dy, z), _corner_products(x, y, dz)]
        corners = rows.index_select(0, _corner_rows(cell.long(), layout, level).flatten())
        corners = corners.view(len(points), 8, table.shape[1])
        levels.append((torch.stack(weights)[..., None] * corners).sum(2))  # (1 or 4, N, F)
    return F.pad(torch.cat(levels, -1), (0, (layout.levels - active_levels) * table.shape[1])).mT


def _corner_products(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1)  # (N, 8)


def _corner_rows(cell: Tensor, layout: GridLayout, level: int) -> Tensor:
    x, y, z = torch.stack([cell, cell + 1], -1).unbind(1)
    x, y, z = x[:, :, None, None], y[:, None, :, None], z[:, None, None, :]
    side, size = int(layout.sides[level]), int(layout.offsets[level + 1] - layout.offsets[level])
    # A hashed level has 2^k rows, so the remainder also does the wrapping of 32-bit arithmetic.
    index = x + y * side + z * side**2 if side else x ^ (y * HASH_Y) ^ (z * HASH_Z)
    return index % size
