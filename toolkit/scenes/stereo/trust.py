"""Whether stereo suits a capture at all. I images."""

import numpy as np

from toolkit.scenes.filters import LUMA, blurred, eroded
from toolkit.scenes.thumbnails import Thumbnails

_MIN_TEXTURED, _MIN_MATCHED = 0.15, 0.25


def is_trustworthy(views: Thumbnails, matched: np.ndarray) -> bool:
    """For pictures of about 128 pixels, and where a sweep has `matched` them (I, H, W).

    Shading and outlines match too, but at the wrong depth, so enough matches must lie on true texture. And with
    wrong poses, little of that texture matches.
    """
    textured = np.stack([_textured(rgb @ LUMA) for rgb in views.rgb]) & np.stack([eroded(u, 3) for u in views.usable])
    both = np.count_nonzero(textured & matched)
    return bool(both > max(_MIN_TEXTURED * matched.sum(), _MIN_MATCHED * textured.sum()))


def _textured(grey: np.ndarray) -> np.ndarray:
    """Where the fine detail varies in every direction, by the eigenvalues of its structure tensor."""
    grey = blurred(grey, 0.7)
    down, right = np.gradient(grey - blurred(grey, 1.5))
    a, b, c = (blurred(product, 1.5) for product in (down * down, down * right, right * right))
    mean, radius = (a + c) / 2, np.hypot((a - c) / 2, b)
    return mean - radius > np.maximum(0.1 * (mean + radius), 0.02)
