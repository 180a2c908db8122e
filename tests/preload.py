"""What the server of `helpers.forked` imports once, so that its children need not."""

import importlib

from toolkit.commands.ranks import import_for_later_forks

for name in ("ndsdf", "segment", "mae", "video_decoder"):
    importlib.import_module(f"recipes.{name}")
import_for_later_forks(
    [
        "av",
        "diffusers.models.autoencoders.autoencoder_kl",
        "diffusers.models.transformers.pixart_transformer_2d",
        "diffusers.models.unets.unet_2d_condition",
        "matplotlib.backends.backend_agg",
        "matplotlib.figure",
        "tests.helpers",
        "timm",
        "toolkit.commands",
        "torch._dynamo",
        "torch.utils.tensorboard",
    ]
)
