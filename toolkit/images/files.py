"""Image files as arrays."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from toolkit.training.errors import InputError


def _decode(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except FileNotFoundError:
        raise InputError(f"The image {path} does not exist. Restore it, or remove its frame.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "it is not in a known image format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"Cannot read the image {path}: {cause}. Replace it, or remove its frame.") from None


def read_rgb(path: Path) -> np.ndarray:
    """(H, W, 3) uint8, turned upright. Grey is repeated and alpha is dropped."""
    image = _decode(path)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.array(image.convert("RGB"))


def read_integer_map(path: Path) -> np.ndarray:
    """(H, W) values of a 16-bit image with one channel, such as depth in millimetres."""
    image = _decode(path)
    if not image.mode.startswith("I"):
        raise InputError(
            f"{path} has pixel mode {image.mode}, where one 16-bit channel is needed. "
            "Export the raw values rather than a picture of them."
        )
    return np.array(image)
