"""NeuS's sampler (Wang et al. 2021), which adds samples in rounds of doubling sharpness."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.common.randomness import Noise
from toolkit.surface.cameras.rays import Rays
from toolkit.surface.rendering.density import compositing_weights
from toolkit.surface.rendering.samplers.base import Field, RaySamples, Sampler, invert_cdf, merged, stratified


class HierarchicalSampler(Sampler):
    """Shades all of its `coarse` + `rounds` · `per_round` samples.

    Round k draws by inverse transform sampling from NeuS's weights at the fixed sharpness s = 64 · 2ᵏ.
    """

    def __init__(self, coarse: int = 64, rounds: int = 4, per_round: int = 16) -> None:
        self._coarse, self._rounds, self._per_round = coarse, rounds, per_round

    @torch.no_grad()
    def __call__(self, sdf: Field, rays: Rays, beta: Tensor | float, noise: Noise | None = None) -> RaySamples:
        fractions = stratified(self._coarse, rays.far, noise, "coarse")
        distances = torch.lerp(rays.near[..., None], rays.far[..., None], fractions)
        values = sdf(rays.points_at(distances))
        quantiles = stratified(self._per_round, rays.far, None, "")
        for index in range(self._rounds):
            more = invert_cdf(distances, _weights(distances, values, 64 * 2**index), quantiles, smallest_share=1e-12)
            distances, values = merged(sdf, rays, distances, values, more)
        return RaySamples.up_to(distances, rays.far)


def _weights(distances: Tensor, values: Tensor, sharpness: float) -> Tensor:
    lengths, middles = distances.diff(), (values[..., :-1] + values[..., 1:]) / 2
    slopes = values.diff() / (lengths + 1e-5)
    slopes = slopes.minimum(F.pad(slopes[..., :-1], (1, 0)))
    before, after = (torch.sigmoid(sharpness * (middles + side * slopes * lengths / 2)) for side in (-1, 1))
    # The floor spreads the samples of a ray that meets nothing.
    return compositing_weights(((before - after) / (before + 1e-5)).clamp(0, 1)) + 1e-9
