"""Images that a caller hands over in Python: paths, arrays or Pillow's images."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.images.files import as_rgb, read_rgb, warn_of_bands
from toolkit.images.intensity import Intensity
from toolkit.images.raw import read_raw

T = TypeVar("T")


def for_each_image(function: Callable[[np.ndarray], T], images: Any, intensity: Intensity | None) -> T | list[T]:
    """`function` of an image's (H, W, C) raw pixels; or a list of those, for a list or a (B, H, W, C) array."""
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return [function(_pixels(image, intensity)) for image in images]
    return function(_pixels(images, intensity))


def _pixels(image: Any, intensity: Intensity | None) -> np.ndarray:
    if isinstance(image, str | os.PathLike):
        pixels = _read(Path(image).expanduser(), intensity)
    elif isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        pixels = np.array(image) if intensity and image.mode[0] in "IF" else as_rgb(image, Path("given"))
    else:
        pixels = image.numpy(force=True) if isinstance(image, Tensor) else np.asarray(image)
    shape, channels = pixels.shape, intensity.channels if intensity else 3
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if intensity is None and pixels.ndim == 3:  # as grey files and those with alpha are read
        pixels = pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3] if pixels.shape[2] == 4 else pixels
    right_type = pixels.dtype.kind in "uif" if intensity else pixels.dtype == np.uint8
    if not (right_type and pixels.size and pixels.shape[2:] == (channels,)):
        raise InputError(
            f"The image is {pixels.dtype} of shape {shape}, but this run takes (height, width, {channels}) "
            f"{'raw values' if intensity else 'uint8 RGB'}. Pass such an array, or the path of an image like the run's."
        )
    return np.require(pixels, requirements="CW")


def _read(path: Path, intensity: Intensity | None) -> np.ndarray:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Pass a list of its files, such as toolkit.images.list_images gives.")
    if intensity:
        return read_raw(path)
    warn_of_bands(path)
    return read_rgb(path)
