"""Frames packed into flat tensors on the training device, from which a step gathers only its rays."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.images.threads import in_threads
from toolkit.scenes.scene import Scene
from toolkit.surface.cameras.rays import Rays, camera_directions, intersect_box, intersect_sphere, rotate
from toolkit.surface.kernels.dispatch import as_array, kernel_fits, step_kernels

if TYPE_CHECKING:
    from toolkit.scenes.frames import Frame

# How each map is stored: type, shape per pixel, and the value for a frame that lacks it.
_STORAGE = {
    "rgb": (torch.uint8, (3,), 0),
    "prior_depth": (torch.float32, (), 0),
    "prior_normal": (torch.float16, (3,), 0),
    "prior_mask": (torch.bool, (), False),
    "sensor_depth": (torch.float32, (), 0),
    "depth_confidence": (torch.float16, (), 1),
    "object_mask": (torch.float16, (), 1),
    "pixel_mask": (torch.bool, (), True),
}
_NEAREST = 1e-3  # in front of a camera


def look_up(packed: Tensor, pixels: Tensor, device: torch.device) -> Tensor:
    """`packed[pixels]`, brought to `device`."""
    values = packed.index_select(0, pixels.flatten().to(packed.device)).unflatten(0, pixels.shape)
    return values.to(device, non_blocking=True)


def _world_normals(stored: Tensor, poses: Tensor) -> tuple[Tensor, Tensor]:
    """Unit normals (B, R, 3) from stored ones in camera axes, and whether those are known."""
    if kernel_fits(poses) and len(stored) == len(poses):  # on a CPU; delete this branch to run the rest
        results = np.empty(stored.shape, np.float32), np.empty(stored.shape[:-1], bool)
        step_kernels("rays").world_normals(as_array(stored.view(torch.uint16)), as_array(poses), *results)
        return torch.from_numpy(results[0]), torch.from_numpy(results[1])
    return rotate(poses[:, :3, :3], F.normalize(stored.float(), dim=-1)), (stored != 0).any(-1)


class Views:
    """Frames' photos and maps on a device. A pixel's index is its image's entry in `first_pixels`,
    plus row · width + column.

    Where the scene has object masks, `backdrop` is the grey level that replaces all but the object.
    With `stream`, the pixels stay on the host; by default they do if they would fill half of a GPU's free memory.
    """

    def __init__(
        self,
        scene: Scene,
        frames: Sequence["Frame"],
        device: torch.device,
        backdrop: float | None = None,
        stream: bool | None = None,
    ) -> None:
        def stack(arrays: list[np.ndarray]) -> Tensor:
            return torch.as_tensor(np.array(arrays), dtype=torch.float32, device=device)

        self.frames, self.device, self.masked = frames, device, "pixel_mask" in scene.maps
        self._sphere, self._near_far, self._backdrop = scene.sphere, scene.near_far, backdrop
        counts = [math.prod(frame.size) for frame in frames]
        self.fewest_pixels, self.pixels = min(counts, default=0), sum(counts)
        self.pixel_counts = torch.tensor(counts, dtype=torch.long, device=device)
        self.first_pixels = self.pixel_counts.cumsum(0) - self.pixel_counts
        self.sizes = torch.tensor([frame.size for frame in frames], device=device).view(-1, 2)  # height, width
        self.intrinsics = stack([frame.intrinsics for frame in frames])
        self.poses = stack([frame.camera_to_world for frame in frames])
        self._box = stack(list(scene.box))
        kept: dict[str, Any] = {name: kind for name, kind in _STORAGE.items() if name == "rgb" or name in scene.maps}
        self._extra = sorted(scene.maps - _STORAGE.keys()) if frames else []
        for name, values in (frames[0].load().extra if self._extra else {}).items():
            kept[name] = torch.tensor(values[:0]).dtype, values.shape[2:], 0
        self._extra = [name for name in self._extra if name in kept]  # a run's cameras alone have none
        if stream is None:
            map_bytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape, _ in kept.values())
            pixel_bytes = map_bytes + 4  # and the angle map's float
            stream = device.type == "cuda" and self.pixels * pixel_bytes > torch.cuda.mem_get_info(device)[0] / 2
        self.depth_fits: Tensor | None = None  # (images, 2): an offset and a gain for each depth prior, or zeros
        self.storage = torch.device("cpu") if stream else device
        self._maps = {
            name: torch.full((self.pixels, *shape), absent, dtype=dtype, device=self.storage)
            for name, (dtype, shape, absent) in kept.items()
        }

        def pack(frame: "Frame", first: int) -> None:  # one frame at a time, so that nothing is held twice
            maps = frame.load()
            for name, packed in self._maps.items():
                if (values := maps.extra[name] if name in self._extra else getattr(maps, name)) is not None:
                    packed[first : first + math.prod(frame.size)] = torch.tensor(values).flatten(0, 1)

        firsts = np.cumsum([0, *counts]).tolist()
        list(in_threads(lambda index: pack(frames[index], firsts[index]), range(len(frames)), "loading pixels"))

    def __len__(self) -> int:
        return len(self.frames)

    def rays(self, images: Tensor, pixels: Tensor) -> Rays:
        """The rays of images (B,) through their pixels (B, R)."""
        poses = self.poses[images]
        directions, depth_per_distance, near, far, hit = self._cast(
            images, poses, pixels - self.first_pixels[images, None]
        )
        rotations, origins = poses[:, :3, :3], poses[:, None, :3, 3].expand_as(directions)

        stored_at = pixels.to(self.storage)
        maps = {name: look_up(packed, stored_at, self.device) for name, packed in self._maps.items()}
        rgb, usable = maps["rgb"] / 255, maps.get("pixel_mask", torch.ones_like(hit))
        prior_mask = maps.get("prior_mask", usable) & usable & hit
        normals, sensor, covered = maps.get("prior_normal"), maps.get("sensor_depth"), maps.get("object_mask")
        if normals is not None:
            normals, known = _world_normals(normals, poses)
            prior_mask = prior_mask & known
        if covered is not None:
            covered = covered.float()
            prior_mask = prior_mask & (covered > 0.5)
            if self._backdrop is not None:
                rgb = self._backdrop + covered[..., None] * (rgb - self._backdrop)
                sensor = None if sensor is None else sensor * (covered > 0.5)
        aligned = None
        if self.depth_fits is not None:
            offsets, gains = self.depth_fits[images, :, None].unbind(1)
            aligned = (offsets + gains * maps["prior_depth"]).clamp(min=0) / depth_per_distance * prior_mask
        return Rays(
            images,
            rotations,
            origins,
            directions,
            depth_per_distance,
            near,
            far,
            hit,
            rgb,
            usable,
            prior_mask,
            prior_normal=normals,
            prior_depth=maps.get("prior_depth"),
            sensor_distance=None if sensor is None else sensor / depth_per_distance * (usable & hit),
            object_mask=covered,
            aligned_distance=aligned,
            depth_confidence=maps["depth_confidence"].float() if "depth_confidence" in maps else None,
            maps={name: maps[name] for name in self._extra} or None,
        )

    def project(self, images: Tensor, points: Tensor, poses: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Where images (B,) see points (B, N, 3): positions (B, N, 2), z-depths (B, N), and whether they are in view.

        A position is (x, y) in pixels, whose centres lie at +½. It is differentiable in the points, and in any
        `poses` (B, 4, 4) that stand in for the images' own.
        """
        poses = self.poses[images] if poses is None else poses
        projected = rotate(self.intrinsics[images], rotate(poses[:, :3, :3].mT, points - poses[:, None, :3, 3]))
        depths = projected[..., 2]
        positions = projected[..., :2] / depths.clamp(min=_NEAREST)[..., None]
        within = (positions >= 0) & (positions < self.sizes[images, None].flip(-1))
        return positions, depths, within.all(-1) & (depths > _NEAREST)

    def pixels_at(self, images: Tensor, positions: Tensor) -> Tensor:
        """The pixels (B, N) of images (B,) that hold positions (B, N, 2), or else the nearest at the border."""
        sizes = self.sizes[images, None].flip(-1)
        columns, rows = positions.detach().nan_to_num().clamp(min=0).minimum(sizes - 1).long().unbind(-1)
        return self.first_pixels[images, None] + rows * sizes[..., 0] + columns

    def sample(self, name: str, images: Tensor, positions: Tensor) -> Tensor:
        """A map of images (B,) at positions (B, N, 2), as (B, N) or (B, N, C): "rgb", "grey", or one in `scene.maps`.

        It is bilinear and differentiable in the positions, but masks and integers are the nearest pixel's.
        Grey is the green channel, which holds most of the luminance at a third of the look-ups.
        """
        photo, packed = name in ("rgb", "grey"), self._maps["rgb"][:, 1] if name == "grey" else self._maps[name]
        if not photo and not packed.is_floating_point():
            return look_up(packed, self.pixels_at(images, positions), self.device)
        height, width = self.sizes[images, :, None].unbind(1)
        x, y = (positions - 0.5).nan_to_num().clamp(min=0).unbind(-1)
        x, y = x.minimum(width - 1), y.minimum(height - 1)
        column, row = x.long().minimum(width - 2), y.long().minimum(height - 2)
        first = self.first_pixels[images, None] + row * width + column
        corners = torch.stack([first, first + 1, first + width, first + (width + 1)])
        a, b, c, d = look_up(packed, corners, self.device).to(positions.dtype)
        x, y = (share.view(*share.shape, *[1] * (packed.ndim - 1)) for share in (x - column, y - row))
        return torch.lerp(torch.lerp(a, b, x), torch.lerp(c, d, x), y) / (255 if photo else 1)

    @torch.no_grad()
    def neighbours(self, count: int) -> Tensor:
        """(I, count): for each view, the others that see most of its surface from 5° to 45° away, the best first.

        The surface is its measured or aligned depth, or else lies halfway through the bounds. Nothing is occluded.
        """
        if not 0 < count < len(self):
            raise InputError(f"Each of {len(self)} views has up to {len(self) - 1} neighbours, not {count}.")
        images, steps = torch.arange(len(self), device=self.device), (torch.arange(8, device=self.device) + 0.5) / 8
        rays = self.rays(
            images, self.pixels_at(images, torch.cartesian_prod(steps, steps) * self.sizes[:, None].flip(-1))
        )
        distances, expected = (rays.near + rays.far) / 2, rays.expected_distance
        distances = distances if expected is None else expected.where(expected > 0, distances)
        scores = []
        for points, directions in zip(
            rays.origins + distances[..., None] * rays.directions, rays.directions, strict=True
        ):
            seen = self.project(images, points.expand(len(self), -1, -1))[2]  # (I, 64)
            cosines = (F.normalize(points - self.poses[:, None, :3, 3], dim=-1) * directions).sum(-1)
            degrees = cosines.clamp(-1, 1).acos().rad2deg()
            scores.append((seen * (degrees / 5).clamp(max=1) * (2 - degrees / 45).clamp(0, 1)).mean(1))
        return torch.stack(scores).fill_diagonal_(-1).topk(count).indices

    def _cast(self, images: Tensor, poses: Tensor, within_image: Tensor) -> tuple[Tensor, ...]:
        """The rays' directions, z-depths per distance, near, far and hit."""
        widths, intrinsics, shape = self.sizes[images, 1], self.intrinsics[images], within_image.shape
        if kernel_fits(poses) and shape[:-1] == images.shape:  # on a CPU; delete this branch to run the rest
            results = np.empty((*shape, 3), np.float32), *np.empty((3, *shape), np.float32), np.empty(shape, bool)
            inputs = map(as_array, (within_image, widths, intrinsics, poses, self._box))
            step_kernels("rays").cast(*inputs, self._sphere, *map(float, self._near_far or (0, math.inf)), *results)
            return tuple(map(torch.from_numpy, results))
        in_camera = camera_directions(intrinsics, within_image // widths[:, None], within_image % widths[:, None])
        directions = rotate(poses[:, :3, :3], in_camera)
        return directions, in_camera[..., 2], *self._limits(poses[:, None, :3, 3].expand_as(directions), directions)

    def _limits(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A ray that misses the bounds gets no length, where it passes them. Its background starts there."""
        near, far = (
            intersect_sphere(origins, directions) if self._sphere else intersect_box(origins, directions, self._box)
        )
        nearest, farthest = self._near_far or (0, math.inf)
        near, far = near.clamp(min=nearest), far.clamp(max=farthest)
        hit, passing = near < far, -(origins * directions).sum(-1).clamp(max=-0.1)
        return torch.where(hit, near, passing), torch.where(hit, far, passing), hit
