"""From what monocular networks predict to priors: depth rather than disparity, and normals in OpenCV's axes."""

import numpy as np

from toolkit.surface.scenes.depth_maps import Anchors, normals_from_depth

_FEWEST_ANCHORS, _TRIALS, _WORST_MISFIT = 12, 200, 0.1
_GUESSED_DEPTH_RATIO = 3


def depth_from_disparity(disparity: np.ndarray, anchors: Anchors) -> tuple[np.ndarray, bool]:
    """Depth (H, W), NaN where it is too far to tell, and whether the anchors decided it.

    Networks predict 1/depth up to a scale and a shift. The shift bends the depth, so that no later fit of a
    scale and shift can undo it. Without anchors, the far end is guessed to be a few times the near end.
    """
    line = _robust_line(disparity[anchors.rows, anchors.columns].astype(np.float64), 1 / anchors.depths)
    if line is None:
        low, high = np.quantile(disparity, [0.02, 0.98])
        inverse = 1 + (_GUESSED_DEPTH_RATIO - 1) * (disparity - low) / max(high - low, 1e-30)
    else:
        inverse = line[0] * disparity + line[1]
    return (1 / np.where(inverse > 0.05 * np.quantile(inverse, 0.9).clip(min=0), inverse, np.nan)).astype(
        np.float32
    ), line is not None


def _robust_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float] | None:
    """A rising line by least median of relative residuals, refitted to its inliers; None if none fits."""
    if len(x) < _FEWEST_ANCHORS:
        return None
    a, b = np.random.default_rng(0).integers(len(x), size=(2, _TRIALS))
    rising = (x[a] - x[b]) * (y[a] - y[b]) > 0
    if not rising.any():
        return None
    a, b = a[rising, None], b[rising, None]
    misfits = np.abs((y[a] + (y[a] - y[b]) / (x[a] - x[b]) * (x - x[a])) / y - 1)
    best = misfits[np.median(misfits, axis=1).argmin()]
    inliers = best <= max(4 * float(np.median(best)), 1e-6)
    terms = np.column_stack([x, np.ones_like(x)]) / y[:, None]
    slope, offset = np.linalg.lstsq(terms[inliers], np.ones(inliers.sum()), rcond=None)[0]
    return (slope, offset) if slope > 0 and np.median(best) < _WORST_MISFIT else None


def derived_normals(depth: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """(H, W, 3), and zero at depth edges."""
    normals, valid = normals_from_depth(np.nan_to_num(depth), intrinsics)
    return normals * valid[..., None]


def axis_votes(normals: np.ndarray, derived: np.ndarray) -> np.ndarray:
    """(3,): positive for each axis along which a network's normals point as OpenCV's do.

    x and y are compared with normals from depth; z must face the camera.
    """
    votes = (normals * derived).sum((0, 1))
    votes[2] = -normals[..., 2].sum()
    return votes
