"""VolSDF's sampler (Yariv et al. 2021), which refines until the opacity's error has a bound."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.common.randomness import Noise
from toolkit.surface.cameras.rays import Rays
from toolkit.surface.rendering.density import SMALLEST_EXPONENT, compositing_weights, laplace_density
from toolkit.surface.rendering.samplers.base import Field, RaySamples, Sampler, invert_cdf, merged, stratified

_TOLERANCE, _BISECTIONS = 0.1, 10


class ErrorBoundedSampler(Sampler):
    """Shades `samples` points drawn by weight, `extra` of the queries, and both ends of the ray.

    Each round finds the smallest β₊ ≥ β at which `_error_bound` is at most 0.1, and adds queries in proportion to it.
    Each ray takes its result from the round in which it meets the bound. It therefore does not depend on the
    other rays of its batch, and a GPU is never asked whether all are done.
    """

    def __init__(self, queries: int = 128, rounds: int = 5, samples: int = 64, extra: int = 32) -> None:
        self._queries, self._rounds, self._samples, self._extra = queries, rounds, samples, extra

    @torch.no_grad()
    def __call__(self, sdf: Field, rays: Rays, beta: Tensor | float, noise: Noise | None = None) -> RaySamples:
        near, far = rays.near[..., None], rays.far[..., None]
        distances = torch.lerp(near, far, stratified(self._queries, rays.far, noise, "queries"))
        values = sdf(rays.points_at(distances))
        beta = beta * torch.ones_like(far)
        wide = (distances.diff().square().sum(-1, keepdim=True) / (4 * math.log1p(_TOLERANCE))).sqrt().maximum(beta)
        result = far.new_zeros(*rays.far.shape, self._samples + self._extra)
        done = torch.zeros_like(far, dtype=torch.bool)
        for rounds_left in reversed(range(self._rounds)):
            lengths = distances.diff()
            intervals = values[..., :-1], lengths, _distance_bound(values, lengths)
            wide = _smallest_beta(intervals, beta, wide)
            result = torch.where(done, result, self._draw(distances, values, wide, noise))
            done = done | (wide <= beta)
            if not rounds_left or (done.is_cpu and not torch.compiler.is_compiling() and done.all()):
                break
            quantiles = torch.linspace(0, 1, self._queries, device=far.device)
            more = invert_cdf(distances, _error_bound(*intervals, wide) + 1e-6, quantiles)
            distances, values = merged(sdf, rays, distances, values, more)
        return RaySamples.up_to(torch.cat([near, result, far], -1).sort(-1).values, rays.far)

    def _draw(self, distances: Tensor, values: Tensor, beta: Tensor, noise: Noise | None) -> Tensor:
        count, device = distances.shape[-1], distances.device
        if noise is None:
            quantiles = torch.linspace(0, 1, self._samples, device=device)
            extra = distances[..., torch.linspace(0, count - 1, self._extra, device=device).long()]
        else:
            quantiles = noise.rand("by weight", distances.shape[1], self._samples)
            chosen = stratified(self._extra, distances[..., 0], noise, "among the queries") * count
            extra = distances.gather(-1, chosen.long().clamp(max=count - 1))
        weights = compositing_weights(-torch.expm1(-laplace_density(values[..., :-1], beta) * distances.diff()))
        return torch.cat([invert_cdf(distances, weights + 1e-6, quantiles), extra], -1)


def _distance_bound(values: Tensor, lengths: Tensor) -> Tensor:
    """d*: a lower bound on |f| within each interval, from its two ends, by Heron's formula."""
    a, c = values[..., :-1].abs(), values[..., 1:].abs()
    half = (lengths + a + c) / 2
    area = (half * (half - lengths) * (half - a) * (half - c)).clamp(min=0).sqrt()
    bound = 2 * area / lengths.clamp(min=1e-12)
    bound = torch.where(lengths**2 + c**2 <= a**2, c, bound)
    bound = torch.where(lengths**2 + a**2 <= c**2, a, bound)
    return bound * (values[..., :-1] * values[..., 1:] > 0)


def _error_bound(values: Tensor, lengths: Tensor, clearances: Tensor, beta: Tensor) -> Tensor:
    """On the opacity's error: T (exp(E) − 1), with E = Σ δ² exp(−d* / β) / 4β² up to each interval."""
    errors = (lengths**2 * (-clearances / beta).clamp(min=SMALLEST_EXPONENT).exp() / (4 * beta**2)).cumsum(-1)
    absorbed = F.pad((laplace_density(values, beta) * lengths)[..., :-1].cumsum(-1), (1, 0))
    return errors.clamp(max=math.log(1e6)).expm1() * (-absorbed).clamp(min=SMALLEST_EXPONENT).exp()


def _smallest_beta(intervals: tuple[Tensor, Tensor, Tensor], low: Tensor, high: Tensor) -> Tensor:
    def within_tolerance(beta: Tensor) -> Tensor:
        return _error_bound(*intervals, beta).amax(-1, keepdim=True) <= _TOLERANCE

    high = torch.where(within_tolerance(low), low, high)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        enough = within_tolerance(middle)
        low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
    return high
