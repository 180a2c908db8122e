"""Depth priors that agree with the photos and with each other, and the poses that go with them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from toolkit.images.threads import in_threads
from toolkit.scenes.priors import first_fits, matching
from toolkit.scenes.priors.bundle_adjustment import Anchors, triangulate
from toolkit.scenes.priors.gaps import Gaps
from toolkit.scenes.priors.warp_fitting import fit_warps, typical_size
from toolkit.scenes.priors.warps import Warps
from toolkit.scenes.thumbnails import Thumbnails, at, overlapping_views

_NEIGHBOURS = 10
_POINT_SPREAD = 0.01
_RIGID = 1e-4
_FREEDOM = 1.5  # the grids' standard deviation, in units of the gaps that rigid priors leave
SEARCH_RADII = (9, 4)  # in pixels, for each round of matching and fitting


class Correction(NamedTuple):
    warps: Warps
    poses: np.ndarray  # (I, 4, 4)
    confidences: np.ndarray  # (I, H / 2, W / 2) uint8
    noise: float  # what is left of the gaps between views, as a share of the depth
    points: int
    moved_poses: bool
    given_error: float  # the median reprojection error in pixels, with the given poses
    error: float  # and with `poses`
    anchors: Anchors  # this and the next are as for `fit_warps`
    freedom: float

    def applied(self, priors: Thumbnails) -> Thumbnails:
        views, (_, height, width) = self.warps.applied(priors), priors.depth.shape
        confidences = self.confidences.repeat(2, 1).repeat(2, 2)[:, :height, :width] / np.float32(255)
        return replace(views, poses=self.poses, weights=views.weights * confidences)

    def anchored(self, priors: Thumbnails, anchors: Anchors) -> "Correction":
        """Fitted once more, to further depths."""
        priors = replace(priors, poses=self.poses)
        neighbours = overlapping_views(self.warps.applied(priors), _NEIGHBOURS)
        return self._replace(
            warps=fit_warps(priors, self.warps, first_fits.joined(self.anchors, anchors), neighbours, self.freedom, 3)[
                0
            ]
        )

    def describe(self) -> str:
        text = (
            f"The depth priors of {self.warps.lines.any(1).sum()} of {len(self.poses)} views were corrected by "
            f"{self.points} triangulated points, and now agree within {self.noise:.1%}."
        )
        if self.moved_poses:
            text += (
                f"\nAdjusting the poses took the points' error from {self.given_error:.2f} to {self.error:.2f} pixels."
            )
        return text


def correct_priors(priors: Thumbnails, points: np.ndarray | None, adjust_poses: bool) -> Correction | None:
    """None if the photos give too few of the priors a scale. `points` (N, 3) are from structure from motion."""
    grey, given, everyone = matching.grey_images(priors, 0.7), priors.poses, np.arange(len(priors))
    corners = matching.find_corners(priors, grey)
    known = first_fits.anchors_of_points(
        priors, np.zeros((0, 3)) if points is None else points, everyone, _POINT_SPREAD
    )
    lines = first_fits.fit_lines(priors, known)
    if len(missing := np.flatnonzero(~lines.any(1))):
        swept, depths = matching.sweep_depths(priors, corners, missing)
        lines += first_fits.fit_lines(priors, Anchors(*swept, depths, np.zeros_like(depths)))
    warps, errors, freedom = _spread(priors, lines), [], _RIGID
    for radius in SEARCH_RADII:
        views = warps.applied(priors)
        neighbours = overlapping_views(views, _NEIGHBOURS)
        matches = matching.match_corners(views, grey, corners, neighbours, radius)
        if len(matches.corners) < 10 * len(priors):
            return None
        depths = at(views.depth, *corners).astype(float)
        found = triangulate(views, corners, depths, matches)
        errors.append(found.error)
        if adjust_poses:
            adjusted = triangulate(views, corners, depths, matches, given)
            adjust_poses = is_worth_moving(errors[0], adjusted.error)
            found = adjusted if adjust_poses else found
        priors = replace(priors, poses=found.poses)
        anchors = found.anchors if adjust_poses else first_fits.joined(found.anchors, known)
        if freedom == _RIGID:
            refitted = first_fits.fit_lines(priors, anchors)
            warps = _spread(priors, refitted)
            for _ in range(2):
                warps, gaps = fit_warps(priors, warps, anchors, neighbours, _RIGID, 3)
                lines = first_fits.fit_lines(priors, first_fits.surface_anchors(warps.applied(priors), 16))
                warps = _spread(priors, lines * _confirmed(gaps, len(priors))[:, None])
            freedom = _FREEDOM * typical_size(gaps.sizes)
        warps, gaps = fit_warps(priors, warps, anchors, neighbours, freedom, 4)
    confirmed = _confirmed(gaps, len(priors))
    if confirmed.mean() < 0.5:
        return None
    warps, noise = warps._replace(lines=warps.lines * confirmed[:, None]), typical_size(gaps.sizes)
    confidences = _confidences(warps.applied(priors), neighbours, noise)
    moved = not np.array_equal(priors.poses, given)
    count = len(found.anchors.images)
    return Correction(warps, priors.poses, confidences, noise, count, moved, errors[0], found.error, anchors, freedom)


def is_worth_moving(given_error: float, error: float) -> bool:
    """Whether adjusted poses are taken, by the median reprojection errors in pixels."""
    return given_error > 0.4 and error < 0.8 * given_error


def _spread(priors: Thumbnails, lines: np.ndarray) -> Warps:
    """Images that have no line get one from the surfaces of those that do, as far as their views overlap."""
    while True:
        warps = Warps.of_lines(priors, lines)
        missing = np.flatnonzero(~warps.lines.any(1))
        if len(missing) in (0, len(priors)):
            return warps
        points = first_fits.positions(priors, first_fits.surface_anchors(warps.applied(priors), 16))
        gained = first_fits.fit_lines(priors, first_fits.anchors_of_points(priors, points, missing, 0))
        if not Warps.of_lines(priors, gained).lines.any():
            return warps
        lines = warps.lines + gained


def _confirmed(gaps: Gaps, count: int) -> np.ndarray:
    """(I,) whether a good part of an image's surface meets that of its neighbours."""
    close = np.abs(gaps.sizes) < np.clip(3 * typical_size(gaps.sizes), 0.02, 0.1)
    return np.bincount(gaps.images, close, count) > 0.35 * np.bincount(gaps.images, None, count)


def _confidences(views: Thumbnails, neighbours: np.ndarray, noise: float) -> np.ndarray:
    """Of the views that nothing hides a pixel's point from, the share that have a surface there."""
    tolerance = max(3 * noise, 0.02)

    def confidence(image: int) -> np.ndarray:
        depth = views.depth[image, ::2, ::2]
        pixels = 2.0 * np.argwhere(np.ones_like(depth))[:, ::-1] + 0.5
        points = views.centres[image] + depth.reshape(-1, 1) * views.directions(np.array([image]), pixels)
        points, agreeing, opposing = points.T.astype(np.float32), *np.full((2, len(points)), 0.5, np.float32)
        for other in neighbours[image][neighbours[image] >= 0]:
            matrix, (height, width) = views.projections[other].astype(np.float32), views.sizes[other].tolist()
            x, y, z = matrix[:, :3] @ points + matrix[:, 3:]
            z = z.clip(min=1e-6)
            x, y = x / z, y / z
            inside = (x >= 0) & (y >= 0) & (x < width) & (y < height)
            beyond = views.depth[other, (y * inside).astype(int), (x * inside).astype(int)] * inside / z - 1
            agreeing += np.abs(beyond) < tolerance
            opposing += beyond >= tolerance
        return (255 * agreeing / (agreeing + opposing) * (depth.ravel() > 0)).astype(np.uint8).reshape(depth.shape)

    return np.stack(list(in_threads(confidence, range(len(views)), "weighing priors")))
