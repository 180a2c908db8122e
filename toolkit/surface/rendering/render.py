"""What rendering yields, for a batch of rays and for a whole view. B images, R rays per image, S samples per ray."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from toolkit.common.sharing import gather_parts, place_among_processes
from toolkit.surface.cameras.rays import Rays
from toolkit.surface.rendering.probes import Probes
from toolkit.surface.rendering.samplers.base import RaySamples

if TYPE_CHECKING:  # it loads SciPy, which a recipe's --help does not need
    from toolkit.surface.cameras.views import Views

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
    samples: RaySamples
    sdf: Tensor  # (B, R, S)
    sdf_gradients: Tensor  # (B, R, S, 3)
    probes: Probes | None  # in training only
    point_errors: tuple[Tensor, Tensor] | None  # distance and normal at sparse points, in training only
    start_errors: dict[str, Tensor] | None = None  # how far the SDF has left a fused start, in training only


Renderer = Callable[[Rays], Render]

_OF_RENDER = ("rgb", "opacity", "depth", "normal", "deflected_normal", "quaternion", "angle")
_OF_RAYS = {"photo": "rgb", **{name: name for name in ("usable", "prior_mask", "prior_depth", "prior_normal")}}


@torch.no_grad()
def render_view(
    renderer: Renderer, views: "Views", index: int, stride: int = 1, accelerator: Accelerator | None = None
) -> dict[str, np.ndarray]:
    """(H, W, ...) maps of every `stride`-th pixel: the render's per-ray fields, the photo and its priors.

    The view is rendered without an appearance code, like any new one. An `accelerator`'s processes share it.
    """
    size = views.frames[index].size
    pixels = torch.arange(math.prod(size), device=views.device).view(size)[::stride, ::stride]
    image = torch.tensor([index], device=views.device)
    rank, processes = place_among_processes(accelerator)
    chunks = (views.first_pixels[index] + pixels.reshape(1, -1)).split(_RAYS_PER_CHUNK, 1)
    parts = []
    for chunk in chunks[len(chunks) * rank // processes : len(chunks) * (rank + 1) // processes]:
        rays = views.rays(image, chunk)._replace(images=None)
        render = renderer(rays)
        part = {name: getattr(render, name) for name in _OF_RENDER}
        parts.append(part | {name: getattr(rays, field) for name, field in _OF_RAYS.items()})
    names = [name for name, values in parts[0].items() if values is not None] if parts else []
    own = {name: torch.cat([part[name][0] for part in parts]).cpu() for name in names}
    strips = gather_parts(accelerator, [own] if own else [])
    return {name: torch.cat([strip[name] for strip in strips]).unflatten(0, pixels.shape).numpy() for name in strips[0]}
