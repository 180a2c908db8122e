"""Resizing that gives the same pixels with every release of Pillow, and in an ONNX graph."""

import numpy as np
from PIL import Image


def resize_rows_first(pixels: np.ndarray, size: tuple[int, int], resample: Image.Resampling) -> np.ndarray:
    """To (height, width), along x and then along y.

    Each pass rounds and clips 8-bit values, so their order shows. Since version 13, Pillow chooses it by the sizes.
    """
    height, width = size
    narrowed = Image.fromarray(pixels).resize((width, len(pixels)), resample)
    return np.array(narrowed.resize((width, height), resample))
