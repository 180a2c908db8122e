"""A ViT's weights for another image size or patch size."""

from collections.abc import Mapping

from timm.layers import resample_abs_pos_embed, resample_patch_embed
from torch import Tensor

from toolkit.pretraining.models.encoder import EncoderSpec

_PATCHES, _POSITIONS = "network.patch_embed.proj.weight", "network.pos_embed"


def resize_weights(weights: Mapping[str, Tensor], before: EncoderSpec, after: EncoderSpec) -> dict[str, Tensor]:
    """Position embeddings are interpolated bicubically, except those of the prefix tokens."""
    resized = dict(weights)
    if _PATCHES not in weights:
        return resized
    old_patch = weights[_PATCHES].shape[-1]
    new_patch = after.arguments.get("patch_size", old_patch)
    if new_patch != old_patch:
        resized[_PATCHES] = resample_patch_embed(weights[_PATCHES], [new_patch, new_patch], antialias=True)
    old, new = ([side // patch for side in spec.size] for spec, patch in ((before, old_patch), (after, new_patch)))
    if old != new and _POSITIONS in weights:
        prefix = weights[_POSITIONS].shape[1] - old[0] * old[1]
        resized[_POSITIONS] = resample_abs_pos_embed(weights[_POSITIONS], new, old, prefix, antialias=False)
    return resized
