"""The fused surface's depth in each view. It is less noisy than a view's own, and lacks what fusion lost."""

import numpy as np

from toolkit.common.numba_cache import cached_njit
from toolkit.images.threads import in_threads
from toolkit.scenes.fusion.tsdf import BLOCK
from toolkit.scenes.fusion.volume import Volume
from toolkit.scenes.thumbnails import Thumbnails

_FIRST, _LAST = 0.7, 3.0  # the stretch of a ray that is searched, in units of its own depth


def fused_depths(volume: Volume, views: Thumbnails) -> np.ndarray:
    """(I, H, W) z-depths by sphere tracing; 0 where a view has no depth of its own, or meets no surface."""
    lattice, slots = volume.lattice, volume.slots()

    def trace(image: int) -> np.ndarray:
        camera = (views.centres[image] - lattice.origin) / lattice.cell, views.unprojections[image] / lattice.cell
        # Stereo may put the horizon at any distance, and a search around that would not end.
        reach = np.linalg.norm(np.abs(camera[0]) + BLOCK * np.array(lattice.blocks)) * lattice.cell / _FIRST
        return _trace(views.depth[image] * (views.depth[image] < reach), *camera, slots, volume.fine, lattice.cell)

    return np.stack(list(in_threads(trace, range(len(views)), "casting rays")))


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _trace(
    own: np.ndarray, centre: np.ndarray, unprojection: np.ndarray, slots: np.ndarray, fine: np.ndarray, cell: float
) -> np.ndarray:
    """Positions and steps are in cells. A block without fine values counts as free.

    A row's rays take turns. A step must wait for the last on its own ray, but can overlap with those of other rays.
    """
    height, width = own.shape
    depth, rays, active = np.zeros((height, width), np.float32), np.empty((width, 4)), np.empty(width, np.uint32)
    along, before, steps = np.empty(width), np.empty(width), np.empty(width)
    for row in range(height):
        count = 0
        for column in range(width):
            for axis in range(3):
                rays[column, axis] = unprojection[axis, 0] * (column + 0.5) + unprojection[axis, 1] * (row + 0.5)
                rays[column, axis] += unprojection[axis, 2]
            rays[column, 3] = 1 / np.sqrt(rays[column, 0] ** 2 + rays[column, 1] ** 2 + rays[column, 2] ** 2)
            along[column], before[column], steps[column], active[count] = _FIRST * own[row, column], 0.0, 0.0, column
            count += own[row, column] > 0
        while count:
            remaining = 0
            for index in range(count):
                ray = active[index]
                z = along[ray]
                x, y, w = centre[0] + z * rays[ray, 0], centre[1] + z * rays[ray, 1], centre[2] + z * rays[ray, 2]
                distance = _look_up(slots, fine, x, y, w, cell)
                if distance < 0:
                    depth[row, ray] = z + steps[ray] * distance / (before[ray] - distance)
                    continue
                before[ray], steps[ray] = distance, min(max(distance, 0.7), BLOCK / 2) * rays[ray, 3]
                along[ray], active[np.uint32(remaining)] = z + steps[ray], ray
                remaining += along[ray] < _LAST * own[row, ray]
            count = remaining
    return depth


@cached_njit(nogil=True, fastmath=True, error_model="numpy", forceinline=True)
def _look_up(slots: np.ndarray, fine: np.ndarray, x: float, y: float, z: float, cell: float) -> float:
    if min(x, y, z) < 0 or x >= BLOCK * slots.shape[0] or y >= BLOCK * slots.shape[1] or z >= BLOCK * slots.shape[2]:
        return BLOCK
    i, j, k = np.uint32(x), np.uint32(y), np.uint32(z)  # unsigned, so that Numba need not test for negative indices
    slot = slots[i // BLOCK, j // BLOCK, k // BLOCK]
    if slot < 0:
        return BLOCK
    x, y, z, i, j, k, total = x - i, y - j, z - k, i % BLOCK, j % BLOCK, k % BLOCK, 0.0
    for a in range(2):
        for b in range(2):
            low, high = fine[slot, i + a, j + b, k], fine[slot, i + a, j + b, k + 1]
            total += (x if a else 1 - x) * (y if b else 1 - y) * (low + z * (high - low))
    return total / cell
