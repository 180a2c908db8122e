"""Cutting from a fused volume what lies outside the object's masks. I images, N points."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from toolkit.images.threads import in_threads
from toolkit.scenes.frames import Frame, evenly_spaced, resize_map
from toolkit.scenes.fusion.tsdf import BLOCK
from toolkit.scenes.fusion.volume import Volume
from toolkit.scenes.lens import resized
from toolkit.scenes.thumbnails import Thumbnails

_MOST_FRAMES, _POINTS_PER_TASK = 16, 2**16
_SLACK = 1.5  # in pixels of a thumbnail


def within_masks(volume: Volume, frames: Sequence[Frame]) -> Volume:
    """A point that lies d beside a mask is at least d from the object. Two views must say so, as one may be wrong."""
    frames, outlines = evenly_spaced(frames, _MOST_FRAMES), []
    for frame, (height, width) in zip(frames, Thumbnails.sizes_of(frames).tolist(), strict=True):
        mask = frame.load().object_mask
        if mask is not None and (covered := resize_map(mask, (height, width), False) > 0.1).any():
            intrinsics = resized(frame.intrinsics, frame.size, (height, width))
            pixels = ndimage.distance_transform_edt(~covered) - ndimage.distance_transform_edt(covered) - _SLACK
            angles = np.pad(pixels / intrinsics[0, 0], 1, constant_values=-1).astype(np.float32)
            outlines.append((angles, (intrinsics @ np.linalg.inv(frame.camera_to_world)[:3]).astype(np.float32)))

    def outside(points: np.ndarray) -> np.ndarray:
        largest, second = np.full((2, len(points)), -np.inf, np.float32)
        for angles, projection in outlines:
            x, y, z = np.einsum("ij,nj->in", projection[:, :3], points) + projection[:, 3:]
            z = z.clip(min=1e-6)
            beside = z * ndimage.map_coordinates(angles, [y / z + 0.5, x / z + 0.5], order=1, cval=-1)
            beside[z <= 1e-6] = -np.inf
            largest, second = np.maximum(largest, beside), np.maximum(second, np.minimum(largest, beside))
        return second

    def carved(values: np.ndarray, cells: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        points = (volume.lattice.origin + volume.lattice.cell * cells).astype(np.float32)
        parts, values = np.array_split(points, len(points) // _POINTS_PER_TASK + 1), values.copy()
        values[chosen] = np.maximum(values[chosen], np.concatenate(list(in_threads(outside, parts, "carving"))))
        return values

    everywhere, solid = np.ones(volume.coarse.shape, bool), volume.fine < volume.lattice.cell
    voxels = np.argwhere(solid)
    coarse = carved(volume.coarse, BLOCK * np.argwhere(everywhere), everywhere)
    fine = carved(volume.fine, BLOCK * volume.blocks[voxels[:, 0]] + voxels[:, 1:], solid)
    return volume._replace(coarse=coarse, fine=fine, thin=volume.thin[outside(volume.thin) < 0])
