"""Image filters as sums of shifted copies. Those vectorise, so they are faster than SciPy's."""

import numpy as np

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def blurred(image: np.ndarray, sigma: float, truncate: float = 4.0) -> np.ndarray:
    """`ndimage.gaussian_filter` over the first two axes of floats (H, W, ...)."""
    radius = int(truncate * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    weights = (weights / weights.sum()).astype(image.dtype)
    for _ in range(2):  # down the rows, as that is the fast direction, and again when transposed
        padded = np.ascontiguousarray(image[np.pad(np.arange(len(image)), radius, "symmetric")])
        shifted = np.lib.stride_tricks.sliding_window_view(padded, len(weights), 0)
        image = np.einsum("...k,k->...", shifted, weights).swapaxes(0, 1)
    return np.ascontiguousarray(image)


def eroded(mask: np.ndarray, radius: int) -> np.ndarray:
    """Where all of `mask` (H, W) within a square of this radius is true, and inside the image."""
    (height, width), padded = mask.shape, np.pad(mask, radius)
    rows = np.logical_and.reduce([padded[shift : shift + height] for shift in range(2 * radius + 1)])
    return np.logical_and.reduce([rows[:, shift : shift + width] for shift in range(2 * radius + 1)])


def median_nearby(image: np.ndarray) -> np.ndarray:
    """The median of three along the columns of (H, W), and then along its rows."""

    def middle(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))

    padded = np.pad(image, 1, mode="edge")
    rows = middle(padded[:-2], padded[1:-1], padded[2:])
    return middle(rows[:, :-2], rows[:, 1:-1], rows[:, 2:])


def extreme_nearby(image: np.ndarray, extreme: np.ufunc) -> np.ndarray:
    """A 3x3 filter of (H, W, ...) by `np.minimum` or `np.maximum`."""
    padded = np.pad(image, [(1, 1), (1, 1), *[(0, 0)] * (image.ndim - 2)], mode="edge")
    rows = extreme(extreme(padded[:-2], padded[1:-1]), padded[2:])
    return extreme(extreme(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
