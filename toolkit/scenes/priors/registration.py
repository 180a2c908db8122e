"""Poses that fit a sensor's depth better than its tracker's do. I images.

A phone's tracker and its LiDAR can differ in scale by several percent. Opposite views then put a chair's leg in two
places, and each carves the other's away.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from toolkit.scenes.poses import carried_over
from toolkit.scenes.priors import matching
from toolkit.scenes.priors.bundle_adjustment import triangulate
from toolkit.scenes.priors.gaps import measure_gaps
from toolkit.scenes.priors.warps import Warps
from toolkit.scenes.thumbnails import Thumbnails, at, overlapping_views

_NEIGHBOURS, _CORNERS, _RADIUS = 8, 150, 8
_MIN_GAIN = 0.05  # of the mean gap between depth maps
_LARGEST_GAP = 0.02  # as a share of the depth; beyond it, two views show different surfaces


class Registration(NamedTuple):
    poses: np.ndarray  # (I, 4, 4)
    depth_factor: float
    mismatch: float  # the sensor's depth over that which the given poses triangulate
    given_gap: float
    gap: float

    def applied(self, views: Thumbnails) -> Thumbnails:
        return replace(views, poses=self.poses, depth=views.depth * np.float32(self.depth_factor))

    def describe(self) -> str:
        scaled = "cameras' path" if self.depth_factor == 1 else "depth"
        return (
            f"The sensor's depth is {self.mismatch:.3f} times what the poses imply. Adjusting the poses and scaling "
            f"the {scaled} took the gaps between views from {self.given_gap:.2%} to {self.gap:.2%}."
        )


def register_sensor(views: Thumbnails, photos: int) -> Registration | None:
    """By bundle adjustment on the first `photos` views. None unless the depth maps then agree better.

    They do not where the colour camera's intrinsics or timing are not the sensor's.
    """
    seen = views.take(slice(photos))
    grey = matching.grey_images(seen, 0.7)
    corners = matching.find_corners(seen, grey, _CORNERS)
    matches = matching.match_corners(seen, grey, corners, overlapping_views(seen, _NEIGHBOURS), _RADIUS)
    if len(matches.corners) < 10 * photos:
        return None
    anchors, poses, _ = triangulate(seen, corners, at(seen.depth, *corners).astype(float), matches, seen.poses)
    if len(anchors.images) < 3 * photos:
        return None
    measured = at(seen.depth, anchors.images, anchors.pixels)
    mismatch = float(np.median(measured / anchors.depths))
    poses = np.concatenate([poses, carried_over(seen.poses, poses, views.poses[photos:])])

    # The sensor's metres are the better ones, but stretching a long path would move its ends out of the input's frame.
    offsets = poses[:, :3, 3] - poses[:, :3, 3].mean(0)
    compact = np.linalg.norm(offsets, axis=1).max() < 1.5 * np.median(measured)
    poses[:, :3, 3] += (mismatch - 1) * compact * offsets
    found = Registration(poses, 1.0 if compact else 1 / mismatch, mismatch, 0.0, 0.0)

    neighbours = overlapping_views(views, _NEIGHBOURS)
    given_gap, gap = _mean_gap(views, neighbours), _mean_gap(found.applied(views), neighbours)
    return found._replace(given_gap=given_gap, gap=gap) if gap < (1 - _MIN_GAIN) * given_gap else None


def _mean_gap(views: Thumbnails, neighbours: np.ndarray) -> float:
    sizes = measure_gaps(views, Warps.of_lines(views, np.tile([0.0, 1.0], (len(views), 1))), neighbours).sizes
    return float(np.abs(sizes).clip(max=_LARGEST_GAP).mean()) if len(sizes) else _LARGEST_GAP
