"""Where to shade along a ray."""

import torch

from toolkit.surface.rendering.samplers.base import Sampler
from toolkit.surface.rendering.samplers.cached import CachedSampler
from toolkit.surface.rendering.samplers.error_bounded import ErrorBoundedSampler
from toolkit.surface.rendering.samplers.hierarchical import HierarchicalSampler
from toolkit.surface.rendering.samplers.occupancy import OccupancySampler
from toolkit.surface.settings import SamplerSettings


def make_sampler(settings: SamplerSettings, density: str, device: torch.device) -> Sampler:
    """The sampler that `settings.kind` names, for a density of that kind."""
    if settings.kind == "error_bounded":
        return ErrorBoundedSampler(**dict(settings.error_bounded))
    if settings.kind == "hierarchical":
        return HierarchicalSampler(**dict(settings.hierarchical))
    if settings.kind == "occupancy":
        return OccupancySampler(device, density, **dict(settings.occupancy))
    return CachedSampler(device, **dict(settings.cached))
