"""What rendering yields, for a batch of rays and for a whole view. B images, R rays per image, S samples per ray."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit.surface.probes import Probes
from toolkit.surface.rays import Rays
from toolkit.surface.samplers.base import Samples
from toolkit.surface.views import Views

_RAYS_PER_CHUNK = 1024


class Render(NamedTuple):
    rgb: Tensor  # (B, R, 3)
    opacity: Tensor  # (B, R), of what lies within the bounds
    depth: Tensor  # (B, R), z-depth
    normal: Tensor  # (B, R, 3), world axes
    deflected_normal: Tensor  # (B, R, 3)
    quaternion: Tensor | None  # (B, R, 4), of any length
    angle: Tensor  # (B, R), radians between the two normals
    foreground: Tensor  # (B, R): whether the ray crosses the surface
    samples: Samples
    sdf: Tensor  # (B, R, S)
    sdf_gradients: Tensor  # (B, R, S, 3)
    probes: Probes | None  # in training only
    point_errors: tuple[Tensor, Tensor] | None  # distance and normal at sparse points, in training only


Renderer = Callable[[Rays], Render]

_OF_RENDER = ("rgb", "opacity", "depth", "normal", "deflected_normal", "quaternion", "angle")
_OF_RAYS = {"photo": "rgb", **{name: name for name in ("usable", "prior_mask", "prior_depth", "prior_normal")}}


@torch.no_grad()
def render_view(renderer: Renderer, views: Views, index: int, stride: int = 1) -> dict[str, np.ndarray]:
    """(H, W, ...) maps of every `stride`-th pixel: the render's per-ray fields, the photo and its priors.

    The view is rendered without an appearance code, like any new one.
    """
    size = views.frames[index].size
    pixels = torch.arange(math.prod(size), device=views.device).view(size)[::stride, ::stride]
    image = torch.tensor([index], device=views.device)
    parts = []
    for chunk in (views.first_pixels[index] + pixels.reshape(1, -1)).split(_RAYS_PER_CHUNK, 1):
        rays = views.rays(image, chunk)._replace(images=None)
        render = renderer(rays)
        part = {name: getattr(render, name) for name in _OF_RENDER}
        parts.append(part | {name: getattr(rays, field) for name, field in _OF_RAYS.items()})
    return {
        name: torch.cat([part[name][0] for part in parts]).unflatten(0, pixels.shape).cpu().numpy()
        for name, values in parts[0].items()
        if values is not None
    }
