"""Whether other views' depth confirms a view's own. Depths are inverse. I images, K neighbours."""

import numpy as np

from toolkit.common.numba_cache import cached_njit


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def agreeing_views(
    image: int, depths: np.ndarray, sizes: np.ndarray, others: np.ndarray, transfers: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """(H, W): how many of the `others` (K,) have a pixel's point within a step of their own `depths` (I, H', W')."""
    height, width = sizes[image, 0], sizes[image, 1]
    counts = np.zeros((height, width), np.float32)
    for index, other in enumerate(others):
        t, tolerance = transfers[index], (steps[image] + steps[other]) / 2
        for row in range(height):
            for column in range(width):
                x, y, own = column + 0.5, row + 0.5, depths[image, row, column]
                zoom = 1 / max(t[2, 0] * x + t[2, 1] * y + t[2, 2] + t[2, 3] * own, 1e-6)
                u = (t[0, 0] * x + t[0, 1] * y + t[0, 2] + t[0, 3] * own) * zoom
                v = (t[1, 0] * x + t[1, 1] * y + t[1, 2] + t[1, 3] * own) * zoom
                if own > 0 and 0 <= u < sizes[other, 1] and 0 <= v < sizes[other, 0]:
                    theirs = depths[other, np.uint32(v), np.uint32(u)]
                    counts[row, column] += (theirs > 0) & (abs(own * zoom - theirs) < tolerance)
    return counts
