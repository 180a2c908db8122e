"""From (B, K, C, h, w) key frames to the mean and the log-variance of each clip's global code."""

import math

import torch
from torch import Tensor, nn

from toolkit.video.models.blocks import ClipConvolution, Residual, SelfAttention, norm_groups, zeroed
from toolkit.video.settings import EncoderSettings

_MOTION_GAIN = 4  # what changes in a clip is small beside what does not
_INITIAL_LOG_VARIANCE = -6  # unit noise would drown a new encoder's code


def time_cosines(positions: Tensor, count: int, frames: int) -> Tensor:
    """(..., count): the DCT-II basis cos(π k (position + ½ / frames)) for k < count, at positions from 0 to 1."""
    return torch.cos(math.pi * torch.arange(count, device=positions.device) * (positions[..., None] + 0.5 / frames))


class CosineEncoder(nn.Module):
    """Stacks the key frames' temporal DCT as channels, so the network need not separate motion from the mean itself."""

    transform: Tensor

    def __init__(self, settings: EncoderSettings, channels: int) -> None:
        super().__init__()
        keys, widths = settings.key_frames, settings.widths
        transform = time_cosines(torch.arange(keys) / keys, keys, keys).T / keys
        transform[1:] *= _MOTION_GAIN * math.sqrt(2)
        self.register_buffer("transform", transform, persistent=False)
        inputs = [keys * channels, *(width for width in widths for _ in range(2))]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs[index], inputs[index + 1], 3, 2 if index and index % 2 == 0 else 1, 1)
            for index in range(2 * len(widths))
        )
        self.blocks = nn.ModuleList(Residual(width, width) for width in inputs[1:])
        self.head = nn.Conv2d(widths[-1], 2 * settings.code_channels, 3, padding=1)

    def forward(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        hidden = torch.einsum("sk,bkcyx->bscyx", self.transform, keys).flatten(1, 2)
        for convolution, block in zip(self.convolutions, self.blocks, strict=True):
            hidden = block(convolution(hidden)[:, None])[:, 0]
        mean, log_variance = self.head(hidden).chunk(2, dim=1)
        return mean, log_variance + _INITIAL_LOG_VARIANCE


class AttentionEncoder(nn.Module):
    """GLOBER's. Only its 3-D convolutions see the order of the frames."""

    def __init__(self, settings: EncoderSettings, latent_shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, 1, *latent_shape)) if settings.kind == "query" else None
        width, code = settings.widths[0], settings.code_channels
        self.layers = nn.Sequential(ClipConvolution(latent_shape[0], width))
        for level, outputs in enumerate(settings.widths):
            if level:
                self.layers.append(ClipConvolution(width, width, stride=2))
            for inputs in (width, outputs):
                attention = (SelfAttention(outputs, over) for over in ("space", "time"))  # type: ignore[arg-type]
                self.layers.extend([Residual(inputs, outputs), *attention])
            width = outputs
        groups = math.gcd(code, norm_groups(code))
        self.mean, self.log_variance = (
            nn.Sequential(nn.Conv3d(width, code, 3, padding=1), nn.GroupNorm(groups, code), nn.SiLU(), last)
            for last in (nn.Conv3d(code, code, 1), zeroed(nn.Conv3d(code, code, 1)))
        )

    def forward(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        if self.query is not None:
            keys = torch.cat([self.query.expand(len(keys), -1, -1, -1, -1), keys], dim=1)
        hidden = self.layers(keys).transpose(1, 2)  # (B, C, frames, h, w)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        if self.query is None:
            return mean.mean(2), log_variance.mean(2)
        return mean[:, :, 0], log_variance[:, :, 0]
