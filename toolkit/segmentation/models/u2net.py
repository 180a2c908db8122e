"""U²-Net (Qin et al. 2020): a U-Net whose stages are small residual U-Nets."""

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.images.intensity import Intensity
from toolkit.segmentation.models.layers import MANY_CLASSES, Standardize, Unit, convolve_strided, resize, resize_strided
from toolkit.segmentation.models.norms import allow_batch_of_one

Variant = Literal["u2net", "u2net_small", "u2net_full"]

# Each stage's (middle, output) channels: six encoder stages downwards, then five decoder stages upwards.
_NARROW = [(16, 64)] * 11
_FULL = [(32, 64), (32, 128), (64, 256), (128, 512), (256, 512), (256, 512)]
_FULL += [(256, 512), (128, 256), (64, 128), (32, 64), (16, 64)]
_DEPTHS = (7, 6, 5, 4, 4, 4)
_FIRST_DILATED_LEVEL = 4  # from stride 16 on, maps are too small to pool further


def _halve(maps: Tensor) -> Tensor:
    return F.max_pool2d(maps, 2, ceil_mode=True)


class ResidualU(nn.Module):
    """The paper's RSU block. A `dilated` one grows its receptive field by dilation in place of pooling."""

    def __init__(
        self, depth: int, inputs: int, middle: int, outputs: int, dilated: bool, activation: type[nn.Module]
    ) -> None:
        super().__init__()
        unit = partial(Unit, activation=activation)
        dilations = [2**level for level in range(depth)] if dilated else [1] * (depth - 1) + [2]
        self.pooled_levels = range(0) if dilated else range(1, depth - 1)
        self.entry = unit(inputs, outputs)
        self.down = nn.ModuleList(
            unit(middle if level else outputs, middle, dilation=dilations[level]) for level in range(depth)
        )
        self.up = nn.ModuleList(
            unit(2 * middle, middle if level else outputs, dilation=dilations[level])
            for level in reversed(range(depth - 1))
        )

    def forward(self, maps: Tensor) -> Tensor:
        maps = entered = self.entry(maps)
        skips = []
        for level, unit in enumerate(self.down):
            maps = unit(_halve(maps) if level in self.pooled_levels else maps)
            skips.append(maps)
        for unit, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            maps = unit(torch.cat([resize(maps, skip.shape[-2:]), skip], dim=1))
        return maps + entered


class ChainedPooling(nn.Module):
    """Context at four sizes, from three 5x5 max-pools in a row."""

    def __init__(self, channels: int, middle: int, activation: type[nn.Module]) -> None:
        super().__init__()
        self.narrow = Unit(channels, middle, 1, activation=activation)
        self.mix = Unit(4 * middle, channels, 1, activation=activation)

    def forward(self, maps: Tensor) -> Tensor:
        pooled = [self.narrow(maps)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, stride=1, padding=2))
        return self.mix(torch.cat(pooled, dim=1))


class U2Net(nn.Module):
    """Returns seven maps of logits at the input's size: the fused one, then the six side maps from fine to coarse.

    `u2net_small` and `u2net_full` are the paper's networks. `u2net` is the small one with SiLU and a pooling branch
    below its decoder. `width` multiplies every channel count. `intensity` gives the input's channels, if not RGB.
    In training it computes only the pixels that `strided` takes at `loss_stride`.
    """

    class_layers = ("sides.", "fuse.")  # with an output for each class; the last mixes the classes

    def __init__(
        self,
        classes: int,
        variant: Variant = "u2net",
        width: float = 1,
        intensity: Intensity | None = None,
        loss_stride: int = 1,
    ) -> None:
        super().__init__()
        self.loss_stride = loss_stride

        def scaled(channels: int) -> int:
            return max(1, round(channels * width))

        activation = nn.SiLU if variant == "u2net" else nn.ReLU
        stages = iter(_FULL if variant == "u2net_full" else _NARROW)

        def stage(level: int, inputs: int) -> tuple[ResidualU, int]:
            middle, outputs = map(scaled, next(stages))
            dilated = level >= _FIRST_DILATED_LEVEL
            return ResidualU(_DEPTHS[level], inputs, middle, outputs, dilated, activation), outputs

        self.standardize = Standardize(intensity.mean, intensity.std) if intensity else Standardize()
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        channels, skip_channels = len(self.standardize.mean), []
        for level in range(6):
            block, channels = stage(level, channels)
            self.encoder.append(block)
            skip_channels.append(channels)
        self.pooling = ChainedPooling(channels, scaled(32), activation) if variant == "u2net" else None
        side_channels = [channels]
        for level in reversed(range(5)):
            branch = channels if self.pooling and level == 4 else 0
            block, channels = stage(level, channels + skip_channels[level] + branch)
            self.decoder.append(block)
            side_channels.insert(0, channels)
        self.sides = nn.ModuleList(nn.Conv2d(inputs, classes, 3, padding=1) for inputs in side_channels)
        self.fuse = nn.Conv2d(6 * classes, classes, 1)
        allow_batch_of_one(self)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps, skips = self.standardize(images), []
        for level, block in enumerate(self.encoder):
            maps = block(_halve(maps) if level else maps)
            skips.append(maps)
        decoded = [skips.pop()]
        for index, block in enumerate(self.decoder):
            skip = skips.pop()
            below = resize(decoded[0], skip.shape[-2:])
            branch = [self.pooling(below)] if self.pooling and index == 0 else []
            decoded.insert(0, block(torch.cat([below, skip, *branch], dim=1)))
        stride = self.loss_stride if self.training else 1
        sides = _side_outputs(decoded, [(side.weight, side.bias) for side in self.sides], stride)
        if self.fuse.out_channels >= MANY_CLASSES:
            return [self._fuse_folded(decoded, stride), *sides]
        return [self.fuse(torch.cat(outputs := list(sides), dim=1)), *outputs]

    def _fuse_folded(self, decoded: list[Tensor], stride: int) -> Tensor:
        """A 1x1 convolution commutes with resizing, so each side output's slice of it folds into that side's kernel."""
        layers: list[tuple[Any, Any]] = []
        mixes = self.fuse.weight.flatten(1).chunk(len(decoded), dim=1)  # each (C, C)
        for mix, side in zip(mixes, self.sides, strict=True):
            weight, bias = side.parameters()
            layers.append(
                (torch.tensordot(mix, weight, dims=1), F.linear(bias, mix, None if layers else self.fuse.bias))
            )
        return functools.reduce(Tensor.add_, _side_outputs(decoded, layers, stride))


def _side_outputs(decoded: list[Tensor], layers: list[tuple[Any, Any]], stride: int) -> Iterator[Tensor]:
    """Each stage's logits at the size of the first, by its layer's kernel and bias."""
    yield convolve_strided(decoded[0], *layers[0], stride)
    for maps, layer in zip(decoded[1:], layers[1:], strict=True):
        yield resize_strided(F.conv2d(maps, *layer, padding=1), decoded[0].shape[-2:], stride)
