"""Frames packed into flat tensors on the training device, from which a step gathers only its rays."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.surface.rays import Rays, camera_directions, intersect_box, rotate
from toolkit.surface.scenes.scene import Frame


class Views:
    """A pixel's index is its image's entry in `first_pixels`, plus row · width + column."""

    def __init__(self, frames: Sequence[Frame], box: np.ndarray, device: torch.device) -> None:
        def stack(arrays: list[np.ndarray]) -> Tensor:
            return torch.as_tensor(np.stack(arrays), dtype=torch.float32, device=device)

        def pack(name: str, dtype: type) -> Tensor | None:
            maps = [getattr(frame, name) for frame in frames]
            if maps[0] is None:
                return None
            flat: np.ndarray = np.concatenate([image.reshape(-1, *image.shape[2:]) for image in maps], dtype=dtype)
            return torch.from_numpy(flat).to(device)

        self.sizes = [frame.size for frame in frames]
        counts = [height * width for height, width in self.sizes]
        self.fewest_pixels = min(counts)
        self.pixel_counts = torch.tensor(counts, device=device)
        self.first_pixels = self.pixel_counts.cumsum(0) - self.pixel_counts
        self._widths = torch.tensor([width for _, width in self.sizes], device=device)
        self._intrinsics = stack([frame.intrinsics for frame in frames])
        self._poses = stack([frame.camera_to_world for frame in frames])
        self._box = stack(list(box))
        self.rgb = torch.from_numpy(np.concatenate([frame.rgb.reshape(-1, 3) for frame in frames])).to(device)
        self._prior_mask = pack("prior_mask", np.bool_)
        self._prior_normal = pack("prior_normal", np.float16)
        self._prior_depth = pack("prior_depth", np.float32)
        self._sensor_depth = pack("sensor_depth", np.float32)

    def __len__(self) -> int:
        return len(self.sizes)

    def rays(self, images: Tensor, pixels: Tensor) -> Rays:
        """The rays of images (B,) through their pixels (B, R)."""
        within_image, widths = pixels - self.first_pixels[images, None], self._widths[images, None]
        in_camera = camera_directions(self._intrinsics[images], within_image // widths, within_image % widths)
        rotations, centres = self._poses[images, :3, :3], self._poses[images, None, :3, 3]
        directions = rotate(rotations, in_camera)
        origins = centres.expand_as(directions)
        _, far = intersect_box(origins, directions, self._box)  # a scene's box holds its cameras
        depth_per_distance = in_camera[..., 2]
        normals, depths, sensor = self._prior_normal, self._prior_depth, self._sensor_depth
        return Rays(
            images,
            origins,
            directions,
            depth_per_distance,
            near=torch.zeros_like(far),
            far=far,
            rgb=self.rgb[pixels] / 255,
            prior_mask=torch.ones_like(far, dtype=torch.bool) if self._prior_mask is None else self._prior_mask[pixels],
            prior_normal=None if normals is None else rotate(rotations, F.normalize(normals[pixels].float(), dim=-1)),
            prior_depth=None if depths is None else depths[pixels],
            sensor_distance=None if sensor is None else sensor[pixels] / depth_per_distance,
        )
