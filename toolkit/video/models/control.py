"""From a global code and positions to feature maps for each frame, at each level of the UNet.

Both branches take the (B, G, h, w) codes, the (F,) positions of all of a clip's frames, from 0 to 1, and the (B, n)
indices of the frames that are wanted. They return one (B, n, width, h, w) tensor per level, each half the size of the
one before. They see no noise and no timestep, so sampling runs them once.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.common.errors import import_extra
from toolkit.video.models.blocks import Residual, SelfAttention, each_frame, resample
from toolkit.video.models.encoders import time_cosines


class PositionEmbedding(nn.Module):
    """Sinusoidal embedding and an MLP. Positions are scaled to frames, as from 0 to 1 the sinusoids hardly move."""

    def __init__(self, width: int, frames: int) -> None:
        super().__init__()
        self.frames, self.width = frames, 4 * width
        embeddings = import_extra("diffusers.models.embeddings", "video")
        self.layers = nn.Sequential(
            embeddings.Timesteps(width, True, 0), embeddings.TimestepEmbedding(width, self.width)
        )

    def forward(self, positions: Tensor) -> Tensor:
        return self.layers(positions * self.frames)


class MixtureControl(nn.Module):
    """Features Σ_k cos(π k (position + ½ / frames)) M_k, for `basis` maps M that are computed from the code.

    They depend on the position from the first step on, so a small model cannot settle on a still picture.
    """

    def __init__(self, code_channels: int, widths: Sequence[int], height: int, frames: int, basis: int) -> None:
        super().__init__()
        self.height, self.frames, self.basis, width = height, frames, basis, widths[0]
        self.embedding = PositionEmbedding(width, frames)
        self.maps = nn.Sequential(
            nn.Conv2d(code_channels, 2 * width, 3, padding=1), nn.SiLU(), nn.Conv2d(2 * width, basis * width, 1)
        )
        self.block = Residual(width, width, self.embedding.width, modulated=True)
        self.coarser = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in itertools.pairwise(widths))

    def forward(self, code: Tensor, positions: Tensor, wanted: Tensor) -> list[Tensor]:
        maps = self.maps(resample(code, self.height)).unflatten(1, (self.basis, -1))
        mixed = torch.einsum("bns,bscyx->bncyx", time_cosines(positions[wanted], self.basis, self.frames), maps)
        features = [self.block(mixed, F.embedding(wanted, self.embedding(positions)))]
        for convolution in self.coarser:
            features.append(each_frame(convolution, features[-1]))
        return features


class StagedControl(nn.Module):
    """GLOBER's: a stage per level, on the code and the stage before, with attention across all positions."""

    def __init__(self, code_channels: int, widths: Sequence[int], height: int, frames: int) -> None:
        super().__init__()
        self.height = height
        self.embedding = PositionEmbedding(widths[0], frames)
        self.entries = nn.ModuleList(nn.Conv2d(code_channels, width, 3, padding=1) for width in widths)
        self.links = nn.ModuleList(
            nn.Sequential(nn.SiLU(), nn.Conv2d(a, b, 3, padding=1), nn.AvgPool2d(2))
            for a, b in itertools.pairwise(widths)
        )
        self.blocks = nn.ModuleList(Residual(width, width, self.embedding.width) for width in widths)
        self.attention = nn.ModuleList(SelfAttention(width, "time") for width in widths)

    def forward(self, code: Tensor, positions: Tensor, wanted: Tensor) -> list[Tensor]:
        embedding = self.embedding(positions).expand(len(code), -1, -1)
        stages: list[Tensor] = []
        for level, entry in enumerate(self.entries):
            hidden = entry(resample(code, self.height >> level))[:, None].expand(-1, len(positions), -1, -1, -1)
            if level:
                hidden = hidden + each_frame(self.links[level - 1], stages[-1])
            stages.append(self.attention[level](self.blocks[level](hidden, embedding)))
        return [stage.take_along_dim(wanted[..., None, None, None], 1) for stage in stages]
