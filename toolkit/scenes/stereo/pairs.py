"""Which views each view is matched with, and the geometry between them. I images, K neighbours, N points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from toolkit.images.threads import in_threads
from toolkit.scenes.thumbnails import Thumbnails

_CANDIDATES, _FEW_POINTS, _POINTS = 48, 24, 200
_ALIKE = 4.0  # in degrees: views that are closer than this to a chosen one add little


class Pairs(NamedTuple):
    neighbours: np.ndarray  # (I, K), the best first
    transfers: np.ndarray  # (I, K, 3, 4) from (x, y, 1, inverse depth) to their homogeneous pixels
    steps: np.ndarray  # (I,) the change of inverse depth that moves a point by a pixel in the best neighbours
    nearest: np.ndarray  # (I,) the largest inverse depth that is searched


def choose_neighbours(views: Thumbnails, points: Sequence[np.ndarray], count: int, angle: float) -> np.ndarray:
    """(I, K): views that see much of each image's `points` (N, 3) from about `angle` degrees away, on all its sides."""

    def worth(image: int, others: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Of each of these views to each point, (K, N); and its directions to them, (K, 3, N)."""
        own = points[image][:: len(points[image]) // most + 1].T
        x, y, z = np.moveaxis(views.projections[others, :, :3] @ own + views.projections[others, :, 3:], 1, 0)
        inside = (z > 0) & (x >= 0) & (y >= 0) & (x < views.sizes[others, 1:] * z) & (y < views.sizes[others, :1] * z)
        rays = own - views.centres[np.append(others, image), :, None]
        lengths = np.linalg.norm(rays, axis=1).clip(min=1e-12)
        rays /= lengths[:, None]
        ratios, zooms = _degrees(rays[:-1], rays[-1]) / angle, lengths[:-1] / lengths[-1]
        by_angle = np.where(ratios < 1, ratios**2, 1 / (1 + ((ratios - 1) / 1.8) ** 2) ** 2)
        return inside * by_angle * np.minimum(zooms, 1 / zooms) ** 2, rays[:-1]

    def choose(image: int) -> np.ndarray:
        others = np.delete(np.arange(len(views)), image)
        others = others[np.argsort(-worth(image, others, _FEW_POINTS)[0].sum(1), kind="stable")[:_CANDIDATES]]
        (worths, rays), covered = worth(image, others, _POINTS), 1.0
        chosen: list[int] = []
        for _ in range(min(count, len(others))):
            scores = (worths / covered).sum(1)
            scores[chosen] = -1
            chosen.append(best := int(scores.argmax()))
            covered = covered + worths[best]
            worths = worths * (1 - 0.5 * np.exp(-((_degrees(rays, rays[best]) / _ALIKE) ** 2)))
        return others[chosen]

    return np.stack(list(in_threads(choose, range(len(views)), "pairing views")))


def pair_up(views: Thumbnails, neighbours: np.ndarray, points: Sequence[np.ndarray]) -> Pairs:
    to_world = np.zeros((len(views), 4, 4))  # from (x, y, 1, inverse depth) to a homogeneous point
    to_world[:, :3, :3], to_world[:, :, 3] = views.unprojections, views.poses[:, :, 3]
    transfers = views.projections[neighbours] @ to_world[:, None]
    inverse = (1 / ((own - pose[:3, 3]) @ pose[:3, 2]) for own, pose in zip(points, views.poses, strict=True))
    typical, nearest = np.array([np.quantile(values, [0.5, 0.99]) for values in inverse]).T
    middles = np.column_stack([views.sizes[:, ::-1] / 2, np.ones(len(views)), typical])
    there, slopes = np.einsum("ikab,ib->ika", transfers[:, :4], middles), transfers[:, :4, :, 3]
    depths = there[..., 2:].clip(min=0.3)  # over the view's own
    speeds = np.linalg.norm((slopes[..., :2] - there[..., :2] / depths * slopes[..., 2:]) / depths, axis=-1).mean(1)
    steps = 1 / np.maximum(speeds, 1 / typical)
    return Pairs(neighbours, transfers.astype(np.float32), steps.astype(np.float32), 1.5 * nearest)


def points_in_view(views: Thumbnails, points: np.ndarray) -> list[np.ndarray]:
    """Of points (N, 3), those that each image has in view, hidden or not."""
    points = points[:: len(points) // 20_000 + 1]
    found = [points[views.project(np.array([image]), points)[2]] for image in range(len(views))]
    return _completed(views, found)


def points_of_depth(views: Thumbnails, depth: np.ndarray) -> list[np.ndarray]:
    """A few hundred of the points of each z-depth map (I, H, W)."""
    found = []
    for image, own in enumerate(depth):
        known = np.flatnonzero(own)
        known = known[np.random.default_rng(0).integers(len(known), size=400)] if len(known) > 400 else known
        pixels = np.column_stack(np.unravel_index(known, own.shape)[::-1]) + 0.5
        found.append(views.centres[image] + own.ravel()[known, None] * views.directions(np.array([image]), pixels))
    return _completed(views, found)


def points_at(views: Thumbnails, image: int, depth: float) -> np.ndarray:
    """Points all over a view, from half of this z-depth to twice it."""
    shares = np.random.default_rng(0).random((100, 3))
    directions = views.directions(np.array([image]), shares[:, :2] * views.sizes[image, ::-1])
    return views.centres[image] + depth * 2 ** (2 * shares[:, 2:] - 1) * directions


def _completed(views: Thumbnails, points: list[np.ndarray]) -> list[np.ndarray]:
    """A view with too few points is taken to see as far as the others do."""
    depths = np.concatenate([(own - pose[:3, 3]) @ pose[:3, 2] for own, pose in zip(points, views.poses, strict=True)])
    typical = float(np.median(depths)) if len(depths) else 1.0
    return [own if len(own) >= 20 else points_at(views, image, typical) for image, own in enumerate(points)]


def _degrees(rays: np.ndarray, ray: np.ndarray) -> np.ndarray:
    return np.degrees(np.arccos(np.einsum("kan,an->kn", rays, ray).clip(-1, 1)))
