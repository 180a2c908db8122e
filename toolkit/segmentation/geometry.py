"""Fitting an image and its labels to the network's input. Sizes are (height, width)."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from toolkit.images.resizing import resize_rows_first
from toolkit.segmentation.losses import IGNORE

Size = tuple[int, int]
FILL = 114  # the grey of padding
MULTIPLE = 32


def round_up(size: Size) -> Size:
    return size[0] + -size[0] % MULTIPLE, size[1] + -size[1] % MULTIPLE


def scaled(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


class Letterbox(NamedTuple):
    """Where an image lies once it is scaled to fit a canvas, and centred."""

    content: Size
    top: int
    left: int

    @staticmethod
    def fit(size: Size, canvas: Size) -> "Letterbox":
        content = scaled(size, min(canvas[0] / size[0], canvas[1] / size[1]))
        return Letterbox(content, (canvas[0] - content[0]) // 2, (canvas[1] - content[1]) // 2)

    @property
    def region(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.content[0]), slice(self.left, self.left + self.content[1])


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Of uint8 RGB, or of any number of float32 channels in [0, 1]."""
    if image.shape[:2] == size:
        return image
    if image.dtype == np.float32:
        planes = np.moveaxis(image, 2, 0)
        return np.dstack([resize_rows_first(plane, size, Image.Resampling.LANCZOS) for plane in planes]).clip(0, 1)
    return resize_rows_first(image, size, Image.Resampling.LANCZOS)


def resize_labels(labels: np.ndarray, size: Size) -> np.ndarray:
    """Each pixel takes the label under its centre, so none is invented and the labels stay on the image."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, labels.shape, strict=True))
    return labels[rows][:, columns]


def paste(pixels: np.ndarray, canvas: Size, top: int, left: int) -> np.ndarray:
    """An (h, w, C) image on grey, or (h, w) labels on IGNORE, with its corner at (top, left) of the canvas."""
    grey = FILL / 255 if pixels.dtype.kind == "f" else FILL
    result = np.full(canvas + pixels.shape[2:], grey if pixels.ndim == 3 else IGNORE, pixels.dtype)
    result[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return result
