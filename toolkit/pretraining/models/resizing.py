"""An encoder's weights for another number of channels, and a ViT's for another image size or patch size."""

from collections.abc import Mapping

import torch
from timm.layers import resample_abs_pos_embed, resample_patch_embed
from timm.models import get_pretrained_cfg
from torch import Tensor

from toolkit.pretraining.models.encoder import EncoderSpec

_PATCHES, _POSITIONS = "network.patch_embed.proj.weight", "network.pos_embed"


def adapt_stem(weight: Tensor, before: int, after: int) -> Tensor:
    """Channels take the filters in turn, shared out so that an image with equal channels gives the same output.

    timm's own function starts only from three channels. A space-to-depth stem has several groups of them.
    """
    shares = (torch.arange(before)[:, None] % after == torch.arange(after) % before).float()  # (before, after)
    groups = weight.float().unflatten(1, (-1, before))
    return torch.einsum("ogb...,ba->oga...", groups, shares / shares.sum(1, keepdim=True)).flatten(1, 2)


def resize_weights(weights: Mapping[str, Tensor], before: EncoderSpec, after: EncoderSpec) -> dict[str, Tensor]:
    """Position embeddings are interpolated bicubically, except those of the prefix tokens."""
    resized = dict(weights)
    if before.channels != after.channels:
        stems = getattr(get_pretrained_cfg(after.architecture), "first_conv", None) or ()
        for name in {f"network.{stem}.weight" for stem in ([stems] if isinstance(stems, str) else stems)} & {*weights}:
            resized[name] = adapt_stem(weights[name], before.channels, after.channels)
    if _PATCHES not in weights:
        return resized
    old_patch = weights[_PATCHES].shape[-1]
    new_patch = after.arguments.get("patch_size", old_patch)
    if new_patch != old_patch:
        resized[_PATCHES] = resample_patch_embed(resized[_PATCHES], [new_patch, new_patch], antialias=True)
    old, new = ([side // patch for side in spec.size] for spec, patch in ((before, old_patch), (after, new_patch)))
    if old != new and _POSITIONS in weights:
        prefix = weights[_POSITIONS].shape[1] - old[0] * old[1]
        resized[_POSITIONS] = resample_abs_pos_embed(weights[_POSITIONS], new, old, prefix, antialias=False)
    return resized
