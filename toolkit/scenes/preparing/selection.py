"""Sharp, well-spread frames of a video or a folder of photos."""

import io
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms
from scipy import ndimage

from toolkit.common.errors import InputError
from toolkit.common.progress_bars import progress_bar
from toolkit.images import read_rgb, write_image
from toolkit.images.figures import to_bytes
from toolkit.images.video import read_video
from toolkit.scenes.files.maps import map_file
from toolkit.scenes.frames import resize_map
from toolkit.scenes.preparing.names import photo_stems

_MEASURED_SIDE = 480
# What COLMAP takes its first guess of the focal length from, and what tells cameras apart.
_CAMERA_TAGS = (ExifTags.Base.Make, ExifTags.Base.Model)
_LENS_TAGS = (ExifTags.Base.FocalLength, ExifTags.Base.FocalLengthIn35mmFilm)


def choose_frames(pictures: Iterable[np.ndarray], most: int) -> list[int]:
    """Cut the sequence into parts with equal amounts of change, and take the sharpest picture of each."""
    sharpness, changes, previous = [], [], None
    for picture in progress_bar(pictures, "looking at frames", leave=False):
        grey = Image.fromarray(picture).convert("L")
        grey.thumbnail((_MEASURED_SIDE, _MEASURED_SIDE))
        sharpness.append(ndimage.laplace(np.asarray(grey, dtype=np.float32)).var())
        tiny = np.asarray(grey.resize((16, 16), Image.Resampling.BOX), dtype=np.float32)
        changes.append(0.0 if previous is None else np.abs(tiny - previous).mean())
        previous = tiny
    if len(changes) <= most:
        return list(range(len(changes)))
    # A cut must not take all parts for itself, and a pause should get hardly any.
    steps = np.minimum(changes, np.quantile(changes, 0.95)) + 0.02 * np.mean(changes) + 1e-6
    travelled, chosen, start = steps.cumsum(), [], 0
    for left in range(most, 0, -1):
        before = travelled[start] - steps[start]
        end = np.searchsorted(travelled, before + (travelled[-1] - before) / left - 1e-9) + 1
        end = min(max(int(end), start + 1), len(steps) - left + 1)
        chosen.append(start + int(np.argmax(sharpness[start:end])))
        start = end
    return chosen


def write_frames(
    source: Path | Sequence[Path], folder: Path, most: int, longest_side: int, masks: Mapping[Path, Path] | None = None
) -> None:
    """Write the chosen frames of a video, or of these photos, upright and with a subfolder per camera.

    A frame has its photo's name, or its number. Masks that outline an object become alpha, and others go into masks/.
    """
    if isinstance(source, Path):
        chosen = set(choose_frames(read_video(source, _MEASURED_SIDE), most))
        frames = enumerate(read_video(source, longest_side))
        pictures: Iterator = ((f"{index:06d}", pixels, {}, None) for index, pixels in frames if index in chosen)
    else:
        indices = choose_frames(map(read_rgb, source), most) if len(source) > most else range(len(source))
        chosen, stems = set(indices), photo_stems(source)
        photos = {stems[index]: source[index] for index in indices}
        pictures = ((name, _read_in_srgb(p), _camera_tags(p), (masks or {}).get(p)) for name, p in photos.items())
    if len(chosen) < 3:
        raise InputError(f"Poses need at least 3 pictures, but data.path holds {len(chosen)}.")
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    cameras: dict[str, Path] = {}
    for name, pixels, tags, mask_file in pictures:
        pixels, pixel_mask = _masked(pixels, mask_file)
        transparent = pixels.shape[2] == 4
        image, exif = Image.fromarray(pixels), Image.Exif()
        subfolder = cameras.setdefault(repr((image.size, tags)), partial / f"camera-{len(cameras)}")
        subfolder.mkdir(parents=True, exist_ok=True)
        image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
        exif.update({tag: tags[tag] for tag in _CAMERA_TAGS if tag in tags})
        if lens := {tag: tags[tag] for tag in _LENS_TAGS if tag in tags}:
            exif[ExifTags.IFD.Exif] = lens
        image.save(subfolder / f"{name}.{'png' if transparent else 'jpg'}", quality=97, subsampling=0, exif=exif)
        if pixel_mask is not None:
            write_image(folder.with_name("masks") / subfolder.name / f"{name}.png", pixel_mask)
    partial.rename(folder)


def _masked(pixels: np.ndarray, mask_file: Path | None) -> tuple[np.ndarray, np.ndarray | None]:
    """RGB or RGBA, and a pixel mask. What is hidden turns grey, as COLMAP would match it all the same."""
    opaque = np.full(pixels.shape[:2], 255, np.uint8)
    alpha, pixel_mask = pixels[..., 3] if pixels.shape[2] == 4 else opaque, opaque
    if mask_file is not None:
        mask = to_bytes(resize_map(map_file("pixel_mask", mask_file).read(), (len(alpha), len(alpha[0])), True))
        outlines_an_object = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean() < 128
        alpha, pixel_mask = (np.minimum(alpha, mask), opaque) if outlines_an_object else (alpha, mask)
    rgb = np.where((np.minimum(alpha, pixel_mask) == 0)[..., None], np.uint8(128), pixels[..., :3])
    return (np.dstack([rgb, alpha]) if alpha.min() < 255 else rgb), (pixel_mask if pixel_mask.min() < 255 else None)


def _read_in_srgb(path: Path) -> np.ndarray:
    """RGBA. An iPhone's photos are in Display P3, whose values look dull if they are taken for sRGB."""
    pixels = read_rgb(path, alpha=True)
    with Image.open(path) as image, suppress(ImageCms.PyCMSError):  # a profile for grey or for inks
        if profile := image.info.get("icc_profile"):
            converted = ImageCms.profileToProfile(
                Image.fromarray(pixels), io.BytesIO(profile), ImageCms.createProfile("sRGB")
            )
            return np.array(converted)
    return pixels


def _camera_tags(path: Path) -> dict[int, object]:
    with Image.open(path) as image:
        exif = image.getexif()
        tags = dict(exif) | exif.get_ifd(ExifTags.IFD.Exif)
    return {tag: tags[tag] for tag in _CAMERA_TAGS + _LENS_TAGS if tag in tags}
