"""Cameras that lie far from all others. Lengths are compared with the scene's own, so units do not matter."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from toolkit.scenes.checking.depth_samples import DepthSample, sample_depth
from toolkit.scenes.frames import Frame
from toolkit.scenes.layout import Cameras, Layout

_FEW = 12  # a larger group is taken for a second site, unless it is under a twentieth of the capture
_GAP_IN_STEPS, _GAP_IN_VIEWING_DISTANCES = 5, 4
_GAP_IN_PATHS, _GAP_IN_PATHS_WITHIN_BOUNDS = 3, 8


def isolated(centres: np.ndarray, viewing_distance: float | None, bounds: np.ndarray | None) -> np.ndarray:
    """Indices of the few centres (N, 3) that a wide gap parts from the rest.

    `viewing_distance` is how far a camera typically is from what it sees, if anything tells.
    """
    order, gaps = _nearest_first(centres)
    most = min(len(centres) // 4, max(_FEW, len(centres) // 20))
    for count in range(len(centres) - most, len(centres)):
        if gaps[count] <= _GAP_IN_STEPS * np.median(gaps[1:count]):
            continue
        rest = centres[order[:count]]
        path = diameter(rest)
        if viewing_distance is not None:
            widest = max(_GAP_IN_VIEWING_DISTANCES * viewing_distance, path / 4)
        elif bounds is not None and within(bounds, centres[order[count]]):
            widest = _GAP_IN_PATHS_WITHIN_BOUNDS * path
        else:
            widest = _GAP_IN_PATHS * path
        if gaps[count] > widest > 0:
            return np.sort(order[count:])
    return order[:0]


def sees_the_scene(frame: Frame, samples: Sequence[DepthSample], layout: Layout | None) -> bool:
    """Whether a distant frame is an overview. `samples` and `layout` are those of the other frames."""
    depth = frame.load().sensor_depth if samples else None
    if depth is not None and len(points := sample_depth(frame, depth).points()) > 10:
        known = np.concatenate([sample.points()[::10] for sample in samples])
        ranges = np.linalg.norm(points - frame.camera_to_world[:3, 3], axis=1)
        return bool((KDTree(known).query(points)[0] < 0.05 * ranges).mean() > 0.02)
    if layout is None or layout.mode == "room":  # a room cannot be seen from far outside it
        return False
    return bool(Cameras([frame]).share_facing(layout.from_cube[:3, 3]) > 0)


def diameter(centres: np.ndarray) -> float:
    """Of the sphere about their mean that holds them all."""
    return 2 * float(np.linalg.norm(centres - centres.mean(0), axis=1).max())


def within(bounds: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """With some slack, as bounds are often fitted to the outermost camera."""
    return (np.abs(centres - bounds.mean(0)) <= 0.51 * np.ptp(bounds, axis=0)).all(-1)


def _nearest_first(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order in which Prim's spanning tree grows from the middle, and each centre's distance to those before it."""
    by_axis = np.ascontiguousarray((centres - np.median(centres, 0)).T)  # (3, N)
    order, gaps = np.zeros(len(centres), int), np.zeros(len(centres))
    order[0] = np.square(by_axis).sum(0).argmin()
    squares, waiting = np.full(len(centres), np.inf), np.ones(len(centres), bool)
    for count in range(1, len(centres)):
        last = order[count - 1]
        waiting[last], squares[last] = False, np.inf
        np.minimum(squares, np.square(by_axis - by_axis[:, last, None]).sum(0), out=squares, where=waiting)
        order[count] = squares.argmin()
        gaps[count] = np.sqrt(squares[order[count]])
    return order, gaps
