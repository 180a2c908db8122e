"""The puzzle: tiles that stay, and loose ones that are dealt out again among a group of images."""

import torch
from torch import Tensor

from toolkit.pretraining.patches import patchify, share_of, split_by_draws, unpatchify
from toolkit.training.randomness import Noise


def shuffle_tiles(
    images: Tensor, noise: Noise, tile: int, fixed_ratio: float, group_size: int, patch_size: int
) -> tuple[Tensor, Tensor]:
    """The (B, C, H, W) puzzles, and the (B, N) mask of the patches that lie in a loose slot.

    Each run of `group_size` images shares one permutation, which depends on nothing but their own noise.
    """
    tiles, rows = patchify(images, tile), images.shape[2] // tile  # (B, M, values)
    count = tiles.shape[1]
    _, slots = split_by_draws(noise.rand("fixed tiles", count), min(share_of(count, fixed_ratio), count - 1))
    pool = tiles.take_along_dim(slots[..., None], 1).view(-1, group_size * slots.shape[1], tiles.shape[2])
    permutation = noise.rand("deal", slots.shape[1]).view(len(pool), -1).argsort(dim=1, stable=True)
    dealt = pool.take_along_dim(permutation[..., None], 1).view(len(tiles), -1, tiles.shape[2])
    puzzles = unpatchify(tiles.scatter(1, slots[..., None].expand_as(dealt), dealt), tile, rows)

    loose = torch.zeros_like(tiles[..., 0], dtype=torch.bool).scatter(1, slots, True).view(len(tiles), rows, 1, -1, 1)
    return puzzles, loose.expand(-1, -1, tile // patch_size, -1, tile // patch_size).flatten(1)
