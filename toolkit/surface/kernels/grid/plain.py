"""The hash grid in plain PyTorch, on any device. N points, L levels, F features per level."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.surface.kernels.grid.layout import HASH_Y, HASH_Z, GridLayout


def encode(points: Tensor, table: Tensor, layout: GridLayout, active_levels: int, jacobian: bool) -> Tensor:
    """Features of (N, 3) points in [-1, 1]³ as (1, L·F, N), or with their x, y, z derivatives as (4, L·F, N).

    A point outside the cube takes the features of the nearest point on it. Inactive levels are zero.
    """
    coordinates = points.T.contiguous()  # with the points on the last axis, every operation below vectorises
    inside = (coordinates.abs() <= 1).to(points.dtype)
    unit = ((coordinates + 1) / 2).nan_to_num(0).clamp(0, 1)
    levels = []
    # Indexing the whole table would make each level's backward pass fill a gradient of that size.
    for level, rows in enumerate(table.split(np.diff(layout.offsets).tolist())[:active_levels]):
        scale = float(layout.scales[level])
        position = unit * scale + 0.5
        cell = position.floor()
        weights, slopes = position - cell, inside * (scale / 2)  # (3, N)
        if layout.smoothstep:
            weights, slopes = weights**2 * (3 - 2 * weights), slopes * 6 * weights * (1 - weights)
        indices = _corner_rows(cell.long(), int(layout.sides[level]), len(rows))
        corners = rows.T.gather(1, indices.view(1, -1).expand(rows.shape[1], -1))
        parts = [corners.view(rows.shape[1], *indices.shape)]  # (F, 2, 2, 2, N), and an axis fewer in each round
        for weight, slope in zip(weights, slopes, strict=True):
            (low, high), *derivatives = (part.unbind(1) for part in parts)
            rise = high - low
            parts = [low.addcmul(rise, weight), *(torch.lerp(a, b, weight) for a, b in derivatives)]
            if jacobian:
                parts.append(rise * slope)
        levels.append(torch.stack(parts))  # (1 or 4, F, N)
    features = torch.cat(levels, 1)
    return F.pad(features, (0, 0, 0, (layout.levels - active_levels) * table.shape[1]))


def _corner_rows(cell: Tensor, side: int, size: int) -> Tensor:
    """(3, N) to (2, 2, 2, N), in a level of `size` rows."""
    x, y, z = torch.stack([cell, cell + 1], 1)
    x, y = x[:, None, None], y[:, None]
    if side:
        return (x + y * side + z * side**2) % size
    return (x & (size - 1)) ^ (y * HASH_Y & (size - 1)) ^ (z * HASH_Z & (size - 1))  # a hashed level has 2^k rows
