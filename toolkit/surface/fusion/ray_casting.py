"""The fused surface's depth in each view. It is less noisy than a view's own, and lacks what fusion lost."""

import numpy as np

from toolkit.images.threads import read_ahead
from toolkit.surface.cameras.thumbnails import Thumbnails
from toolkit.surface.fusion.tsdf import BLOCK
from toolkit.surface.fusion.volume import Volume
from toolkit.surface.kernels.caching import cached_njit

_FIRST, _LAST = 0.7, 3.0  # the stretch of a ray that is searched, in units of its own depth


def fused_depths(volume: Volume, views: Thumbnails) -> np.ndarray:
    """(I, H, W) z-depths by sphere tracing; 0 where a view has no depth of its own, or meets no surface."""
    lattice, slots = volume.lattice, volume.slots()

    def trace(image: int) -> np.ndarray:
        camera = (views.centres[image] - lattice.origin) / lattice.cell, views.unprojections[image] / lattice.cell
        return _trace(views.depth[image], *camera, slots, volume.fine, lattice.cell)

    return np.stack(list(read_ahead(trace, range(len(views)))))


@cached_njit(nogil=True, fastmath=True)
def _trace(
    own: np.ndarray, centre: np.ndarray, unprojection: np.ndarray, slots: np.ndarray, fine: np.ndarray, cell: float
) -> np.ndarray:
    """Positions and steps are in cells. A block without fine values counts as free."""
    depth, ray = np.zeros_like(own), np.empty(3)
    for row in range(own.shape[0]):
        for column in range(own.shape[1]):
            for axis in range(3):
                ray[axis] = unprojection[axis, 0] * (column + 0.5) + unprojection[axis, 1] * (row + 0.5)
                ray[axis] += unprojection[axis, 2]
            per_cell = 1 / np.sqrt(ray[0] ** 2 + ray[1] ** 2 + ray[2] ** 2)
            z, before, step = _FIRST * own[row, column], 0.0, 0.0
            while z < _LAST * own[row, column]:
                x, y, w = centre[0] + z * ray[0], centre[1] + z * ray[1], centre[2] + z * ray[2]
                distance = _look_up(slots, fine, x, y, w, cell)
                if distance < 0:
                    depth[row, column] = z + step * distance / (before - distance)
                    break
                before, step = distance, min(max(distance, 0.7), BLOCK / 2) * per_cell
                z += step
    return depth


@cached_njit(nogil=True, fastmath=True, inline="always")
def _look_up(slots: np.ndarray, fine: np.ndarray, x: float, y: float, z: float, cell: float) -> float:
    i, j, k = int(x), int(y), int(z)
    if min(x, y, z) < 0 or i // BLOCK >= slots.shape[0] or j // BLOCK >= slots.shape[1] or k // BLOCK >= slots.shape[2]:
        return BLOCK
    slot, total = slots[i // BLOCK, j // BLOCK, k // BLOCK], 0.0
    if slot < 0:
        return BLOCK
    for a in range(2):
        for b in range(2):
            for c in range(2):
                share = abs(1 - a - (x - i)) * abs(1 - b - (y - j)) * abs(1 - c - (z - k))
                total += share * fine[slot, i % BLOCK + a, j % BLOCK + b, k % BLOCK + c]
    return total / cell
