"""Triangulation and bundle adjustment. Each point has one unknown: its log depth along its corner's ray.

I images, N corners, M matches.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from toolkit.surface.cameras.thumbnails import Thumbnails
from toolkit.surface.priors.matching import Corners, Matches

# How far a tracker's poses may be off, in radians and in shares of the typical depth. This prior is what keeps the
# result in the input's frame.
_POSE_SPREAD = 0.003
_DEPTH_DAMPING = 1 / 0.1**2
_MIN_MATCHES = 2


class Anchors(NamedTuple):
    """Positions whose z-depth is known."""

    images: np.ndarray  # (N,)
    pixels: np.ndarray  # (N, 2)
    depths: np.ndarray  # (N,)
    spreads: np.ndarray  # (N,) the standard deviation of the log depth


class Triangulation(NamedTuple):
    anchors: Anchors  # each point, in every image that shows it
    poses: np.ndarray  # (I, 4, 4)
    error: float  # the median reprojection error, in pixels


def triangulate(
    views: Thumbnails, corners: Corners, depths: np.ndarray, matches: Matches, given_poses: np.ndarray | None = None
) -> Triangulation:
    """Gauss-Newton from `depths` (N,), with a Cauchy loss. With `given_poses`, the poses move too, but stay near."""
    point, source, target = matches.corners, corners.images[matches.corners], matches.images
    depths, count = depths.copy(), len(depths)
    stiffness = np.tile(np.repeat([1, 1 / np.median(depths[point])], 3) / _POSE_SPREAD, len(views)) ** 2
    for tolerance in (4, 3, 2, 1.5, 1, 1, 0.7, 0.7, None):
        rays = depths[point, None] * views.directions(source, corners.pixels[point])  # (M, 3)
        pixels, z, _ = views.project(target, views.centres[source] + rays)
        residuals, matrices = pixels - matches.pixels, views.projections[target, :, :3]
        by_point = (matrices[:, :2] - pixels[..., None] * matrices[:, 2:]) / z.clip(min=1e-6)[:, None, None]
        by_depth, errors = np.einsum("mij,mj->mi", by_point, rays), np.linalg.norm(residuals, axis=1)
        if tolerance is None:
            break
        weights = (z > 1e-6) / (1 + (errors / tolerance) ** 2)
        curvature = np.bincount(point, weights * (by_depth**2).sum(1), count) + _DEPTH_DAMPING
        gradient = np.bincount(point, weights * (by_depth * residuals).sum(1), count)
        if given_poses is not None:
            # A camera turns about its centre in world axes, and shifts. The point moves with its own camera.
            seen_along = views.centres[source] + rays - views.centres[target]
            parts = np.cross(rays[:, None], by_point), by_point, -np.cross(seen_along[:, None], by_point), -by_point
            by_poses = np.concatenate(parts, -1) * np.sqrt(weights)[:, None, None]  # (M, 2, 12)
            columns = (6 * np.column_stack([source, target])[..., None] + np.arange(6)).reshape(-1, 12)
            jacobian = sparse_rows(by_poses.reshape(-1, 12), columns.repeat(2, 0), 6 * len(views))
            scaled = (by_depth * np.sqrt(weights)[:, None]).reshape(-1, 1)
            coupling = jacobian.T @ sparse_rows(scaled, point.repeat(2)[:, None], count)  # (6I, N)
            eliminated = coupling @ sparse.diags_array(1 / curvature)  # the Schur complement removes the depths
            matrix = jacobian.T @ jacobian - eliminated @ coupling.T + sparse.diags_array(stiffness)
            pull = jacobian.T @ (residuals * np.sqrt(weights)[:, None]).ravel() - eliminated @ gradient
            step = -spsolve(matrix.tocsc(), pull + stiffness * _offsets(views.poses, given_poses).ravel())
            views = replace(views, poses=_moved(views.poses, step.reshape(-1, 6)))
            gradient += coupling.T @ step
        depths *= np.exp((-gradient / curvature).clip(-0.3, 0.3))

    error = float(np.median(errors))
    inlier = (errors < max(3 * error, 0.5)) & (z > 1e-6)
    sure = np.bincount(point, inlier, count) >= np.maximum(
        min(_MIN_MATCHES, len(views) - 1), np.bincount(point, None, count) / 2
    )
    spreads = max(error, 0.2) / np.sqrt(np.bincount(point, inlier * (by_depth**2).sum(1), count).clip(min=1e-9))
    own = Anchors(corners.images, corners.pixels, depths, spreads)
    return Triangulation(Anchors(*(values[sure & (spreads < 0.1)] for values in own)), views.poses, error)


def carried_over(given: np.ndarray, adjusted: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Further poses (N, 4, 4), each moved as the two nearest of the `given` were. A tracker's errors change slowly."""
    spread = max(np.sqrt(given[:, :3, 3].var(0).sum()), 1e-6)
    places, other_places = (np.hstack([poses[:, :3, 3] / spread, poses[:, :3, 2]]) for poses in (given, others))
    distances, nearest = KDTree(places).query(other_places, [1, min(2, len(given))])
    weights = 1 / (distances + 1e-9)
    steps = (_offsets(adjusted, given)[nearest] * weights[..., None]).sum(1) / weights.sum(1, keepdims=True)
    return _moved(others, steps)


def sparse_rows(values: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    """The matrix whose rows have `values` (rows, K) in `columns` (rows, K)."""
    starts = np.arange(0, values.size + 1, values.shape[1])
    return sparse.csr_array((values.ravel(), columns.ravel(), starts), (len(values), width))


def _offsets(poses: np.ndarray, origins: np.ndarray) -> np.ndarray:
    turns = Rotation.from_matrix(poses[:, :3, :3] @ origins[:, :3, :3].transpose(0, 2, 1)).as_rotvec()
    return np.hstack([turns, poses[:, :3, 3] - origins[:, :3, 3]])


def _moved(poses: np.ndarray, steps: np.ndarray) -> np.ndarray:
    moved = poses.copy()
    moved[:, :3, :3] = Rotation.from_rotvec(steps[:, :3]).as_matrix() @ poses[:, :3, :3]
    moved[:, :3, 3] += steps[:, 3:]
    return moved
