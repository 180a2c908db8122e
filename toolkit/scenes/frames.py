"""From shots to frames: pinhole cameras whose photos and maps are read, resized and undistorted on demand."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from toolkit.common.errors import InputError
from toolkit.images.files import as_rgb, decode_image, read_header
from toolkit.scenes.capture import MapKind, Shot
from toolkit.scenes.depth_maps import register
from toolkit.scenes.lens import Lens, Size, pinhole_within, resized, undistortion_grid


class Maps(NamedTuple):
    rgb: np.ndarray  # (H, W, 3) uint8
    prior_depth: np.ndarray | None = None  # (H, W) z-depth up to a scale and shift
    prior_normal: np.ndarray | None = None  # (H, W, 3) in camera axes, facing the camera; 0 where unknown
    prior_mask: np.ndarray | None = None  # (H, W) bool: where the priors may be used
    sensor_depth: np.ndarray | None = None  # (H, W) z-depth in the pose's units, 0 where unknown
    object_mask: np.ndarray | None = None  # (H, W): the share of the pixel that the object covers
    pixel_mask: np.ndarray | None = None  # (H, W) bool: where the photo may be used at all
    depth_confidence: np.ndarray | None = None  # (H, W) from 0 to 1: the weight of the sensor's or the corrected depth
    extra: Mapping[str, np.ndarray] = {}  # those of data.maps, (H, W) or (H, W, C): int32 or float32


@dataclass(frozen=True)
class Frame:
    """Camera axes are OpenCV's (x right, y down, z forward), and pixel centres lie at +½."""

    name: str
    size: Size
    intrinsics: np.ndarray  # (3, 3)
    camera_to_world: np.ndarray  # (4, 4)
    load: Callable[[], Maps]  # reads the files again at each call, so that a scene holds no pixels
    shot: Shot | None = None  # what it was made from, without the maps that are ignored
    downscale: float = 1.0  # the photo's own sides over `size`
    load_photo: Callable[..., np.ndarray] | None = None  # `full_photo`: the same view, without its maps
    photo: "Photo | None" = None  # how the shot's is read


class Photo(NamedTuple):
    """How a shot's photo is to be read."""

    size: Size
    upright: bool
    has_alpha: bool
    guessed: bool  # whether nothing but the format decided about the EXIF rotation


def examine(shot: Shot, ignores_exif: bool) -> Photo:
    """Tools differ in whether they apply EXIF rotation, so the declared size decides where it can."""
    if not isinstance(shot.photo, Path):
        return Photo((shot.photo.shape[0], shot.photo.shape[1]), True, False, False)
    header = read_header(shot.photo)
    sizes = {False: header.stored_size, True: header.upright_size}
    fitting = [upright for upright, size in sizes.items() if shot.size is None or _same_shape(size, shot.size)]
    if not fitting:
        assert shot.size is not None
        raise InputError(
            f"{shot.photo} is {_spell(header.stored_size)}, but its camera is for {_spell(shot.size)}, which has "
            "another shape. Use the images that the intrinsics describe, or evenly resized copies."
        )
    upright = fitting[0] if len(fitting) == 1 else header.turned and not ignores_exif
    return Photo(sizes[upright], upright, header.has_alpha, header.turned and len(fitting) == 2)


def make_frame(shot: Shot, photo: Photo, downscale: float, ignore: Collection[str] = ()) -> Frame:
    assert shot.camera_to_world is not None
    size = int(photo.size[0] / downscale), int(photo.size[1] / downscale)
    if min(size) < 4:
        raise InputError(f"{shot.name} would be {_spell(size)} pixels, too few to train on. Lower data.downscale.")
    declared = shot.size or photo.size
    given = shot.intrinsics(declared)
    undistorted = pinhole_within(shot.lens, given, declared, shot.name)  # the same view at any downscale
    intrinsics, pinhole = resized(given, declared, size), resized(undistorted, declared, size)

    def fit(values: np.ndarray, exact: bool = False) -> np.ndarray:
        values = resize_map(values, size, exact)
        if not shot.lens.distorts:
            return values
        return _resample(values, _grid(shot.lens, intrinsics.tobytes(), pinhole.tobytes(), size), exact)

    def load() -> Maps:
        alpha = photo.has_alpha and "object_mask" not in ignore
        if isinstance(stored := shot.photo, Path):
            stored = as_rgb(decode_image(stored, photo.upright, downscale=downscale), stored, photo.has_alpha)
        pixels = fit(stored if alpha else stored[..., :3])
        maps: dict[MapKind, np.ndarray] = {}
        if alpha and pixels[..., 3].min() < 255:
            maps["object_mask"] = pixels[..., 3] / np.float32(255)
        for kind, source in shot.maps.items():
            if kind in ignore:
                continue
            values = source.read()
            map_size = values.shape[0], values.shape[1]
            if source.intrinsics is not None:
                maps[kind] = register(values, source.intrinsics(map_size), pinhole, size)
                continue
            if not _same_shape(map_size, photo.size) and _same_shape(map_size[::-1], photo.size):
                raise InputError(
                    f"{source.name} is {_spell(map_size)}, but its photo is {_spell(photo.size)}. "
                    "It looks transposed or turned. Save it the same way up as the photo."
                )
            maps[kind] = fit(values, exact=kind in ("sensor_depth", "depth_confidence", "prior_mask", "pixel_mask"))
        extra = {}
        for name, source in shot.extra.items():
            if not _same_shape((values := source.read()).shape[:2], photo.size):
                raise InputError(
                    f"{source.name} has another shape than its photo of {_spell(photo.size)}. Save it alike."
                )
            extra[name] = fit(values, exact=values.dtype.kind == "i").astype(values.dtype)
        return _cleaned(np.ascontiguousarray(pixels[..., :3]), maps)._replace(extra=extra)

    used = replace(shot, maps={kind: source for kind, source in shot.maps.items() if kind not in ignore})
    load_photo = functools.partial(full_photo, shot, photo)
    return Frame(shot.name, size, pinhole, shot.camera_to_world, load, used, downscale, load_photo, photo)


def full_photo(shot: Shot, photo: Photo, downscale: int = 1) -> np.ndarray:
    """Undistorted, at its own size or so many times smaller."""
    return make_frame(replace(shot, maps={}, extra={}), photo, downscale, ["object_mask"]).load().rgb


def stretched_maps(shot: Shot, photo: Photo, ignore: Collection[str]) -> list[str]:
    """The maps whose shape differs from the photo's. They may be of the whole view, squeezed, or of a crop."""
    sources = [source for kind, source in shot.maps.items() if source.intrinsics is None and kind not in ignore]
    return [source.name for source in sources if not _same_shape(source.read().shape[:2], photo.size)]


def evenly_spaced(frames: Sequence[Frame], most: int) -> Sequence[Frame]:
    return frames[:: -(-len(frames) // most)]


def _cleaned(rgb: np.ndarray, maps: dict[MapKind, np.ndarray]) -> Maps:
    """Masks become booleans, and priors that are not finite are masked."""
    usable = np.ones(rgb.shape[:2], dtype=bool)
    if "pixel_mask" in maps:
        maps["pixel_mask"] = maps["pixel_mask"] > 0.5
    if "sensor_depth" in maps and "depth_confidence" in maps:
        maps["sensor_depth"] = maps["sensor_depth"] * (maps["depth_confidence"] > 0)
    if "prior_mask" in maps:
        usable &= maps["prior_mask"] > 0.5
    if "prior_normal" in maps:
        maps["prior_normal"] = np.nan_to_num(maps["prior_normal"], posinf=0, neginf=0)
        usable &= np.linalg.norm(maps["prior_normal"], axis=-1) > 0.1
    if "prior_depth" in maps:
        usable &= np.isfinite(maps["prior_depth"])
        maps["prior_depth"] = np.where(usable, maps["prior_depth"], 0)
    if maps.keys() & {"prior_mask", "prior_normal", "prior_depth"}:
        maps["prior_mask"] = usable
    return Maps(rgb, **maps)  # type: ignore[misc, arg-type]


def resize_map(values: np.ndarray, size: Size, exact: bool) -> np.ndarray:
    """Photos are averaged over areas, and other maps blended. `exact` takes the nearest value, as across an edge."""
    if values.shape[:2] == size:
        return values
    if values.dtype == np.uint8:
        # Pillow's box takes whole pixels, which at a fractional ratio would shift some by a part of one.
        whole = values.shape[0] % size[0] == values.shape[1] % size[1] == 0
        resample = Image.Resampling.BOX if whole else Image.Resampling.LANCZOS
        return np.array(Image.fromarray(values).resize(size[::-1], resample))
    resample = Image.Resampling.NEAREST if exact else Image.Resampling.BILINEAR
    planes = np.moveaxis(np.atleast_3d(values).astype(np.float32), -1, 0)
    smaller = np.stack([np.asarray(Image.fromarray(plane).resize(size[::-1], resample)) for plane in planes], -1)
    return smaller.reshape(size + values.shape[2:])


@functools.lru_cache(maxsize=4)  # most captures have one camera
def _grid(lens: Lens, intrinsics: bytes, pinhole: bytes, size: Size) -> torch.Tensor:
    source, target = (np.frombuffer(matrix).reshape(3, 3) for matrix in (intrinsics, pinhole))
    return torch.from_numpy(undistortion_grid(lens, source, target, size))[None]


def _resample(values: np.ndarray, grid: torch.Tensor, exact: bool) -> np.ndarray:
    is_photo = values.dtype == np.uint8
    mode = "nearest" if exact else "bicubic" if is_photo else "bilinear"
    planes = torch.tensor(np.atleast_3d(values), dtype=torch.float32).permute(2, 0, 1)[None]
    sampled = F.grid_sample(planes, grid, mode, "border", align_corners=False)[0].permute(1, 2, 0)
    return (sampled.round().clamp(0, 255).byte() if is_photo else sampled).numpy().reshape(values.shape)


def _same_shape(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether one size is the other, resized and rounded."""
    small, large = sorted((a, b), key=max)
    zoom = max(small) / max(large)
    return all(abs(side - zoom * other) <= 1.5 for side, other in zip(small, large, strict=True))


def _spell(size: Size) -> str:
    return f"{size[1]}x{size[0]}"
