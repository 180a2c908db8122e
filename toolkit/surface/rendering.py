"""What rendering a batch of rays yields. B images, R rays per image, S samples per ray."""

from typing import NamedTuple

from torch import Tensor

from toolkit.surface.probes import Probes


class Render(NamedTuple):
    rgb: Tensor  # (B, R, 3)
    depth: Tensor  # (B, R), z-depth
    normal: Tensor  # (B, R, 3), world axes
    deflected_normal: Tensor  # (B, R, 3)
    angle: Tensor  # (B, R), radians between the two normals
    foreground: Tensor  # (B, R): whether the ray crosses the surface
    distances: Tensor  # (B, R, S)
    sdf: Tensor  # (B, R, S)
    sdf_gradients: Tensor  # (B, R, S, 3)
    probes: Probes | None  # in training only
