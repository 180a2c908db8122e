"""The fast sampler. B images, R rays per image, S samples per ray."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.surface.density import SMALLEST_EXPONENT, laplace_density
from toolkit.surface.rays import Rays
from toolkit.surface.samplers.base import POINTS_PER_CHUNK, Field, Sampler, Samples, cell_indices
from toolkit.training.randomness import Noise

_LOOKUPS = 64
_HIDDEN_SHARE = 0.1  # how densely space behind a surface is sampled, next to space in front of it


class CachedSampler(Sampler):
    """Narrows down in three stages: look-ups in a coarse copy of the SDF, queries of the SDF, shaded samples.

    Half of the queries and a quarter of the samples are spread evenly over the visible part of the ray,
    because a thin part cannot appear where nothing is sampled.
    """

    def __init__(
        self, device: torch.device, queries: int = 32, samples: int = 17, resolution: int = 64, refresh_every: int = 50
    ) -> None:
        self._queries, self._samples, self._refresh_every = queries, samples, refresh_every
        self._cache = torch.zeros((resolution,) * 3, device=device)

    @torch.no_grad()
    def refresh(self, sdf: Field, step: int, beta: Tensor | float) -> None:
        if step % self._refresh_every == 0:
            side = len(self._cache)
            axis = (torch.arange(side, device=self._cache.device) + 0.5) * (2 / side) - 1
            centres = torch.cartesian_prod(axis, axis, axis)
            self._cache = torch.cat([sdf(chunk) for chunk in centres.split(POINTS_PER_CHUNK)]).view_as(self._cache)

    @torch.no_grad()
    def __call__(self, sdf: Field, rays: Rays, beta: Tensor | float, noise: Noise | None = None) -> Samples:
        device = rays.far.device
        near, far = rays.near[..., None], rays.far[..., None]
        if noise is None:
            jitter = torch.full((*rays.far.shape, 3), 0.5, device=device)
        else:
            jitter = noise.rand("along the ray", rays.far.shape[1], 3)

        edges = torch.lerp(near, far, torch.linspace(0, 1, _LOOKUPS + 1, device=device))
        cached = self._look_up(rays.points_at(edges[..., :-1] + jitter[..., :1] * (far - near) / _LOOKUPS))
        blur = beta + 1 / len(self._cache)
        visible = _exp(cached.cummin(-1).values.clamp(max=0) / blur)
        mass = _normalized(_exp(-cached.abs() / blur) * visible) + _normalized(visible + _HIDDEN_SHARE)
        queries = draw_from_intervals(edges, mass, self._queries, jitter[..., 1:2])

        edges = torch.cat([near, queries, far], -1)
        values = sdf(rays.points_at(queries))
        values = torch.cat([values[..., :1], values, values[..., -1:]], -1)
        lengths = edges.diff(dim=-1)
        optical_depths = _mean_density(values, beta) * lengths
        # The root of the transmittance keeps samples on what lies behind a surface that is still faint.
        visible = _exp(-0.5 * F.pad(optical_depths[..., :-1].cumsum(-1), (1, 0)))
        opacity = -torch.expm1(-_mean_density(values, 2 * beta) * lengths)
        mass = 3 * _normalized(opacity * visible) + _normalized((visible + _HIDDEN_SHARE) * lengths)
        if noise is None or rays.sensor_distance is None:
            distances = draw_from_intervals(edges, mass, self._samples - 1, jitter[..., 2:])
            return Samples.up_to(torch.cat([distances, far], -1), rays.far)

        # In training, a measured surface gets samples of its own, whether or not the SDF has found it.
        distances = draw_from_intervals(edges, mass, self._samples - 4, jitter[..., 2:])
        offsets = noise.rand("near the measurement", rays.far.shape[1], 3)
        measured = rays.sensor_distance[..., None]
        around = (measured + (2 * offsets - 1) * blur).clamp(near, far)
        around = torch.where(measured > 0, around, torch.lerp(near, far, offsets))
        return Samples.up_to(torch.cat([distances, around, far], -1).sort(-1).values, rays.far)

    def _look_up(self, points: Tensor) -> Tensor:
        cells = cell_indices(points, len(self._cache))
        return self._cache.view(-1).index_select(0, cells.flatten()).view(cells.shape)

    def state_dict(self) -> dict[str, Tensor]:
        return {"cache": self._cache}


def draw_from_intervals(edges: Tensor, mass: Tensor, count: int, jitter: Tensor) -> Tensor:
    """Ascending samples (..., count) at evenly spaced quantiles, offset by `jitter` (..., 1) in [0, 1)."""
    cumulative = F.pad(mass.cumsum(-1), (1, 0))
    quantiles = (torch.arange(count, device=edges.device) + jitter) * (cumulative[..., -1:] / count)
    upper = torch.searchsorted(cumulative, quantiles, right=True).clamp(1, mass.shape[-1])
    lower = upper - 1
    within = (quantiles - cumulative.gather(-1, lower)) / mass.gather(-1, lower).clamp(min=1e-12)
    return torch.lerp(edges.gather(-1, lower), edges.gather(-1, upper), within.clamp(0, 1))


def _mean_density(sdf: Tensor, beta: Tensor | float) -> Tensor:
    """The Laplace density averaged exactly over each interval, for an SDF that is linear between samples."""
    antiderivative = F.relu(-sdf) / beta + 0.5 * _exp(-sdf.abs() / beta)
    rise = sdf.diff(dim=-1)
    exact = -antiderivative.diff(dim=-1) / rise
    return torch.where(rise.abs() > 0.01 * beta, exact, laplace_density(sdf[..., 1:], beta)).clamp(min=0)


def _exp(exponent: Tensor) -> Tensor:
    return exponent.clamp(min=SMALLEST_EXPONENT).exp()


def _normalized(mass: Tensor) -> Tensor:
    return mass / mass.sum(-1, keepdim=True).clamp(min=1e-30)
