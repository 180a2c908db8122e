"""Truncated signed distances (Curless and Levoy 1996) in blocks of voxels around the measured surface.

I images, K blocks. A block holds both of its faces, so that it can be interpolated alone.
"""

from typing import NamedTuple

import numpy as np

from toolkit.images.threads import read_ahead
from toolkit.surface.cameras.thumbnails import Thumbnails
from toolkit.surface.kernels.caching import cached_njit
from toolkit.surface.scenes.depth_maps import normals_from_depth, pixel_directions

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
        marked[tuple(blocks[((blocks >= 0) & (blocks < self.blocks)).all(1)].T)] = True


class Voxels(NamedTuple):
    """All are (K, side, side, side, ...)."""

    distances: np.ndarray
    weights: np.ndarray  # about the number of views that saw the voxel well
    normals: np.ndarray  # not of unit length


class DepthMaps:
    """`noise` is the depth's standard deviation as a share of it. The truncation widens to cover that."""

    def __init__(self, views: Thumbnails, lattice: Lattice, noise: float) -> None:
        self.views, self.lattice, self._reach = views, lattice, _TRUNCATED_DEVIATIONS * noise
        self._normals = np.zeros((*views.depth.shape, 3), np.int8)  # in world axes
        self._cosines, self._weights = np.ones_like(views.depth), np.zeros_like(views.depth)
        self.near_surface = np.zeros(lattice.blocks, bool)
        for points in read_ahead(self._prepare, range(len(views))):
            lattice.mark(self.near_surface, points)
        self._farthest = views.depth.max((1, 2))
        sampled = views.depth[:, ::8, ::8][views.weights[:, ::8, ::8] > 0]
        self._typical_depth = float(np.median(sampled)) if len(sampled) else 1.0

    def _prepare(self, image: int) -> np.ndarray:
        """Fills in the image's maps. Returns points in all blocks that its surface needs."""
        views, rotation = self.views, self.views.poses[image, :3, :3]
        depth = views.depth[image] * (views.weights[image] > 0)
        normals, smooth = normals_from_depth(depth, views.intrinsics[image])
        rays = pixel_directions(views.intrinsics[image], depth.shape)
        lengths = np.linalg.norm(rays, axis=-1)
        cosines = -(normals * rays).sum(-1) / lengths
        self._normals[image] = np.where(smooth[..., None], normals, -rays / lengths[..., None]) @ rotation.T * 127
        # A depth difference times this is the distance to the tangent plane.
        self._cosines[image] = np.where(smooth, cosines.clip(min=0.2), 1) * lengths
        # Pixels at an edge may float between two surfaces.
        self._weights[image] = views.weights[image] * np.where(smooth, (2 * cosines).clip(0.05, 1), _EDGE_WEIGHT)
        chosen = self._weights[image, ::2, ::2] > 0.05
        points = (rays[::2, ::2] * depth[::2, ::2, None])[chosen] @ rotation.T + views.centres[image]
        offsets = self._normals[image, ::2, ::2][chosen] / 127 * 2 * self.lattice.cell
        return np.concatenate([points + offsets, points - offsets])

    def fuse(self, firsts: np.ndarray, side: int, spacing: float) -> Voxels:
        """For cubes of side³ voxels `spacing` apart, which start at `firsts` (K, 3)."""
        sums, views = np.zeros((len(firsts), side, side, side, 5), np.float32), self.views
        maps = views.depth, self._weights, self._cosines, self._normals
        cameras = views.projections, views.sizes, self._farthest
        limits = TRUNCATION * self.lattice.cell, self._reach, self._typical_depth

        def integrate(first: int) -> None:
            part = slice(first, first + _BLOCKS_PER_TASK)
            _integrate(firsts[part], spacing, *maps, *cameras, *limits, sums[part])

        list(read_ahead(integrate, range(0, len(firsts), _BLOCKS_PER_TASK)))
        return Voxels(sums[..., 0] / sums[..., 1].clip(min=1e-12), sums[..., 1], sums[..., 2:])


@cached_njit(nogil=True, fastmath=True)
def _integrate(
    firsts: np.ndarray,
    spacing: float,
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
    """Add each view's weighted distance, weight and weighted normal to `sums` (K, side, side, side, 5)."""
    side = sums.shape[1]
    start = np.empty(3)
    for block in range(len(firsts)):
        for image in range(len(depth)):
            matrix, height, width = projections[image], sizes[image, 0], sizes[image, 1]
            for row in range(3):
                start[row] = matrix[row, 3]
                for axis in range(3):
                    start[row] += matrix[row, axis] * firsts[block, axis]
            if _out_of_view(matrix, start, (side - 1) * spacing, height, width, 1.2 * farthest[image] + min_truncation):
                continue
            for i in range(side):
                for j in range(side):
                    for k in range(side):
                        z = start[2] + spacing * (matrix[2, 0] * i + matrix[2, 1] * j + matrix[2, 2] * k)
                        x = start[0] + spacing * (matrix[0, 0] * i + matrix[0, 1] * j + matrix[0, 2] * k)
                        y = start[1] + spacing * (matrix[1, 0] * i + matrix[1, 1] * j + matrix[1, 2] * k)
                        if not (z > 1e-6 and 0 <= x < width * z and 0 <= y < height * z):
                            continue
                        row, column = min(int(y / z), height - 1), min(int(x / z), width - 1)
                        measured, weight = depth[image, row, column], weights[image, row, column]
                        truncation = max(min_truncation, reach * measured)
                        distance = (measured - z) * cosines[image, row, column]
                        if weight <= 0 or distance < -truncation or measured - z < -2 * truncation:
                            continue
                        # Far depth is noisier, and what lies behind a surface is less and less sure to be solid.
                        weight *= min((typical_depth / measured) ** 2, 4.0) * min(2 + 2 * distance / truncation, 1.0)
                        voxel = sums[block, i, j, k]
                        voxel[0] += weight * min(distance, truncation)
                        voxel[1] += weight
                        if distance < truncation:
                            for axis in range(3):
                                voxel[2 + axis] += weight * normals[image, row, column, axis]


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
