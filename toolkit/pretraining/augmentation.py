"""What fine-tuning adds to a random view: RandAugment, random erasing, mixup and CutMix. B images of H × W.

timm's versions of the last three draw from one generator, image by image on the host. These take each sample's noise.
"""

import functools
import math
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.common.errors import InputError
from toolkit.common.randomness import Noise
from toolkit.pretraining.data.samples import ImageSamples
from toolkit.pretraining.models.encoder import Encoder, EncoderSpec
from toolkit.training.settings import Settings

_QUANTILES = 4096
_ERASED_AREA, _ERASED_ASPECT = (0.02, 1 / 3), 1 / 0.3  # timm's


class AugmentSettings(Settings):
    mixup: NonNegativeFloat = 0.0
    """mixup's α: an image is blended with another, and keeps a share from Beta(α, α). 0 is off; 0.8 is usual."""
    cutmix: NonNegativeFloat = 0.0
    """CutMix's α: that share is all but a pasted box. 0 is off; 1 is usual. With both, each takes half the images."""
    rand_augment: Annotated[int, Field(ge=0, le=10)] = 0
    """RandAugment's magnitude, as in timm's rand-m9-mstd0.5-inc1. 0 is off. It is for 8-bit RGB."""
    rand_augment_layers: PositiveInt = 2
    """RandAugment's operations for each image."""
    erasing: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Probability of random erasing, which fills a box of 2 to 33% of the view with noise."""

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


class RandAugmented(Dataset):
    """`ImageSamples` through timm's RandAugment. A `StepLoader` seeds its draws for each sample."""

    def __init__(self, samples: Any, settings: AugmentSettings, spec: EncoderSpec) -> None:
        from timm.data import rand_augment_transform

        if spec.intensity:
            raise InputError("RandAugment is for 8-bit RGB, and these images are not. Set augment.rand_augment=0.")
        policy = f"rand-m{settings.rand_augment}-n{settings.rand_augment_layers}-mstd0.5-inc1"
        fill = tuple(round(255 * mean) for mean in spec.mean)
        self._samples = samples
        self._transform = rand_augment_transform(policy, {"img_mean": fill, "interpolation": Image.Resampling.BICUBIC})

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> ImageSamples:
        pixels, *others = self._samples[index]
        changed = self._transform(Image.fromarray(pixels.permute(1, 2, 0).numpy()))
        return ImageSamples(torch.from_numpy(np.array(changed)).permute(2, 0, 1), *others)


def erase(images: Tensor, noise: Noise, chance: float, encoder: Encoder) -> Tensor:
    """Fill a random box with values that are standard normal once the `encoder` has standardised them."""
    if not chance:
        return images
    (least, most), (height, width) = _ERASED_AREA, images.shape[2:]
    chosen, area, shape, *places = noise.rand("erasing", 5).unbind(1)
    area, aspect = (least + (most - least) * area) * (chosen < chance), _ERASED_ASPECT ** (2 * shape - 1)
    stretch = aspect.sqrt() * math.sqrt(width / height)
    sides = (area.sqrt()[:, None] * torch.stack([stretch, 1 / stretch], 1)).clamp(max=1)
    inside = _boxes(sides / 2 + (1 - sides) * torch.stack(places, 1), sides, images)
    return torch.where(inside, encoder.mean + encoder.std * noise.randn("erased", *images.shape[1:]), images)


def mix(images: Tensor, targets: Tensor, noise: Noise, settings: AugmentSettings) -> tuple[Tensor, Tensor]:
    """mixup or CutMix of the images, and of their (B, classes) `targets` by the share that each image keeps.

    The partner is the other of a pair of rows. Any number of processes has the same pairs, if each has an even batch.
    """
    if not settings.mixes:
        return images, targets
    if len(images) % 2:
        raise InputError(f"mixup and CutMix take pairs, but a process has {len(images)} images. Change batch_size.")
    draws = noise.rand("mixing", 4)
    cuts = draws[:, 0] < (0.5 if settings.mixup and settings.cutmix else bool(settings.cutmix))
    blend, cut = (
        _beta_quantiles(alpha or 1, images.device)[(draws[:, 1] * _QUANTILES).long()]
        for alpha in (settings.mixup, settings.cutmix)
    )
    pasted = _boxes(draws[:, 2:], (1 - cut).sqrt()[:, None].expand(-1, 2), images)  # the border may cut it smaller
    foreign = torch.where(cuts[:, None, None, None], pasted.float(), 1 - blend[:, None, None, None])  # (B, 1, H, W)
    other_images, other_targets = (each.unflatten(0, (-1, 2)).flip(1).flatten(0, 1) for each in (images, targets))
    return images.lerp(other_images, foreign), targets.lerp(other_targets, foreign.mean((2, 3)))


@functools.cache
def _beta_quantiles(alpha: float, device: torch.device) -> Tensor:
    """They turn uniform noise into Beta(α, α), which PyTorch draws only from a generator."""
    from scipy.special import betaincinv

    quantiles = betaincinv(alpha, alpha, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    return torch.tensor(quantiles, dtype=torch.float32, device=device)


def _boxes(centres: Tensor, sides: Tensor, images: Tensor) -> Tensor:
    """(B, 1, H, W) masks, from (B, 2) fractions of the height and the width."""
    rows, columns = (
        ((torch.arange(n, device=images.device) + 0.5) / n - centres[:, axis, None]).abs() < sides[:, axis, None] / 2
        for axis, n in enumerate(images.shape[2:])
    )
    return rows[:, None, :, None] & columns[:, None, None]
