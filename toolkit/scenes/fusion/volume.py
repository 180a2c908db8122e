"""Signed distances everywhere in the box: fine near the measured surface, and coarse from there on.

K blocks, N points.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from toolkit.common.numba_cache import cached_njit
from toolkit.images.threads import in_threads, read_ahead
from toolkit.scenes.fusion.planes import Plane, find_planes, flattened
from toolkit.scenes.fusion.tsdf import BLOCK, TRUNCATION, DepthMaps, Lattice, Voxels

_MIN_WEIGHT = 0.1
_THIN_RADIUS = 0.9  # in cells, around each point of a thin part
_THIN_REACH, _SURE_WEIGHT = 3, 3.0  # in cells, and in views
_NEAREST, _STRIDE = 8, 4
_BLOCKS_PER_TASK, _CORNERS_PER_TASK = 256, 8192  # few enough for their arrays to stay in the cache
_SMOOTHING_PASSES, _SMOOTH_WEIGHT = 2, 6.0  # a voxel that so many views saw is smoothed half as much


class Volume(NamedTuple):
    lattice: Lattice
    coarse: np.ndarray  # (X + 1, Y + 1, Z + 1) at the corners of all blocks
    blocks: np.ndarray  # (K, 3) those that have fine values
    fine: np.ndarray  # (K, 9, 9, 9)
    surface: np.ndarray  # (N, 3) points of the surface that was measured, and not filled in
    thin: np.ndarray = np.zeros((0, 3))  # points within the thin parts
    slack: np.ndarray = np.zeros(0)  # (N,) how far off each point of the `surface` may be, in cells
    planar: np.ndarray = np.zeros((0, 3))  # points where walls, floors and table tops go on unmeasured
    hidden: np.ndarray = np.zeros((0, 3))  # those of them that belong in the mesh even if no camera sees them

    def slots(self) -> np.ndarray:
        """(X, Y, Z) each block's index in `fine`, or -1."""
        slots = np.full(self.lattice.blocks, -1, np.int32)
        slots[tuple(self.blocks.T)] = np.arange(len(self.blocks))
        return slots


def build_volume(maps: DepthMaps, with_planes: bool = True, up: np.ndarray | None = None) -> Volume | None:
    """None if the views confirm no surface. Holes are closed by large planes, or the tangent planes around.

    `up` tells which plane is the floor; by default the photos count as upright.
    """
    lattice, size = maps.lattice, BLOCK * maps.lattice.cell
    blocks = np.argwhere(maps.near_surface)
    voxels = maps.fuse(lattice.origin + size * blocks, BLOCK + 1, lattice.cell)
    surface, normals, support = _surfels(lattice, blocks, voxels)
    points, normals = surface[normals.any(1)], normals[normals.any(1)]
    if len(points) < _NEAREST:
        return None

    planes: list[Plane] = []
    flat = len(points)  # where the points of the planes begin
    if with_planes:
        planes, points, normals = find_planes(points, normals, maps, up)
        marked = np.zeros(lattice.blocks, bool)
        for side in (-2, 2):
            lattice.mark(marked, points[flat:] + side * lattice.cell * normals[flat:])
        more = np.argwhere(marked & ~maps.near_surface)
        further = maps.fuse(lattice.origin + size * more, BLOCK + 1, lattice.cell)
        blocks, voxels = np.vstack([blocks, more]), Voxels(*map(np.concatenate, zip(voxels, further, strict=True)))

    coarse, away = _guessed_distances(lattice, points, normals)
    # Far from the surface, the nearest planes change from corner to corner.
    coarse += (away / (2 * size) - 0.5).clip(0, 1) * (ndimage.gaussian_filter(coarse, 1, mode="nearest") - coarse)
    seen, weights = _at_corners(maps, coarse.shape)
    coarse = _merged(seen, weights, coarse, away, lattice.cell).astype(np.float32)

    fine, shares = (np.empty(voxels.distances.shape, np.float32) for _ in range(2))

    def merge(part: slice) -> None:
        between = upsampled(coarse, blocks[part])
        fine[part] = _merged(voxels.distances[part], voxels.weights[part], between, between, float(lattice.cell))
        fine[part] = flattened(fine[part], voxels.weights[part], blocks[part], planes, maps)
        shares[part] = 1 / (1 + voxels.weights[part] / _SMOOTH_WEIGHT)

    list(read_ahead(merge, _parts(len(blocks))))
    hidden = np.vstack([points[:0], *(plane.points(plane.sure & ~plane.measured) for plane in planes)])
    slack = maps.deviation / lattice.cell / np.sqrt(support)
    volume = Volume(lattice, coarse, blocks, fine, surface, slack=slack, planar=points[flat:], hidden=hidden)
    for _ in range(_SMOOTHING_PASSES):
        volume = _smoothed(volume, shares)
    return volume._replace(thin=_thin_cores(volume, voxels.weights > _SURE_WEIGHT))


def _guessed_distances(lattice: Lattice, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """At the blocks' corners, (2, X + 1, Y + 1, Z + 1): the height above the nearest planes, and their distance.

    The box may be mostly empty, so corners that are far from all points are interpolated from a sparser lattice.
    """
    tree, size, shape = KDTree(points), BLOCK * lattice.cell, np.add(lattice.blocks, 1)

    def guess(corners: np.ndarray) -> np.ndarray:
        distances, nearest = tree.query(corners, _NEAREST, eps=0.3)
        heights = np.einsum("nki,nki->nk", corners[:, None] - points[nearest], normals[nearest])  # above each plane
        return np.stack([np.average(heights, 1, 1 / (distances**2 + lattice.cell**2)), distances[:, 0]])

    def guess_all(where: np.ndarray, spacing: float) -> np.ndarray:
        corners = lattice.origin + spacing * np.argwhere(where)
        parts = np.array_split(corners, len(corners) // _CORNERS_PER_TASK + 1)
        return np.hstack(list(in_threads(guess, parts, "closing holes")))

    sparse = np.ones(shape // _STRIDE + 2, bool)
    guesses = guess_all(sparse, _STRIDE * size).reshape(2, *sparse.shape).astype(np.float32)
    for axis, count in enumerate(shape, 1):
        first, share = np.divmod(np.arange(count), _STRIDE)
        low, high = guesses.take(first, axis), guesses.take(first + 1, axis)
        guesses = low + (high - low) * (share / _STRIDE).astype(np.float32).reshape(-1, *[1] * (3 - axis))
    near = guesses[1] < _STRIDE * size
    guesses[:, near] = guess_all(near, size)
    return guesses


def _at_corners(maps: DepthMaps, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The fused distances and weights at the blocks' corners. They go in cubes, which a view can skip at once."""
    cubes, size = -(-np.array(shape) // BLOCK), BLOCK * maps.lattice.cell
    fused = maps.fuse(maps.lattice.origin + BLOCK * size * np.argwhere(np.ones(cubes)), BLOCK, size)[:2]
    whole = (
        values.reshape(*cubes, *[BLOCK] * 3).transpose(0, 3, 1, 4, 2, 5).reshape(BLOCK * cubes) for values in fused
    )
    return [values[tuple(map(slice, shape))] for values in whole]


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
    return volume._replace(coarse=coarse, blocks=blocks, fine=fine, thin=np.concatenate([volume.thin, points]))


def upsampled(coarse: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """(K, 9, 9, 9): the coarse values, interpolated within blocks (K, 3)."""
    corners = np.stack([coarse[tuple((blocks + corner).T)] for corner in np.ndindex(2, 2, 2)], 1)
    shares = np.linspace([1, 0], [0, 1], BLOCK + 1, dtype=np.float32)
    return (corners @ np.einsum("ia,jb,kc->abcijk", shares, shares, shares).reshape(8, -1)).reshape(
        -1, *(BLOCK + 1,) * 3
    )


def _smoothed(volume: Volume, shares: np.ndarray) -> Volume:
    """Each voxel moves by its share of the way to a binomial blur, which leaves a plane where it is."""
    fine, slots = volume.fine, np.pad(volume.slots(), 1, constant_values=-1)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        before, after = (slots[tuple((volume.blocks + 1 + side * step).T)] for side in (-1, 1))
        shape = len(fine), (BLOCK + 1) ** axis, BLOCK + 1, -1
        fine = _smoothed_along(fine.reshape(shape), shares.reshape(shape), before, after)
    return volume._replace(fine=fine.reshape(shares.shape))


@cached_njit(nogil=True)
def _smoothed_along(values: np.ndarray, shares: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Along axis 2 of (K, _, 9, _). `before` and `after` (K,) are the adjacent blocks, or -1, where a face stays."""
    smooth = np.empty(values.shape, np.float32)
    for block in range(len(values)):
        for i in range(values.shape[1]):
            for j in range(BLOCK + 1):
                low, below = (block, j - 1) if j > 0 else (before[block], BLOCK - 1)
                high, above = (block, j + 1) if j < BLOCK else (after[block], 1)
                for k in range(values.shape[3]):
                    value = values[block, i, j, k]
                    if low >= 0 and high >= 0:
                        bend = (values[high, i, above, k] - value) - (value - values[low, i, below, k])
                        value += shares[block, i, j, k] * np.float32(0.25) * bend
                    smooth[block, i, j, k] = value
    return smooth


def _thin_cores(volume: Volume, sure: np.ndarray) -> np.ndarray:
    """(N, 3) solid voxels among the `sure` ones that have free space on both sides, along two axes."""
    lattice, slots = volume.lattice, volume.slots()

    def free(voxels: np.ndarray) -> np.ndarray:
        voxels = voxels.clip(0, BLOCK * np.array(lattice.blocks)[:, None] - 1)  # (3, N)
        blocks = voxels // BLOCK
        slot = slots[*blocks]
        return np.where(slot < 0, volume.coarse[*blocks], volume.fine[slot, *(voxels - BLOCK * blocks)]) > 0

    def cores(part: slice) -> np.ndarray:
        shallow = sure[part] & (volume.fine[part] < 0) & (volume.fine[part] > -1.5 * lattice.cell)
        block, *within = _where(shallow[:, :-1, :-1, :-1])
        voxels = BLOCK * volume.blocks[part].T.take(block, 1) + within
        steps = _THIN_REACH * np.eye(3, dtype=int)[..., None]
        return voxels.T[np.sum([free(voxels - step) & free(voxels + step) for step in steps], 0) >= 2]

    return lattice.origin + lattice.cell * np.concatenate(list(read_ahead(cores, _parts(len(volume.blocks)))))


def _merged(seen: np.ndarray, weights: np.ndarray, guess: np.ndarray, away: np.ndarray, cell: float) -> np.ndarray:
    """The fused distance where views saw the voxel, rising to `away` where that was truncated. Elsewhere the guess."""
    truncated = (2 * seen / (TRUNCATION * cell) - 1).clip(0, 1)
    seen = seen + truncated * (away - seen).clip(min=0)
    return guess + (weights / _MIN_WEIGHT).clip(max=1) * (seen - guess)


def _surfels(lattice: Lattice, blocks: np.ndarray, voxels: Voxels) -> tuple[np.ndarray, ...]:
    """Positions, unit normals (N, 3) and weights (N,) of the zero crossings, averaged over cubes of half a block.

    A normal is 0 where the cube's surface is far from flat.
    """

    def crossings(part: slice) -> np.ndarray:
        """(7, N) positions in cells, unit normals and weights."""
        distances, known, found = voxels.distances[part], voxels.weights[part] > _MIN_WEIGHT, []
        solid, inner = distances < 0, np.s_[:, :-1, :-1, :-1]
        for step in np.eye(3, dtype=int)[..., None]:
            further = (slice(None), *(slice(by, BLOCK + by) for by in step[:, 0]))
            block, *within = _where(known[inner] & known[further] & (solid[inner] != solid[further]))
            here, there = (block, *within), (block, *(within + step))
            shares = distances[here] / (distances[here] - distances[there])
            normals = (voxels.normals[part][here] + voxels.normals[part][there]).T.copy()
            normals /= np.linalg.norm(normals, axis=0).clip(min=1e-12)
            positions = BLOCK * blocks[part].T.take(block, 1) + within + shares * step
            found.append(np.vstack([positions, normals, voxels.weights[part][here]]))
        return np.hstack(found)

    found = np.hstack([np.zeros((7, 0)), *read_ahead(crossings, _parts(len(blocks)))])
    keys = np.ravel_multi_index(tuple(found[:3].astype(int) // (BLOCK // 2)), 2 * np.array(lattice.blocks) + 1)
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    means = np.column_stack([np.bincount(group, values) for values in found]) / counts[:, None]
    lengths = np.linalg.norm(means[:, 3:6], axis=1)
    normals = means[:, 3:6] / lengths.clip(min=0.5)[:, None] * (lengths > 0.5)[:, None]
    return lattice.origin + lattice.cell * means[counts >= 4, :3], normals[counts >= 4], means[counts >= 4, 6]


def _parts(count: int, size: int = _BLOCKS_PER_TASK) -> list[slice]:
    return [slice(first, first + size) for first in range(0, count, size)]


def _where(mask: np.ndarray) -> tuple[np.ndarray, ...]:
    """`np.nonzero`, which is slow in more than one dimension."""
    return np.unravel_index(np.flatnonzero(mask), mask.shape)
