"""Truncated signed distances (Curless and Levoy 1996) in blocks of voxels around the measured surface.

I images, K blocks. A block holds both of its faces, so that it can be interpolated alone.
"""

from typing import NamedTuple

import numpy as np

from toolkit.common.numba_cache import cached_njit
from toolkit.images.threads import in_threads
from toolkit.scenes.depth_maps import normals_from_depth
from toolkit.scenes.thumbnails import Thumbnails

BLOCK = 8  # cells per side
TRUNCATION = 3.0  # in cells, at least
_TRUNCATED_DEVIATIONS = 4.0
_EDGE_WEIGHT = 0.2
_BLOCKS_PER_TASK = 256


class Lattice(NamedTuple):
    origin: np.ndarray  # (3,)
    cell: float
    blocks: tuple[int, ...]  # along each axis

    @classmethod
    def over(cls, box: np.ndarray, cell: float) -> "Lattice":
        return cls(
            box[0].astype(float), cell, tuple(np.ceil(np.ptp(box, axis=0) / (BLOCK * cell)).astype(int).tolist())
        )

    def mark(self, marked: np.ndarray, points: np.ndarray) -> None:
        """Set the blocks that hold points (N, 3)."""
        blocks = np.floor((points - self.origin) / (BLOCK * self.cell)).astype(int)
        marked[tuple(blocks.T.compress(((blocks >= 0) & (blocks < self.blocks)).all(1), 1))] = True


class Voxels(NamedTuple):
    """All are (K, side, side, side, ...)."""

    distances: np.ndarray
    weights: np.ndarray  # about the number of views that saw the voxel well
    normals: np.ndarray  # not of unit length


class DepthMaps:
    """`noise` is the depth's standard deviation as a share of it. The truncation widens to cover that.

    `blur` is `normals_from_depth`'s.
    """

    def __init__(self, views: Thumbnails, lattice: Lattice, noise: float, blur: float | None = None) -> None:
        self.views, self.lattice, self._reach, self._blur = views, lattice, _TRUNCATED_DEVIATIONS * noise, blur
        self._normals = np.zeros((*views.depth.shape, 3), np.int8)  # in world axes
        self._cosines, self._weights = np.ones_like(views.depth), np.zeros_like(views.depth)
        self.near_surface = np.zeros(lattice.blocks, bool)
        list(in_threads(self._prepare, range(len(views)), "preparing depth"))
        self._farthest = views.depth.max((1, 2))
        sampled = views.depth[:, ::8, ::8][views.weights[:, ::8, ::8] > 0]
        self.typical_depth = float(np.median(sampled)) if len(sampled) else 1.0
        self.deviation = noise * self.typical_depth  # of a typical measurement

    def _prepare(self, image: int) -> None:
        """Fills in the image's maps, and marks all blocks that its surface needs."""
        views, rotation = self.views, self.views.poses[image, :3, :3].astype(np.float32)
        depth = views.depth[image] * (views.weights[image] > 0)
        normals, smooth = normals_from_depth(depth, views.intrinsics[image], self._blur)
        normals = np.einsum("ij,jhw->ihw", rotation, np.moveaxis(normals, -1, 0).copy())  # (3, H, W), world axes
        rows, columns = (np.arange(side, dtype=np.float32) + 0.5 for side in depth.shape)
        by_column, by_row, constant = views.unprojections[image].T.astype(np.float32)[..., None, None]
        rays = by_column * columns + (by_row * rows[:, None] + constant)
        lengths = np.sqrt((rays * rays).sum(0))
        cosines = -(normals * rays).sum(0) / lengths
        normals = (np.where(smooth, normals, -rays / lengths) * 127).astype(np.int8)
        np.stack(list(normals), -1, out=self._normals[image])
        # A depth difference times this is the distance to the tangent plane.
        self._cosines[image] = np.where(smooth, cosines.clip(min=0.2), 1) * lengths
        # Pixels at an edge may float between two surfaces.
        self._weights[image] = views.weights[image] * np.where(smooth, (2 * cosines).clip(0.05, 1), _EDGE_WEIGHT)
        chosen = self._weights[image, ::2, ::2] > 0.05
        points = rays[:, ::2, ::2] * depth[::2, ::2] + views.centres[image, :, None, None]
        offsets = normals[:, ::2, ::2] * (2 * self.lattice.cell / 127)
        for moved in (points + offsets, points - offsets):
            self.lattice.mark(self.near_surface, moved.reshape(3, -1).compress(chosen.ravel(), 1).T)

    def fuse(self, firsts: np.ndarray, side: int, spacing: float) -> Voxels:
        """For cubes of side³ voxels `spacing` apart, which start at `firsts` (K, 3)."""
        firsts = np.ascontiguousarray(firsts)
        sums, views = np.zeros((len(firsts), 5, side**3), np.float32), self.views
        offsets = np.indices((side,) * 3).reshape(3, -1) * spacing
        maps = views.depth, self._weights, self._cosines, self._normals
        cameras = views.projections, views.sizes, self._farthest
        limits = TRUNCATION * self.lattice.cell, self._reach, self.typical_depth

        def integrate(first: int) -> None:
            part = slice(first, first + _BLOCKS_PER_TASK)
            _integrate(firsts[part], offsets, *maps, *cameras, *limits, sums[part])
            sums[part, 0] /= sums[part, 1].clip(min=1e-12)

        list(in_threads(integrate, range(0, len(firsts), _BLOCKS_PER_TASK), "fusing"))
        cubes = sums.reshape(len(firsts), 5, side, side, side)
        return Voxels(cubes[:, 0], cubes[:, 1], np.moveaxis(cubes[:, 2:], 1, -1))


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _integrate(
    firsts: np.ndarray,
    offsets: np.ndarray,
    depth: np.ndarray,
    weights: np.ndarray,
    cosines: np.ndarray,
    normals: np.ndarray,
    projections: np.ndarray,
    sizes: np.ndarray,
    farthest: np.ndarray,
    min_truncation: float,
    reach: float,
    typical_depth: float,
    sums: np.ndarray,
) -> None:
    """Add each view's weighted distance, weight and weighted normal to `sums` (K, 5, V) of V voxels.

    `offsets` (3, V) lead from a cube's first voxel to the others. Projecting and weighing have loops of their own,
    which vectorise, as the look-ups between them do not.
    """
    count, start = offsets.shape[1], np.empty(3)
    rows, columns, z = np.empty(count, np.uint32), np.empty(count, np.uint32), np.empty(count, np.float32)
    seen = np.empty((6, count), np.float32)  # each voxel's pixel: its depth, weight, cosine and normal
    for block in range(len(firsts)):
        for image in range(len(depth)):
            matrix, height, width = projections[image], sizes[image, 0], sizes[image, 1]
            for row in range(3):
                start[row] = matrix[row, 3]
                for axis in range(3):
                    start[row] += matrix[row, axis] * firsts[block, axis]
            if _out_of_view(matrix, start, offsets[0, -1], height, width, 1.2 * farthest[image] + min_truncation):
                continue
            _find_pixels(matrix, start, offsets, height, width, rows, columns, z)
            for n in range(count):
                i, j = rows[n], columns[n]
                seen[0, n], seen[1, n], seen[2, n] = depth[image, i, j], weights[image, i, j], cosines[image, i, j]
                for axis in range(3):
                    seen[3 + axis, n] = normals[image, i, j, axis]
            _add_view(z, seen, np.float32(min_truncation), np.float32(reach), np.float32(typical_depth), sums[block])


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _find_pixels(
    matrix: np.ndarray,
    start: np.ndarray,
    offsets: np.ndarray,
    height: int,
    width: int,
    rows: np.ndarray,
    columns: np.ndarray,
    depths: np.ndarray,
) -> None:
    """Fill the last three (V,), with zeros for a voxel that is out of view."""
    x0, xa, xb, xc = start[0], matrix[0, 0], matrix[0, 1], matrix[0, 2]
    y0, ya, yb, yc = start[1], matrix[1, 0], matrix[1, 1], matrix[1, 2]
    z0, za, zb, zc = start[2], matrix[2, 0], matrix[2, 1], matrix[2, 2]
    for n in range(len(depths)):
        a, b, c = offsets[0, n], offsets[1, n], offsets[2, n]
        z = z0 + za * a + zb * b + zc * c
        x, y = (x0 + xa * a + xb * b + xc * c) / max(z, 1e-6), (y0 + ya * a + yb * b + yc * c) / max(z, 1e-6)
        inside = (z > 1e-6) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
        rows[n], columns[n] = np.int32(y if inside else 0.0), np.int32(x if inside else 0.0)
        depths[n] = z if inside else 0.0


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _add_view(
    z: np.ndarray, seen: np.ndarray, min_truncation: float, reach: float, typical_depth: float, sums: np.ndarray
) -> None:
    zero, one, two, four = np.float32(0), np.float32(1), np.float32(2), np.float32(4)  # literals would be doubles
    for n in range(len(z)):
        measured, weight = max(seen[0, n], np.float32(1e-9)), seen[1, n]
        truncation, distance = max(min_truncation, reach * measured), (measured - z[n]) * seen[2, n]
        counts = (z[n] > zero) & (distance >= -truncation) & (measured - z[n] >= -two * truncation)
        # Far depth is noisier, and what lies behind a surface is less and less sure to be solid.
        nearness = typical_depth / measured
        weight *= min(nearness * nearness, four) * min(two + two * distance / truncation, one)
        weight = weight if counts else zero
        sums[0, n] += weight * min(distance, truncation)
        sums[1, n] += weight
        seen[1, n] = weight if distance < truncation else zero  # that of the normal
    for axis in range(3):
        for n in range(len(z)):
            sums[2 + axis, n] += seen[1, n] * seen[3 + axis, n]


@cached_njit(nogil=True, fastmath=True)
def _out_of_view(matrix: np.ndarray, start: np.ndarray, size: float, height: int, width: int, far: float) -> bool:
    """Whether a cube lies wholly beyond one plane of the frustum. `start` is its first corner, projected."""
    for a, b, c, offset in ((1, 0, 0, 0.0), (0, 1, 0, 0.0), (-1, 0, width, 0.0), (0, -1, height, 0.0), (0, 0, -1, far)):
        highest = a * start[0] + b * start[1] + c * start[2] + offset
        for axis in range(3):
            highest += size * max(a * matrix[0, axis] + b * matrix[1, axis] + c * matrix[2, axis], 0.0)
        if highest < 0:
            return True
    return False
