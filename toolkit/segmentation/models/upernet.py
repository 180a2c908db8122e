"""UPerNet (Xiao et al. 2018): a pyramid pooling module (PPM) and a feature pyramid (FPN) on top of a backbone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.segmentation.models.backbone import Backbone
from toolkit.segmentation.models.layers import MANY_CLASSES, Unit, convolve_strided, resize
from toolkit.segmentation.models.norms import allow_batch_of_one

_POOLED_SIDES = (1, 2, 3, 6)


def average_pool(maps: Tensor, side: int) -> Tensor:
    """`F.adaptive_avg_pool2d`, as two matrix products: its own backward has no deterministic CUDA kernel."""

    def bins(length: int) -> Tensor:
        edges = torch.arange(side + 1, device=maps.device)[:, None] * length
        positions = torch.arange(length, device=maps.device)
        inside = (positions >= edges[:-1] // side) & (positions < -(-edges[1:] // side))  # (side, length)
        return (inside / inside.sum(1, keepdim=True)).to(maps.dtype)

    return bins(maps.shape[-2]) @ maps @ bins(maps.shape[-1]).T


class PyramidPooling(nn.Module):
    def __init__(self, inputs: int, middle: int, outputs: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(Unit(inputs, middle, 1) for _ in _POOLED_SIDES)
        self.mix = Unit(inputs + len(_POOLED_SIDES) * middle, outputs, 1)

    def forward(self, maps: Tensor) -> Tensor:
        context = [
            resize(branch(average_pool(maps, side)), maps.shape[-2:], align_corners=True)
            for branch, side in zip(self.branches, _POOLED_SIDES, strict=True)
        ]
        return self.mix(torch.cat([maps, *context], dim=1).contiguous(memory_format=torch.channels_last))


class UPerNet(nn.Module):
    """Returns one map of logits at the input's size. `width` multiplies the decoder's 256 channels.

    In training it computes only the pixels that `strided` takes at `loss_stride`.
    """

    class_layers = ("head.1.", "sharpen.")  # with an output for each class; the last mixes the classes

    def __init__(self, classes: int, backbone: Backbone, width: float = 1, loss_stride: int = 1) -> None:
        super().__init__()
        self.loss_stride = loss_stride
        channels = max(1, round(256 * width))
        *finer, coarsest = backbone.channels
        self.backbone = backbone
        self.pooling = PyramidPooling(coarsest, 2 * channels, channels)
        self.laterals = nn.ModuleList(Unit(inputs, channels, 1) for inputs in reversed(finer))
        self.smoothers = nn.ModuleList(Unit(channels, channels) for _ in finer)
        self.fuse = Unit(len(backbone.channels) * channels, channels, 1)
        self.head = nn.Sequential(Unit(channels, channels, 1), nn.Conv2d(channels, classes, 1))
        self.sharpen = nn.Conv2d(classes, classes, 3, padding=1)
        nn.init.dirac_(self.sharpen.weight)  # random weights would first have to unlearn their mixing of classes
        allow_batch_of_one(self)

    def forward(self, images: Tensor) -> list[Tensor]:
        padded = self.backbone.pad(images)
        *finer, coarsest = self.backbone(padded)
        merged = self.pooling(coarsest)
        pyramid = [merged]
        for lateral, smoother, maps in zip(self.laterals, self.smoothers, reversed(finer), strict=True):
            merged = lateral(maps) + resize(merged, maps.shape[-2:])
            pyramid.append(smoother(merged))
        fused = self.fuse(torch.cat([resize(level, merged.shape[-2:]) for level in pyramid], dim=1))
        stride = self.loss_stride if self.training else 1
        if stride > 1 or self.sharpen.out_channels >= max(MANY_CLASSES, fused.shape[1]):
            logits = self._sharpen_folded(fused, padded.shape[-2:], stride)
        else:
            logits = self.sharpen(resize(self.head(fused), padded.shape[-2:]))
        return [logits[..., : images.shape[-2] // stride, : images.shape[-1] // stride]]

    def _sharpen_folded(self, fused: Tensor, size: torch.Size, stride: int) -> Tensor:
        """The head's 1x1 convolution commutes with resizing, so it folds into the 3x3 one that follows."""
        unit, classifier = self.head
        # The bias rides on a channel of ones, so that the zero padding removes it at the border.
        features = F.pad(unit(fused), (0, 0, 0, 0, 0, 1), value=1)
        weight, bias = classifier.parameters()
        kernel = torch.einsum("ocyx,cf->ofyx", self.sharpen.weight, torch.column_stack([weight.flatten(1), bias]))
        return convolve_strided(resize(features, size), kernel, self.sharpen.bias, stride)
