"""Planes across bare walls and floors. A plane's inverse depth is linear in the pixel's position. N pixels."""

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull, QhullError
from skimage.segmentation import felzenszwalb

_RIM = 2  # in pixels: a region's edges are often all that has a depth
_TRIALS, _SCORED = 100, 200
_MIN_PIXELS, _MIN_INLIERS, _MIN_SHARE = 40, 15, 0.4
_OVERHANG = 1.2  # the factor by which a plane may reach beyond its pixels


def fill_with_planes(rgb: np.ndarray, depth: np.ndarray, tolerance: float) -> np.ndarray:
    """Inverse depths (H, W) in the regions of one colour that lie between coplanar pixels of `depth`, or else 0.

    No plane reaches far beyond its pixels, so the sky above a roof gets none.
    """
    regions = felzenszwalb(rgb, scale=200, sigma=0.6, min_size=60) + 1
    filled, rng = np.zeros_like(depth), np.random.default_rng(0)
    for label, tight in enumerate(ndimage.find_objects(regions), 1):
        box = tuple(slice(max(side.start - _RIM, 0), side.stop + _RIM) for side in tight)
        region, known = regions[box] == label, depth[box] > 0
        if np.count_nonzero(region & ~known) < max(_MIN_PIXELS, np.count_nonzero(region) / 4):
            continue
        support = ndimage.maximum_filter(region, 2 * _RIM + 1) & known
        places = _places(support)
        if not (found := _fit_plane(places, depth[box][support], tolerance, int(region.sum()), rng)):
            continue
        plane, inliers = found[0], places[found[1], :2]
        try:
            sides = ConvexHull(inliers.mean(0) + _OVERHANG * (inliers - inliers.mean(0))).equations
        except QhullError:  # they lie on a line
            continue
        places, own = _places(region), depth[box][region]
        fitted = places @ plane
        taken = ((places @ sides.T).max(1) < 1) & ((own == 0) | (np.abs(fitted - own) < tolerance))
        filled[box][region] = fitted.clip(min=0) * taken
    return filled


def _places(mask: np.ndarray) -> np.ndarray:
    """(N, 3): row, column and 1."""
    return np.column_stack([*np.nonzero(mask), np.ones(np.count_nonzero(mask))])


def _fit_plane(
    places: np.ndarray, depths: np.ndarray, tolerance: float, area: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray] | None:
    """Its coefficients (3,) and inliers (N,), by RANSAC. Things may stand before a region, but not show through."""
    if len(depths) < _MIN_INLIERS:
        return None
    triples = rng.integers(len(depths), size=(_TRIALS, 3))
    if not len(triples := triples[np.abs(np.linalg.det(places[triples])) > 0.1 * area]):
        return None
    planes, some = np.linalg.solve(places[triples], depths[triples, None])[..., 0], len(depths) // _SCORED + 1
    heights = (depths[::some] - planes @ places[::some].T) / tolerance
    plane = planes[((1 - heights**2 / 2).clip(min=0) - (heights < -3)).sum(1).argmax()]
    for _ in range(2):
        inliers = np.abs(depths - places @ plane) < tolerance
        if inliers.sum() < max(_MIN_INLIERS, _MIN_SHARE * len(depths)):
            return None
        plane = np.linalg.lstsq(places[inliers], depths[inliers], rcond=None)[0]
    return plane, inliers
