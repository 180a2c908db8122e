"""Small copies of frames, stacked on the host, for the geometry that is worked out before training.

I images, padded to H x W. N points.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from toolkit.images.threads import in_threads
from toolkit.scenes.frames import Frame, resize_map
from toolkit.scenes.lens import resized

LONGEST_SIDE = 320


@dataclass(frozen=True)
class Thumbnails:
    rgb: np.ndarray  # (I, H, W, 3) uint8
    usable: np.ndarray  # (I, H, W) bool: where the photo may be used
    depth: np.ndarray  # (I, H, W) float32: the sensor's, or else the prior
    weights: np.ndarray  # (I, H, W) float32: the depth's confidence, 0 where it is unknown
    sizes: np.ndarray  # (I, 2) height and width without the padding
    intrinsics: np.ndarray  # (I, 3, 3)
    poses: np.ndarray  # (I, 4, 4) camera to world

    @staticmethod
    def sizes_of(frames: Sequence[Frame], longest_side: float = LONGEST_SIDE) -> np.ndarray:
        return _shrunk(np.array([frame.size for frame in frames]), longest_side)

    @classmethod
    def of(cls, frames: Sequence[Frame], sensor: bool, longest_side: float = LONGEST_SIDE) -> "Thumbnails":
        sizes = cls.sizes_of(frames, longest_side)
        shape = len(frames), *sizes.max(0)
        rgb, usable = np.zeros((*shape, 3), np.uint8), np.zeros(shape, bool)
        depth, weights = np.zeros(shape, np.float32), np.zeros(shape, np.float32)

        def shrink(index: int) -> np.ndarray:
            frame, size = frames[index], (int(sizes[index, 0]), int(sizes[index, 1]))
            maps, part = frame.load(), np.s_[index, : size[0], : size[1]]
            rgb[part], usable[part] = resize_map(maps.rgb, size, False), True
            for mask in (maps.pixel_mask, maps.object_mask):
                if mask is not None:
                    usable[part] &= resize_map(mask, size, True) > 0.5
            if (values := maps.sensor_depth if sensor else maps.prior_depth) is not None:
                known = values > 0 if sensor else maps.prior_mask
                assert known is not None
                weight = known if maps.depth_confidence is None else known * maps.depth_confidence
                depth[part], weights[part] = resize_map(values, size, True), resize_map(weight, size, True)
                weights[part] *= usable[part]
                depth[part] *= weights[part] > 0
            return resized(frame.intrinsics, frame.size, size)

        intrinsics = np.stack(list(in_threads(shrink, range(len(frames)), "loading frames")))
        return cls(rgb, usable, depth, weights, sizes, intrinsics, np.stack([f.camera_to_world for f in frames]))

    def __len__(self) -> int:
        return len(self.rgb)

    def shrunk(self, longest_side: float) -> "Thumbnails":
        sizes = _shrunk(self.sizes, longest_side)
        if np.array_equal(sizes, self.sizes):
            return self
        rgb = self.resize(self.rgb, sizes, False)
        maps = (self.resize(values, sizes, True) for values in (self.usable, self.depth, self.weights))
        intrinsics = np.stack(list(map(resized, self.intrinsics, self.sizes, sizes)))
        return Thumbnails(rgb, next(maps), next(maps), next(maps), sizes, intrinsics, self.poses)

    def resize(self, maps: np.ndarray, sizes: np.ndarray, exact: bool) -> np.ndarray:
        """Maps (I, H, W, ...) of these views at other `sizes` (I, 2), padded alike."""
        return padded(
            [resize_map(self.own(maps, i), tuple(size), exact) for i, size in enumerate(sizes.tolist())], maps
        )

    def own(self, maps: np.ndarray, image: int) -> np.ndarray:
        """An image's map without the padding."""
        return np.ascontiguousarray(maps[image, : self.sizes[image, 0], : self.sizes[image, 1]])

    def take(self, images: np.ndarray | slice) -> "Thumbnails":
        return Thumbnails(*(getattr(self, field.name)[images] for field in fields(self)))

    @cached_property
    def centres(self) -> np.ndarray:
        return np.ascontiguousarray(self.poses[:, :3, 3])

    @cached_property
    def projections(self) -> np.ndarray:
        """(I, 3, 4): from a point to z-depth times (x, y, 1), where pixel centres lie at +½."""
        return self.intrinsics @ np.linalg.inv(self.poses)[:, :3]

    @cached_property
    def unprojections(self) -> np.ndarray:
        """(I, 3, 3): from (x, y, 1) to the direction that gains one unit of z-depth."""
        return self.poses[:, :3, :3] @ np.linalg.inv(self.intrinsics)

    def directions(self, images: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """(N, 3) for images (N,) and their positions (N, 2) as x, y."""
        matrices = self.unprojections.take(images, 0)
        return np.einsum("...ij,...j->...i", matrices[..., :2], pixels) + matrices[..., 2]

    def project(self, images: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Positions (N, 2) and z-depths (N,) of points (N, 3) in images (N,), and whether they are in view."""
        matrices = self.projections[images]
        projected = np.einsum("nij,nj->ni", matrices[:, :, :3], points) + matrices[:, :, 3]
        pixels = projected[:, :2] / projected[:, 2:].clip(min=1e-6)
        inside = (projected[:, 2] > 1e-6) & (pixels >= 0).all(1) & (pixels < self.sizes[images, ::-1]).all(1)
        return pixels, projected[:, 2], inside

    def lattice(self, columns: int) -> tuple[np.ndarray, np.ndarray]:
        """The images (N,) and centres (N, 2) of evenly spread pixels that have depth."""
        stride = max(max(self.depth.shape[1:]) // columns, 1)
        images, y, x = np.nonzero(self.weights[:, stride // 2 :: stride, stride // 2 :: stride])
        return images, np.column_stack([x, y]) * stride + stride // 2 + 0.5


def _shrunk(sizes: np.ndarray, longest_side: float) -> np.ndarray:
    return np.rint(sizes * (longest_side / sizes.max(1, keepdims=True)).clip(max=1)).astype(int).clip(min=2)


def padded(maps: Sequence[np.ndarray], like: np.ndarray | None = None) -> np.ndarray:
    """Maps of any sizes as (I, H, W, ...), with zeros below and to the right."""
    shape = len(maps), *np.max([values.shape for values in maps], 0)
    stack = np.zeros(shape, (maps[0] if like is None else like).dtype)
    for slot, values in zip(stack, maps, strict=True):
        slot[: values.shape[0], : values.shape[1]] = values
    return stack


def at(maps: np.ndarray, images: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """The values of maps (I, H, W, ...) at the nearest pixels to positions (N, 2)."""
    x, y = (pixels[:, axis].clip(0, maps.shape[2 - axis] - 1).astype(int) for axis in range(2))
    return maps[images, y, x]


def overlapping_views(views: Thumbnails, count: int) -> np.ndarray:
    """(I, count) other images that see much of each image's surface, from near to far; -1 where there are fewer."""
    images, pixels = views.lattice(10)
    points = views.centres[images] + at(views.depth, images, pixels)[:, None] * views.directions(images, pixels)
    neighbours = np.full((len(views), count), -1)

    def choose(image: int) -> None:
        own = points[images == image].T.copy()  # (3, N)
        x, y, z = np.moveaxis(views.projections[:, :, :3] @ own + views.projections[:, :, 3:], 1, 0)  # (I, N)
        inside = (z > 0) & (x >= 0) & (y >= 0) & (x < views.sizes[:, 1:] * z) & (y < views.sizes[:, :1] * z)
        rays = own - views.centres[..., None]  # (I, 3, N)
        lengths = np.sqrt(np.einsum("ian,ian->in", rays, rays)).clip(min=1e-12)
        angles = np.arccos((np.einsum("ian,an->in", rays, rays[image] / lengths[image]) / lengths).clip(-1, 1))
        # Parallax is worth more up to about 6°. Past 30°, the views share less and look less alike.
        worth = (inside * (angles / 0.1).clip(0.1, 1) * np.exp(-((angles / 0.6) ** 2))).mean(1)
        worth[image] = 0
        # A dense video's best views would all be alike, so they are spread over the best quarter.
        best = np.argsort(-worth, kind="stable")[: min((worth > 0.03).sum(), max(count, (worth > 0.1).sum() // 4))]
        chosen = best[np.linspace(0, len(best) - 1, min(count, len(best))).round().astype(int)]
        neighbours[image, : len(chosen)] = chosen

    list(in_threads(choose, np.unique(images).tolist(), "pairing views"))
    return neighbours
