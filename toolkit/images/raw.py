"""Images with the channels and the values that an instrument wrote."""

import io
import math
from pathlib import Path

import numpy as np
import tifffile

from toolkit.common.errors import InputError
from toolkit.images.files import MAX_PIXELS, as_rgb, decode_image

MAX_CHANNELS = 512
_ALPHAS = tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA
_DIRECT = tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB


def is_tiff(path: Path, content: bytes | None = None) -> bool:
    return path.suffix.lower() in (".tif", ".tiff") if content is None else content.startswith((b"II", b"MM"))


def is_ordinary(pixels: np.ndarray) -> bool:
    """Whether `read_raw` gave what `read_rgb` does."""
    return pixels.dtype == np.uint8 and pixels.shape[-1] == 3


def read_raw(path: Path, content: bytes | None = None) -> np.ndarray:
    """(H, W, C) in the file's own type, without alpha. An 8-bit grey or colour picture is RGB, as from `read_rgb`."""
    if is_tiff(path, content) and (pixels := _read_bands(path, content)) is not None:
        return pixels
    image = decode_image(path, content=content)
    return np.array(image)[..., None] if image.mode[0] in "IF" else as_rgb(image, path)


def _read_bands(path: Path, content: bytes | None) -> np.ndarray | None:
    """None for an ordinary picture."""
    try:
        with tifffile.TiffFile(path if content is None else io.BytesIO(content)) as file:
            series, page = file.series[0], file.series[0].keyframe
            sizes = dict(zip(series.axes, series.shape, strict=True))
            others = [axis for axis in series.axes if axis not in "YX"]
            if stacked := [axis for axis in others if axis not in "CS"]:
                raise ValueError(f"it is a stack of {sizes[stacked[0]]} pages that are not marked as channels")
            channels = math.prod(sizes[axis] for axis in others)
            alpha = len(others) == 1 and bool(page.extrasamples) and page.extrasamples[-1] in _ALPHAS
            usual = page.bitspersample <= 8 and channels - alpha in (1, 3) and "C" not in others
            if page.photometric not in _DIRECT or (usual and (channels == 1 or page.photometric == _DIRECT[1])):
                return None
            if channels > MAX_CHANNELS or series.size > MAX_PIXELS:
                raise ValueError(f"it is over the limit of {MAX_CHANNELS} channels and {MAX_PIXELS:,} values")
            pixels = series.asarray().transpose([series.axes.index(axis) for axis in ("Y", "X", *others)])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, IndexError, RuntimeError) as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace it, or remove it from the data.") from None
    return pixels.reshape(sizes["Y"], sizes["X"], channels)[..., : channels - alpha]
