"""Signed distances everywhere in the box: fine near the measured surface, and coarse from there on.

K blocks, N points.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from toolkit.surface.fusion.tsdf import BLOCK, TRUNCATION, DepthMaps, Lattice, Voxels

_MIN_WEIGHT = 0.1
_THIN_RADIUS = 0.9  # in cells, around each point of a thin part
_THIN_REACH, _SURE_WEIGHT = 3, 3.0  # in cells, and in views
_NEAREST = 8
_SMOOTHING_PASSES, _SMOOTH_WEIGHT = 2, 6.0  # a voxel that so many views saw is smoothed half as much


class Volume(NamedTuple):
    lattice: Lattice
    coarse: np.ndarray  # (X + 1, Y + 1, Z + 1) at the corners of all blocks
    blocks: np.ndarray  # (K, 3) those that have fine values
    fine: np.ndarray  # (K, 9, 9, 9)
    surface: np.ndarray  # (N, 3) points of the surface that was measured, and not filled in
    thin: np.ndarray = np.zeros((0, 3))  # points within the thin parts

    def slots(self) -> np.ndarray:
        """(X, Y, Z) each block's index in `fine`, or -1."""
        slots = np.full(self.lattice.blocks, -1, np.int32)
        slots[tuple(self.blocks.T)] = np.arange(len(self.blocks))
        return slots


def build_volume(maps: DepthMaps) -> Volume | None:
    """None if the views confirm no surface. Holes are closed by the tangent planes around them."""
    lattice, size = maps.lattice, BLOCK * maps.lattice.cell
    blocks = np.argwhere(maps.near_surface)
    voxels = maps.fuse(lattice.origin + size * blocks, BLOCK + 1, lattice.cell)
    surface, normals = _surfels(lattice, blocks, voxels)
    points, normals = surface[normals.any(1)], normals[normals.any(1)]
    if len(points) < _NEAREST:
        return None

    shape = np.add(lattice.blocks, 1)
    corners = lattice.origin + size * np.argwhere(np.ones(shape))
    distances, nearest = KDTree(points).query(corners, _NEAREST, eps=0.3)
    heights = ((corners[:, None] - points[nearest]) * normals[nearest]).sum(-1)  # above each tangent plane
    coarse = np.average(heights, 1, 1 / (distances**2 + lattice.cell**2)).reshape(shape)
    # Far from the surface, the nearest planes change from corner to corner.
    away = distances[:, 0].reshape(shape)
    coarse += (away / (2 * size) - 0.5).clip(0, 1) * (ndimage.gaussian_filter(coarse, 1, mode="nearest") - coarse)
    seen, weights, _ = (values.reshape(*shape, -1)[..., 0] for values in maps.fuse(corners, 1, size))
    coarse = _merged(seen, weights, coarse, away, lattice.cell).astype(np.float32)

    between = upsampled(coarse, blocks)
    fine = _merged(voxels.distances, voxels.weights, between, between, lattice.cell)
    volume = Volume(lattice, coarse, blocks, fine.astype(np.float32), surface)
    shares = (1 / (1 + voxels.weights / _SMOOTH_WEIGHT)).astype(np.float32)
    for _ in range(_SMOOTHING_PASSES):
        volume = _smoothed(volume, shares)
    return volume._replace(thin=_thin_cores(volume, voxels.weights > _SURE_WEIGHT))


def with_thin_parts(volume: Volume, points: np.ndarray) -> Volume:
    """The union with small spheres around points (N, 3)."""
    if not len(points):
        return volume
    lattice, tree, size = volume.lattice, KDTree(points), BLOCK * volume.lattice.cell
    marked = np.zeros(lattice.blocks, bool)
    for corner in np.ndindex(2, 2, 2):
        lattice.mark(marked, points + TRUNCATION * lattice.cell * (2 * np.array(corner) - 1))
    corners = lattice.origin + size * np.argwhere(np.ones_like(volume.coarse))
    radius = _THIN_RADIUS * lattice.cell
    away = tree.query(corners, eps=0.1, distance_upper_bound=max(volume.coarse.max(), size))[0] - radius
    coarse = np.minimum(volume.coarse, away.reshape(volume.coarse.shape)).astype(np.float32)

    near = marked.copy()
    marked[tuple(volume.blocks.T)] = False
    blocks = np.concatenate([volume.blocks, np.argwhere(marked)])
    fine = np.concatenate([volume.fine, upsampled(volume.coarse, np.argwhere(marked))])
    chosen = near[tuple(blocks.T)]
    offsets = lattice.cell * np.argwhere(np.ones((BLOCK + 1,) * 3))
    away = tree.query(lattice.origin + size * blocks[chosen, None] + offsets, eps=0.1)[0] - radius
    fine[chosen] = np.minimum(fine[chosen], away.reshape(-1, *fine.shape[1:]))
    return Volume(lattice, coarse, blocks, fine, volume.surface, np.concatenate([volume.thin, points]))


def upsampled(coarse: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """(K, 9, 9, 9): the coarse values, interpolated within blocks (K, 3)."""
    corners = np.stack([coarse[tuple((blocks + corner).T)] for corner in np.ndindex(2, 2, 2)], 1)
    shares = np.linspace([1, 0], [0, 1], BLOCK + 1, dtype=np.float32)
    return (corners @ np.einsum("ia,jb,kc->abcijk", shares, shares, shares).reshape(8, -1)).reshape(
        -1, *(BLOCK + 1,) * 3
    )


def _smoothed(volume: Volume, shares: np.ndarray) -> Volume:
    """Each voxel moves by its share of the way to a binomial blur, which leaves a plane where it is."""
    fine, slots = volume.fine.copy(), np.pad(volume.slots(), 1, constant_values=-1)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        values, moving = (np.moveaxis(array, axis + 1, 1) for array in (fine, shares))
        before, after = (slots[tuple((volume.blocks + 1 + side * step).T)] for side in (-1, 1))
        first = np.where(before[:, None, None] < 0, 2 * values[:, 0] - values[:, 1], values[before, -2])
        last = np.where(after[:, None, None] < 0, 2 * values[:, -1] - values[:, -2], values[after, 1])
        values += moving / 4 * np.diff(values, 2, 1, first[:, None], last[:, None])
    return volume._replace(fine=fine)


def _thin_cores(volume: Volume, sure: np.ndarray) -> np.ndarray:
    """(N, 3) solid voxels among the `sure` ones that have free space on both sides, along two axes."""
    lattice, slots = volume.lattice, volume.slots()
    found = np.argwhere((sure & (volume.fine < 0) & (volume.fine > -1.5 * lattice.cell))[:, :-1, :-1, :-1])
    voxels = BLOCK * volume.blocks[found[:, 0]] + found[:, 1:]

    def free(voxels: np.ndarray) -> np.ndarray:
        blocks, within = np.divmod(voxels.clip(0, BLOCK * np.array(lattice.blocks) - 1), BLOCK)
        slot = slots[*blocks.T]
        return np.where(slot < 0, volume.coarse[*blocks.T], volume.fine[slot, *within.T]) > 0

    open_axes = np.sum([free(voxels - step) & free(voxels + step) for step in _THIN_REACH * np.eye(3, dtype=int)], 0)
    return lattice.origin + lattice.cell * voxels[open_axes >= 2]


def _merged(seen: np.ndarray, weights: np.ndarray, guess: np.ndarray, away: np.ndarray, cell: float) -> np.ndarray:
    """The fused distance where views saw the voxel, rising to `away` where that was truncated. Elsewhere the guess."""
    truncated = (2 * seen / (TRUNCATION * cell) - 1).clip(0, 1)
    seen = seen + truncated * (away - seen).clip(min=0)
    return guess + (weights / _MIN_WEIGHT).clip(max=1) * (seen - guess)


def _surfels(lattice: Lattice, blocks: np.ndarray, voxels: Voxels) -> tuple[np.ndarray, np.ndarray]:
    """Positions and unit normals (N, 3) of the zero crossings, averaged over cubes of half a block's side.

    A normal is 0 where the cube's surface is far from flat.
    """
    positions, normals = [], []
    distances, known, inner = voxels.distances, voxels.weights > _MIN_WEIGHT, np.s_[:, :-1, :-1, :-1]
    for step in np.eye(3, dtype=int):
        further = (slice(None), *(slice(by, BLOCK + by) for by in step))
        crossing = known[inner] & known[further] & ((distances[inner] < 0) != (distances[further] < 0))
        here, there, where = distances[inner][crossing], distances[further][crossing], np.argwhere(crossing)
        positions.append(BLOCK * blocks[where[:, 0]] + where[:, 1:] + (here / (here - there))[:, None] * step)
        normals.append(voxels.normals[inner][crossing] + voxels.normals[further][crossing])
    cells, directions = np.concatenate(positions), np.concatenate(normals)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(min=1e-12)
    keys = np.ravel_multi_index(tuple((cells // (BLOCK // 2)).astype(int).T), 2 * np.array(lattice.blocks) + 1)
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    means = (
        np.column_stack([np.bincount(group, values) for values in np.hstack([cells, directions]).T]) / counts[:, None]
    )
    lengths = np.linalg.norm(means[:, 3:], axis=1)
    normals = means[:, 3:] / lengths.clip(min=0.5)[:, None] * (lengths > 0.5)[:, None]
    return lattice.origin + lattice.cell * means[counts >= 4, :3], normals[counts >= 4]
