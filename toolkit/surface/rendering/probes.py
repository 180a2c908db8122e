"""The points of each ray at which the smoothness and curvature losses query the SDF. B images, R rays, S samples."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.common.randomness import Noise
from toolkit.surface.fields.sdf import SignedDistanceField
from toolkit.surface.kernels.fusing import fused
from toolkit.surface.kernels.noise import rand, randn

_NEIGHBOUR_REACH = 0.01


class Probes(NamedTuple):
    """Two points per ray: one of its samples, and one uniform in the cube."""

    gradients: Tensor  # (B, R, 2, 3)
    neighbour_gradients: Tensor  # (B, R, 2, 3), a short way along the level set
    laplacians: Tensor | None  # (B, R), at the sample only


def probe(
    sdf: SignedDistanceField, samples: Tensor, valid: Tensor | None, noise: Noise, curvature: bool = True
) -> Probes:
    """`samples` are the rays' points, (B, R, S, 3). Those that are not `valid` come first."""
    rays = samples.shape[1]
    where, reach = rand(noise, "probes", rays, 6).split([4, 2], -1)
    points = _probe_points(samples, where, 0 if valid is None else (~valid).sum(-1, keepdim=True))
    geometry, random = sdf(points), randn(noise, "tangents", rays, 2, 3)
    neighbours = _along_level_set(points, geometry.gradient.detach(), random, _NEIGHBOUR_REACH * reach)
    laplacians = sdf.laplacian(points[:, :, 0], geometry.sdf[:, :, 0]) if curvature else None
    return Probes(geometry.gradient, sdf(neighbours).gradient, laplacians)


@fused("rendering.probe_points", "s 3, 4, - -> 2 3")
def _probe_points(samples: Tensor, uniform: Tensor, padding: Tensor | int) -> Tensor:
    choice, anywhere = uniform.split([1, 3], -1)
    on_ray = samples.take_along_dim((padding + (choice * (samples.shape[2] - padding)).long())[..., None], dim=2)
    return torch.cat([on_ray, 2 * anywhere[:, :, None] - 1], 2)


@fused("rendering.along_level_set", "3, 3, 3, . -> 3")
def _along_level_set(points: Tensor, gradients: Tensor, random: Tensor, reach: Tensor) -> Tensor:
    return points + reach[..., None] * F.normalize(torch.linalg.cross(gradients, random), dim=-1)
