"""The discriminator of the adversarial coherence loss."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from toolkit.video.models.blocks import ClipConvolution, Residual, SelfAttention, norm_groups


class PairDiscriminator(nn.Module):
    """Scores (N, 2, C, h, w) pairs of latents: high for two real frames of one clip, in their order."""

    def __init__(self, latent_shape: tuple[int, int, int], widths: Sequence[int]) -> None:
        super().__init__()
        self.slots = nn.Parameter(0.1 * torch.randn(2, *latent_shape))
        self.layers = nn.Sequential(ClipConvolution(latent_shape[0], widths[0]), Residual(widths[0], widths[0]))
        for inputs, outputs in itertools.pairwise(widths):
            halve = ClipConvolution(inputs, inputs, stride=2)
            self.layers.extend([halve, Residual(inputs, outputs), SelfAttention(outputs, "both", 32)])
        self.norm = nn.Sequential(nn.GroupNorm(norm_groups(widths[-1]), widths[-1]), nn.SiLU())
        self.head = nn.Linear(widths[-1], 1)

    def forward(self, pairs: Tensor) -> Tensor:
        hidden = self.layers(pairs + self.slots).transpose(1, 2)
        return self.head(self.norm(hidden).mean((2, 3, 4)))[:, 0]
