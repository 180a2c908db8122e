"""A VAE with diffusers, on the frames of videos, which are decoded once."""

from typing import Any

import av
import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor
from torch.utils.data import TensorDataset

from peers.common import DEVICE, Options, fit, parse, restored


def build() -> Any:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    model: Any = AutoencoderKL(
        **blocks, block_out_channels=(16, 32, 32), norm_num_groups=8, mid_block_add_attention=False
    )
    return model.to(DEVICE)


def train(options: Options) -> None:
    model, frames = build(), []
    for path in sorted(options.data.rglob("*.mp4")):
        with av.open(path) as video:
            frames += [f.to_ndarray(format="rgb24", width=options.size, height=options.size) for f in video.decode()]

    def loss(pixels: Tensor) -> Tensor:
        posterior = model.encode(inputs := pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1).latent_dist
        return F.mse_loss(model.decode(posterior.sample()).sample, inputs) + 1e-6 * posterior.kl().mean()

    fit(options, model, TensorDataset(torch.from_numpy(np.stack(frames))), loss)


def export(options: Options) -> None:
    restored(options, build()).save_pretrained(options.folder / "export")


if __name__ == "__main__":
    print(globals()[(options := parse()).verb](options))
