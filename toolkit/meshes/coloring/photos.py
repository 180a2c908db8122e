"""A frame as a source of colour: a small copy of its photo, what it sees of the mesh, and its corrections."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from toolkit.meshes.painting import Sight
from toolkit.meshes.raster import rasterize
from toolkit.meshes.visibility import project
from toolkit.scenes.filters import blurred
from toolkit.scenes.frames import Frame, resize_map
from toolkit.scenes.lens import resized

_LONGEST_SIDE = 400
_BLUR = 1.2  # of the copy by which outliers are found, in pixels
_CORRECTION_CELLS = 12  # along that side
_DEPTH_STEP = 0.06  # between neighbouring pixels, as a share of the depth: a silhouette
_MASK_RAMP, _BORDER_RAMP = 0.012, 0.08  # over which a photo fades in, as shares of its longer side


@dataclass
class Photo:
    frame: Frame
    sight: Sight
    rgb: np.ndarray  # (H, W, 3) uint8
    usability: np.ndarray  # (H, W, 1) uint8: 0 under a mask, and low at the picture's border
    distance: float  # the typical depth
    shifts: np.ndarray  # (h, w, 2): where the photo really shows what the camera should, in shares of its sides
    log_gains: np.ndarray  # (h, w, 3)
    sharpness: float = 1.0  # relative to other photos of the same surface

    @property
    def corrections(self) -> np.ndarray:
        return np.concatenate([self.shifts, np.exp(self.log_gains)], -1).astype(np.float32)

    @cached_property
    def blurred(self) -> np.ndarray:
        """(H, W, 4): the colours and their usability."""
        channels = (blurred(self.rgb[..., channel].astype(np.float32), _BLUR, truncate=2) for channel in range(3))
        return np.stack([*(np.rint(values).astype(np.uint8) for values in channels), self.usability[..., 0]], -1)


def look_at(
    vertices: np.ndarray, faces: np.ndarray, frame: Frame, samples: int
) -> tuple[Photo, np.ndarray, np.ndarray]:
    """The photo, and about so many points (N, 3) that it shows of the mesh, with their faces (N,)."""
    zoom = min(_LONGEST_SIDE / max(frame.size), 1)
    size = max(round(frame.size[0] * zoom), 2), max(round(frame.size[1] * zoom), 2)
    intrinsics, pose = resized(frame.intrinsics, frame.size, size), frame.camera_to_world
    depth, nearest = rasterize(project(vertices, intrinsics, pose), faces, *size, True)
    projection = resized(intrinsics, size, (1, 1)) @ np.linalg.inv(pose)[:3]
    depth = depth.clip(max=1e6)
    sight = Sight(projection, pose[:3, 3].copy(), 1 / intrinsics[0, 0], depth, _clearance(depth))

    maps = frame.load()
    usable = np.ones(size, bool)
    for mask in (maps.pixel_mask, maps.object_mask):
        if mask is not None:
            usable &= resize_map(mask.astype(np.float32), size, False) > 0.9
    covered = np.flatnonzero((nearest >= 0) & usable)
    distance = float(np.median(depth.flat[covered])) if len(covered) else 1.0
    cells = tuple(max(round(_CORRECTION_CELLS * side / max(size)), 2) for side in size)
    shifts, log_gains = np.zeros((*cells, 2), np.float32), np.zeros((*cells, 3), np.float32)
    photo = Photo(frame, sight, resize_map(maps.rgb, size, False), _usability(usable), distance, shifts, log_gains)

    rows, columns = np.divmod(np.sort(np.random.default_rng(0).permutation(covered)[:samples]), size[1])
    rays = (
        np.column_stack([columns + 0.5, rows + 0.5, np.ones(len(rows))]) @ (pose[:3, :3] @ np.linalg.inv(intrinsics)).T
    )
    return photo, pose[:3, 3] + depth[rows, columns, None] * rays, nearest[rows, columns]


def _clearance(depth: np.ndarray) -> np.ndarray:
    steps = np.zeros(depth.shape, bool)
    for values, found in ((depth, steps), (depth.T, steps.T)):
        step = np.abs(np.diff(values, axis=0)) > _DEPTH_STEP * np.minimum(values[1:], values[:-1])
        found[1:] |= step
        found[:-1] |= step
    pixels = ndimage.distance_transform_cdt(~steps) if steps.any() else np.full(depth.shape, 255)
    return pixels.clip(max=255).astype(np.uint8)[..., None]


def _usability(usable: np.ndarray) -> np.ndarray:
    rows, columns = (np.minimum(np.arange(side) + 0.5, side - 0.5 - np.arange(side)) for side in usable.shape)
    border = 0.05 + 0.95 * (np.minimum(rows[:, None], columns) / (_BORDER_RAMP * max(usable.shape))).clip(max=1)
    return _as_bytes(border if usable.all() else border * _ramp(ndimage.minimum_filter(usable, 3), _MASK_RAMP))


def _ramp(inside: np.ndarray, share: float) -> np.ndarray:
    """0 outside, rising to 1 over this share of the longer side."""
    return (ndimage.distance_transform_cdt(inside) / max(share * max(inside.shape), 1)).clip(max=1)


def _as_bytes(shares: np.ndarray) -> np.ndarray:
    return np.rint(255 * shares).astype(np.uint8)[..., None]
