"""Images with the channels and the values that an instrument wrote."""

import io
import math
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import tifffile

from toolkit.common.errors import InputError
from toolkit.images.files import MAX_PIXELS, as_rgb, decode_image

MAX_CHANNELS = 512
TIFF_ERRORS = (OSError, ValueError, KeyError, IndexError, RuntimeError, ImportError, struct.error, zlib.error)
_ALPHAS = tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA
_DIRECT = tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB


def is_tiff(path: Path, content: bytes | None = None) -> bool:
    return path.suffix.lower() in (".tif", ".tiff") if content is None else content.startswith((b"II", b"MM"))


def open_tiff(path: Path, content: bytes | None = None) -> tifffile.TiffFile:
    return tifffile.TiffFile(path if content is None else io.BytesIO(content))


def is_ordinary(pixels: np.ndarray) -> bool:
    """Whether `read_raw` gave what `read_rgb` does."""
    return pixels.dtype == np.uint8 and pixels.shape[-1] == 3


def count_channels(channels: int) -> str:
    return f"{channels} channel{'s' * (channels > 1)}"


def unreadable_tiff(path: Path, error: Exception) -> InputError:
    lacks_codec = isinstance(error, ImportError) or "'imagecodecs' package" in str(error)
    advice = "Run: pip install imagecodecs" if lacks_codec else "Replace it, or remove it from the data."
    return InputError(f"Cannot read the image {path}: {error}. {advice}")


def has_alpha(page: tifffile.TiffPage) -> bool:
    return bool(page.extrasamples) and page.extrasamples[-1] in _ALPHAS


def equal_series(file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """The first and those like it: a stack that was written a page at a time has a series for each."""
    first = file.series[0]
    return [series for series in file.series if (series.shape, series.dtype) == (first.shape, first.dtype)]


def has_graded_alpha(path: Path, content: bytes | None = None) -> bool:
    """Whether a TIFF's alpha looks like a measurement. GDAL and tifffile mark any fourth band as alpha by default."""
    if is_tiff(path, content):
        with suppress(*TIFF_ERRORS), open_tiff(path, content) as file:
            if has_alpha(page := file.pages.first):
                band = page.asarray().take(-1, page.axes.index("S"))
                return bool(((band > band.min()) & (band < band.max())).any())
    return False


def read_raw(path: Path, content: bytes | None = None, alpha: bool = False) -> np.ndarray:
    """(H, W, C) in the file's own type. An 8-bit grey or colour picture is RGB, as from `read_rgb`.

    Alpha is dropped, unless the file is a TIFF and `alpha` is set.
    """
    if is_tiff(path, content) and (pixels := _read_bands(path, content, alpha)) is not None:
        return pixels
    image = decode_image(path, content=content)
    return np.array(image)[..., None] if image.mode[0] in "IF" else as_rgb(image, path)


def _read_bands(path: Path, content: bytes | None, keep_alpha: bool) -> np.ndarray | None:
    """None for an ordinary picture."""
    try:
        with open_tiff(path, content) as file:
            series, page = file.series[0], file.series[0].keyframe
            sizes = dict(zip(series.axes, series.shape, strict=True))
            others = [axis for axis in series.axes if axis not in "YX"]
            if (pages := len(equal_series(file)) * math.prod(sizes[axis] for axis in others if axis not in "CS")) > 1:
                raise InputError(
                    f"Cannot read the image {path}: it is a stack of {pages} pages that are not marked as channels. "
                    'Save (C, H, W) with tifffile.imwrite(..., photometric="minisblack", planarconfig="separate").'
                )
            channels = math.prod(sizes[axis] for axis in others)
            alpha = not keep_alpha and len(others) == 1 and has_alpha(page)
            usual = page.bitspersample <= 8 and channels - alpha in (1, 3) and "C" not in others
            if page.photometric not in _DIRECT or (usual and (channels == 1 or page.photometric == _DIRECT[1])):
                return None
            if channels > MAX_CHANNELS or series.size > MAX_PIXELS:
                raise ValueError(f"it is over the limit of {MAX_CHANNELS} channels and {MAX_PIXELS:,} values")
            if channels == 1 and page.compression not in tifffile.TIFF.DECOMPRESSORS:
                return None  # Pillow decodes LZW without imagecodecs
            pixels = series.asarray().transpose([series.axes.index(axis) for axis in ("Y", "X", *others)])
            orientation = page.tags.valueof("Orientation", 1)
            if pixels.dtype.kind == "c":
                raise ValueError("it holds complex numbers")
    except FileNotFoundError:
        return None
    except InputError:
        raise
    except TIFF_ERRORS as error:
        if str(error).startswith("not a TIFF file"):  # Pillow goes by the content, whatever the name
            return None
        raise unreadable_tiff(path, error) from None
    pixels = pixels.reshape(sizes["Y"], sizes["X"], channels)[..., : channels - alpha]
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels  # upright, as from Pillow
    return np.ascontiguousarray(
        pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    )
