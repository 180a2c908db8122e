"""Captures from which no true surface can come, told before any training."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from toolkit.common.errors import InputError
from toolkit.images import read_rgb
from toolkit.images.video import open_video
from toolkit.scenes.files.unread import some
from toolkit.scenes.preparing.names import photo_stems
from toolkit.scenes.preparing.pictures import Pictures

HOW_TO_SHOOT = (
    "Shoot again in small steps, so that each picture shares two thirds of its view with the last. Walk sideways "
    "rather than turning on the spot, keep something textured in view, move slowly, and do not zoom."
)
_SAMPLES, _SIDE = 9, 640


def check_pictures(frames: Sequence[Path], pictures: Pictures) -> None:
    """Refuse what COLMAP would give confident but wrong poses."""
    greys = list(map(_grey, frames[:: len(frames) // _SAMPLES + 1]))
    name = pictures.source if isinstance(pictures.source, Path) else f"The photos in {pictures.root}"
    if 2 * sum(_wraps_around(grey) or _is_two_circles(grey) for grey in greys) > len(greys):
        raise InputError(
            f"{name}: these are 360° panoramas, and only ordinary views can be posed. Export a flat view from the "
            "camera's app, or make one with `ffmpeg -i IN -vf v360=e:flat:h_fov=90:v_fov=90:w=1280:h=1280 OUT`."
        )
    if len({grey.shape for grey in greys}) == 1 and (still := _still_share(np.stack(greys))) > 1 / 3:
        raise InputError(
            f"{name}: {still:.0%} of the picture never changes, so the camera stood before a still background, as with "
            "a turntable. Walk around the object, shoot it before a plain backdrop, or hide the background in each "
            "photo by alpha or by a mask in masks/NAME.png."
        )


def check_placed(unplaced: Sequence[str], count: int, pictures: Pictures, project: Path) -> list[str]:
    """A warning that names the frames without a pose, or an error if they are too many."""
    if not unplaced:
        return []
    found = f"only {count - len(unplaced)} of {count} pictures have a pose. COLMAP could not place "
    found += f"{some(unplaced, 30)}."
    if 2 * len(unplaced) >= count:  # the mesh would be of a fragment of what was shot
        raise InputError(
            f"The capture failed: {found}\n{HOW_TO_SHOOT}\n"
            f"To go on with the placed part alone, name data.path={project}, with another out or run.dir."
        )
    return [f"{found} The mesh may lack what they show."]


def own_names(frames: Sequence[Path], pictures: Pictures) -> list[str]:
    """The user's file names, or the frames' numbers and times in the video."""
    if not isinstance(pictures.source, Path):
        photos = dict(zip(photo_stems(pictures.source), pictures.source, strict=True))
        return [str(photos[f.stem].relative_to(pictures.root)) if f.stem in photos else f.name for f in frames]
    numbers = sorted(int(frame.stem) for frame in frames if frame.stem.isdecimal())
    with open_video(pictures.source) as (video, stream):
        stamps = sorted(
            packet.pts for packet in video.demux(stream) if packet.pts is not None and not packet.is_discard
        )
        seconds = [
            float((stamps[n] - stamps[0]) * stream.time_base if n < len(stamps) else n / (stream.guessed_rate or 25))
            for n in numbers
        ]
    return [f"{n:06d} at {time // 60:.0f}:{time % 60:04.1f}" for n, time in zip(numbers, seconds, strict=True)]


def _grey(path: Path) -> np.ndarray:
    image = Image.fromarray(read_rgb(path)).convert("L")
    image.thumbnail((_SIDE, _SIDE))
    return np.asarray(image, dtype=np.float32)


def _wraps_around(grey: np.ndarray) -> bool:
    """Whether the last column continues into the first, as an equirectangular picture's does.

    It must be much nearer to it than columns a little way in, which a plain backdrop or a horizon is not.
    """
    columns, step = grey - grey.mean(0), max(grey.shape[1] // 16, 1)
    seam, left, right = (np.abs(columns[:, a] - columns[:, b]).mean() for a, b in ((0, -1), (0, step), (-1, -1 - step)))
    return bool(grey.shape[1] > 1.5 * len(grey) and 2 * seam + 1 < min(left, right))


def _is_two_circles(grey: np.ndarray) -> bool:
    """What a 360° camera's two fisheye lenses record before stitching."""
    height, width = grey.shape
    y, x = (np.mgrid[:height, :width] + 0.5) / height
    radius = 2 * np.hypot(x % 1 - 0.5, y - 0.5)
    return bool(abs(width - 2 * height) < 3 and grey[radius > 1.1].mean() < 16 < np.quantile(grey[radius < 0.9], 0.2))


def _still_share(greys: np.ndarray) -> float:
    """The share of the picture, in tiles, with corners that all of (N, H, W) have alike. A watermark fills few."""
    down, right = np.gradient(np.median(greys, 0))
    xx, yy, xy = (ndimage.uniform_filter(product, 5) for product in (right**2, down**2, right * down))
    corners = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy) > 9  # the structure tensor's smaller eigenvalue
    still = corners & (ndimage.uniform_filter(greys.std(0), 5) < 3)
    return float(
        (np.asarray(Image.fromarray(still.astype(np.float32)).resize((8, 8), Image.Resampling.BOX)) > 0.005).mean()
    )
