"""Parts that the networks share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.images.intensity import Intensity

# From here on, layers that mix C channels into C at every pixel outweigh the rest of a network. They are then
# folded into the neighbouring layer's weights, which gives the same function up to rounding.
MANY_CLASSES = 257


class Unit(nn.Sequential):
    """A size-preserving convolution without bias, BatchNorm and an activation."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 3, dilation: int = 1, activation: type[nn.Module] = nn.ReLU
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.activation = activation(inplace=True)


class Standardize(nn.Module):
    """Part of the network, so that exported weights carry the input statistics that they were trained with."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] = (0.5, 0.5, 0.5), std: Sequence[float] = (0.25, 0.25, 0.25)) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    @classmethod
    def for_backbone(cls, about: Mapping[str, Any], intensity: Intensity | None) -> "Standardize":
        """`about` is timm's `pretrained_cfg`."""
        return cls(intensity.mean, intensity.std) if intensity else cls(about["mean"], about["std"])

    def forward(self, images: Tensor) -> Tensor:
        # Convolutions on few channels are much faster in this layout, and each layer passes it on.
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


def logits_of(model: nn.Module, images: Tensor, stride: int = 1) -> list[Tensor]:
    """A network's (B, classes, H, W) outputs, the main one first, from its tensor, list or dict of any size.

    With a `stride` they are (B, classes, H // stride, W // stride), at the pixels that `strided` takes.
    """
    outputs = model(images)
    outputs = (
        [outputs] if isinstance(outputs, Tensor) else outputs.values() if isinstance(outputs, Mapping) else outputs
    )
    size, wanted = images.shape[-2:], strided(images, stride).shape[-2:]
    return [
        each if each.shape[-2:] == wanted else resize_strided(each, size, stride) for each in outputs if each.ndim == 4
    ]


def strided(maps: Tensor, stride: int) -> Tensor:
    """The middle pixel of each whole square of an odd side."""
    height, width = (side - side % stride for side in maps.shape[-2:])
    return maps[..., stride // 2 : height : stride, stride // 2 : width : stride]


def resize_strided(maps: Tensor, size: Sequence[int], stride: int) -> Tensor:
    """`strided(resize(maps, size), stride)`, without the pixels between."""
    if stride == 1:
        return resize(maps, size)
    factors = [
        (side + 1e-6) / (stride * own) for side, own in zip(size, maps.shape[-2:], strict=True)
    ]  # it rounds down
    return F.interpolate(maps, scale_factor=factors, mode="bilinear")


def convolve_strided(maps: Tensor, kernel: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """`strided` of a padded 3x3 convolution, without the pixels between."""
    if stride == 1:
        return F.conv2d(maps, kernel, bias, padding=1)
    first, (height, width) = stride // 2 - 1, (side - side % stride for side in maps.shape[-2:])
    return F.conv2d(maps[..., first:height, first:width], kernel, bias, stride)


def resize(maps: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    if maps.shape[-2:] == tuple(size):
        return maps
    return F.interpolate(maps, tuple(size), mode="bilinear", align_corners=align_corners)
