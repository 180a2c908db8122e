"""Rays through pixels. B images, R rays per image; all vectors are in the normalised world."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from toolkit.surface.kernels.fusing import fused


class Rays(NamedTuple):
    """Rays with what the data says about them. A field that the data lacks is None."""

    images: Tensor | None  # (B,) training images; None for a held-out view
    rotations: Tensor  # (B, 3, 3) from camera axes
    origins: Tensor  # (B, R, 3)
    directions: Tensor  # (B, R, 3), unit length
    depth_per_distance: Tensor  # (B, R): z-depth gained per unit along the ray
    near: Tensor  # (B, R)
    far: Tensor  # (B, R)
    hit: Tensor  # (B, R): whether the ray passes through the bounds
    rgb: Tensor  # (B, R, 3) in [0, 1]
    usable: Tensor  # (B, R): false where the data says to ignore the pixel
    prior_mask: Tensor  # (B, R): where the two priors may be used
    prior_normal: Tensor | None  # (B, R, 3)
    prior_depth: Tensor | None  # (B, R): z-depth up to a scale and shift per image
    sensor_distance: Tensor | None  # (B, R): measured distance along the ray, 0 where unknown
    object_mask: Tensor | None  # (B, R): the share of the pixel that the object covers
    aligned_distance: Tensor | None = None  # (B, R): like the sensor's, from depth priors aligned across views
    depth_confidence: Tensor | None = None  # (B, R) from 0 to 1, in either distance

    @property
    def expected_distance(self) -> Tensor | None:
        return self.aligned_distance if self.sensor_distance is None else self.sensor_distance

    def take(self, rows: slice) -> "Rays":
        return Rays(*(None if field is None else field[rows] for field in self))  # type: ignore[arg-type]

    def coverage(self, accelerator: Accelerator | None = None) -> dict[str, Tensor]:
        """The share of these rays that each kind of loss applies to; with an `accelerator`, of all processes' rays."""
        masks = {"usable": self.usable, "hit": self.hit, "prior": self.prior_mask}
        if self.sensor_distance is not None:
            masks["sensor"] = self.sensor_distance > 0
        shares = torch.stack(torch.broadcast_tensors(*masks.values())).flatten(1).mean(1, dtype=torch.float32)
        if accelerator is not None and accelerator.num_processes > 1:
            shares = accelerator.reduce(shares, "mean")  # one collective for all
        return dict(zip(masks, shares.unbind(), strict=True))

    def points_at(self, distances: Tensor) -> Tensor:
        """(B, R, S) to (B, R, S, 3)."""
        return _points_at(distances, self.origins, self.directions)

    def cosines(self, normals: Tensor) -> Tensor:
        """n·d (B, R, S) for the unit normals (B, R, S, 3) at the rays' samples."""
        return _cosines(normals, self.directions)


@fused("rendering.points_at", "s, 3, 3 -> s 3")
def _points_at(distances: Tensor, origins: Tensor, directions: Tensor) -> Tensor:
    return torch.addcmul(origins[..., None, :], distances[..., None], directions[..., None, :])


@fused("rendering.cosines", "s 3, 3 -> s", gradients=2)
def _cosines(normals: Tensor, directions: Tensor) -> Tensor:
    return (normals * directions[..., None, :]).sum(-1)


def camera_directions(intrinsics: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Unit directions (B, R, 3) in OpenCV camera axes, through pixel centres, for intrinsics (B, 3, 3)."""
    k = intrinsics[..., None]
    y = (rows + 0.5 - k[:, 1, 2]) / k[:, 1, 1]
    x = (columns + 0.5 - k[:, 0, 2] - k[:, 0, 1] * y) / k[:, 0, 0]
    return F.normalize(torch.stack([x, y, torch.ones_like(x)], -1), dim=-1)


def rotate(rotations: Tensor, vectors: Tensor) -> Tensor:
    """(B, 3, 3) times (B, R, 3). Not a matmul, which TF32 would round by a pixel or more."""
    return (rotations[:, None] * vectors[..., None, :]).sum(-1)


def intersect_box(origins: Tensor, directions: Tensor, box: Tensor) -> tuple[Tensor, Tensor]:
    """Entry and exit distances for a box given as (2, 3) corners. A ray that misses it has entry > exit."""
    directions = torch.where(directions == 0, 1e-12, directions)
    to_low, to_high = (box[0] - origins) / directions, (box[1] - origins) / directions
    return torch.minimum(to_low, to_high).amax(-1), torch.maximum(to_low, to_high).amin(-1)


def intersect_sphere(origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Entry and exit distances for the unit sphere. A ray that misses it has entry = exit."""
    closest = -(origins * directions).sum(-1)
    half_chord = (closest**2 - origins.square().sum(-1) + 1).clamp(min=0).sqrt()
    return closest - half_chord, closest + half_chord
