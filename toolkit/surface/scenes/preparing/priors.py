"""Normal priors: derived from depth, or a network's, turned into OpenCV's axes."""

import numpy as np

from toolkit.surface.scenes.depth_maps import normals_from_depth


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
