"""Image files as arrays. Where a function is given the file's `content`, its path only names it in messages."""

import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from toolkit.common.errors import InputError
from toolkit.common.files import written_atomically
from toolkit.data.listing import files_below
from toolkit.images.tiff import ALPHAS, TIFF_ERRORS, is_tiff, open_tiff

pillow_heif.register_heif_opener(thumbnails=False)

HEIF_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", *HEIF_SUFFIXES, ".gif"),
    *(".jfif", ".jpe", ".avif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
_COLOR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3}  # by a TIFF's PhotometricInterpretation: RGB, CMYK, YCbCr and Lab
MAX_PIXELS = 400_000_000
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit refuses the 200-megapixel photos of some phones
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class ImageHeader(NamedTuple):
    stored_size: tuple[int, int]  # (height, width)
    upright_size: tuple[int, int]
    turned: bool  # whether EXIF asks for a rotation or a flip
    has_alpha: bool
    one_wide_channel: bool = False  # of over 8 bits, as depth is stored


@contextmanager
def opened_image(path: Path, content: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path if content is None else io.BytesIO(content)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise InputError(f"The image {path} does not exist. Check the path, or remove what refers to it.") from None
    except Image.DecompressionBombError:
        raise InputError(f"The image {path} is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.") from None
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        if (unknown := isinstance(error, UnidentifiedImageError)) or "raw mode" in str(error):
            check_bands(path, content, undecodable=True)
        raise unreadable_image(path, "it is not in a known image format" if unknown else error) from None


def unreadable_image(path: Path, cause: object) -> InputError:
    return InputError(f"Cannot read the image {path}: {cause}. Replace it, or remove it from the data.")


def check_bands(path: Path, content: bytes | None = None, undecodable: bool = False) -> bool:
    """Refuse a TIFF whose bands keep Pillow from its picture. Returns whether one band that is not alpha is dropped."""
    try:
        with open_tiff(path, content) as file:
            page = file.pages.first
        total, bits, planar = page.samplesperpixel, np.max(page.bitspersample), page.planarconfig == 2
    except (*TIFF_ERRORS, TypeError):  # no TIFF, or a broken one
        return False
    unread = total - _COLOR_BANDS.get(page.photometric, 1) - sum(kind in ALPHAS for kind in page.extrasamples)
    scrambled = planar and bits > 8 and page.compression == 1  # Pillow takes each byte of such planes for a pixel
    if total > 4 or unread > 1 or (total > 1 and (scrambled or (undecodable and (unread or planar or bits > 8)))):
        raise InputError(
            f"The image {path} is a TIFF with {total} bands of {bits} bits ({'planar' if planar else 'interleaved'}), "
            "but is read as 8-bit RGB here. To keep its bands, start a run with data.pixels=raw in segmentation, or "
            "data.intensity=auto in pre-training and classification. Export three bands as 8-bit RGB, or one as grey, "
            "to go on without them."
        ) from None
    return unread == 1


def warn_of_bands(path: Path, content: bytes | None = None) -> None:
    """`check_bands`, for a reader that makes no notes. Python shows a warning of one text once."""
    if is_tiff(path, content) and check_bands(path, content):
        warnings.warn(f"TIFF images in {path.parent} have a last band that is not alpha. It is dropped.", stacklevel=1)


def decode_image(path: Path, upright: bool = True, content: bytes | None = None, downscale: float = 1) -> Image.Image:
    """A JPEG comes up to `downscale` times smaller, which takes a fraction of the time."""
    with opened_image(path, content) as image:
        # Other factors would round the sides up, and so shift the pixels.
        if factors := [each for each in (2, 4, 8) if each <= downscale and math.gcd(*image.size) % each == 0]:
            image.draft(None, (image.width // factors[-1], image.height // factors[-1]))
        if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
            size = image.size
            image.seek(1)
            if image.size == size:  # a smaller page is a thumbnail
                raise ValueError(f"it is a stack of {pages} pages, and each needs a file of its own")
            image.seek(0)
        signed = image.mode == "L" and getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat) == (2,)
        decoded = ImageOps.exif_transpose(image) if upright else image.copy()
        if signed and (values := np.asarray(decoded).view(np.int8)).min() < 0:  # Pillow takes a TIFF's -1 for 255
            return Image.fromarray(values.astype(np.int32))
        return decoded


def exif_orientation(image: Image.Image) -> int:
    # A PNG's own getexif would decode the whole image, in search of a chunk behind the pixels.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def read_header(path: Path, content: bytes | None = None) -> ImageHeader:
    """What can be known without decoding the pixels."""
    with opened_image(path, content) as image:
        orientation, size = exif_orientation(image), (image.height, image.width)
        upright = size[::-1] if orientation in (5, 6, 7, 8) else size
        return ImageHeader(
            size, upright, orientation in range(2, 9), image.has_transparency_data, image.mode[0] in "IF"
        )


def read_rgb(path: Path, upright: bool = True, alpha: bool = False) -> np.ndarray:
    """(H, W, 3) uint8, or (H, W, 4) with `alpha`. Grey is repeated. `upright` applies the EXIF rotation.

    Without `alpha`, a transparent picture is laid over mid-grey.
    """
    return as_rgb(decode_image(path, upright), path, alpha)


def as_rgb(image: Image.Image, path: Path, alpha: bool = False) -> np.ndarray:
    """`read_rgb` of the `image` that was decoded from `path`."""
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise InputError(
                f"The image {path} holds values from {values.min():g} to {values.max():g}, where black is 0 and white "
                f"{white}. Rescale all images alike, and save them with 8 or 16 bits."
            )
        image = Image.fromarray((np.rint(255 * values) if image.mode == "F" else values >> 8).astype(np.uint8))
    if alpha or not image.has_transparency_data or path.suffix.lower() in (".tif", ".tiff"):  # often a fourth band
        return np.array(image.convert("RGBA" if alpha else "RGB"))
    return over_grey(np.array(image.convert("RGBA")))


def over_grey(pixels: np.ndarray) -> np.ndarray:
    """(H, W, C + 1) with alpha, as (H, W, C). What alpha hides is arbitrary, and grey keeps black and white strokes."""
    white = np.iinfo(pixels.dtype).max
    if pixels[..., -1].min() == white:
        return np.ascontiguousarray(pixels[..., :-1])
    opacity = pixels[..., -1:] / np.float32(white)
    return np.rint(opacity * pixels[..., :-1] + (1 - opacity) * (white // 2 + 1)).astype(pixels.dtype)


def read_integer_map(path: Path) -> np.ndarray:
    """(H, W) values of a 16-bit image with one channel, such as depth in millimetres."""
    image = decode_image(path)
    if not image.mode.startswith("I"):
        raise InputError(
            f"{path} has pixel mode {image.mode}, where one 16-bit channel is needed. "
            "Export the raw values rather than a picture of them."
        )
    return np.array(image)


def write_image(path: Path | str, pixels: np.ndarray) -> None:
    """Write (H, W) or (H, W, 3) uint8 pixels in the format that the suffix names."""
    if (path := Path(path)).suffix.lower() not in IMAGE_SUFFIXES or path.is_dir():
        raise InputError(f"Cannot write a picture as {path}. Name a file that ends in .png or .jpg.")
    with written_atomically(path) as partial:
        Image.fromarray(pixels).save(partial, quality=95)


def natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts frame 9 before frame 10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]


def list_images(folder: Path | str, pattern: str = "*") -> list[Path]:
    """The image files that match a glob `pattern`, in natural order, without hidden ones. None is an `InputError`."""
    if not (folder := Path(folder)).is_dir():
        raise InputError(
            f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}. Name a folder of images."
        )
    if not (found := matching_images(folder, pattern)):
        raise InputError(f"{folder} holds no images that match {pattern}. Name a folder of PNG, JPEG or TIFF files.")
    return found


def matching_images(folder: Path, pattern: str = "*") -> list[Path]:
    """The image files that match, in natural order, without hidden ones and those in hidden folders."""
    found = (path for path in folder.glob(pattern) if path.suffix.lower() in IMAGE_SUFFIXES)
    visible = (path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts))
    return sorted(visible, key=natural_order)


def images_below(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """The files with these suffixes anywhere below a folder, through links too, in natural order."""
    return sorted((folder / name for name in files_below(folder) if name.lower().endswith(suffixes)), key=natural_order)
