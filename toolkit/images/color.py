"""Colour spaces for batches of (B, 3, H, W) images in [0, 1]. torchvision keeps its own conversions private."""

import torch
from torch import Tensor


def rgb_to_hsv(images: Tensor) -> Tensor:
    """Hue is in turns, and 0 for grey."""
    red, green, blue = images.unbind(1)
    value = images.amax(1)
    chroma = value - images.amin(1)
    sixths = torch.where(
        value == red, green - blue, torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    return torch.stack(
        [(sixths / (6 * chroma).clamp(min=1e-12)).add_(1).frac_(), chroma / value.clamp(min=1e-12), value], dim=1
    )


def hsv_to_rgb(images: Tensor) -> Tensor:
    hue, saturation, value = images.split(1, dim=1)
    # Each channel fades with the distance around the colour wheel from its own hue: 0, 1/3 or 2/3.
    distance = (hue - torch.arange(3, device=images.device)[:, None, None] / 3).abs()
    fade = (6 * torch.minimum(distance, 1 - distance) - 1).clamp(0, 1)
    return value * (1 - saturation * fade)
