"""An unmodified diffusers UNet that denoises each frame on its own, and its conditioning. B clips, n frames of each."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.video.models.blocks import norm_groups, resample, zeroed
from toolkit.video.models.published import diffusers_class, load_diffusers_model
from toolkit.video.settings import UNetSettings

_UP_PARTS = ("up_blocks.", "conv_norm_out.", "conv_out.")


class Steering(NamedTuple):
    """The UNet's conditioning, which stays the same from one timestep to the next."""

    context: Tensor  # (B n, tokens, width)
    residuals: list[Tensor]  # each (B n, width, h, w)


class Denoiser(nn.Module):
    """Cross-attends to the condition's tokens and the code's, and adds the control features through 1x1 `taps`.

    With `zero_init` those are ControlNet's zero convolutions, so the control features start with no effect.
    """

    def __init__(self, unet: Any, code_channels: int, token_width: int, only_middle: bool, zero_init: bool) -> None:
        super().__init__()
        self.unet, self.only_middle = unet, only_middle
        context = unet.config.cross_attention_dim
        # A pretrained UNet gets its own text encoder's states as they are.
        self.tokens = nn.Identity() if token_width == context else nn.Linear(token_width, context)
        self.code_tokens = nn.Sequential(
            nn.Conv2d(code_channels, context, 7, 2, 3), nn.SiLU(), nn.Conv2d(context, context, 3, padding=1)
        )
        widths = unet.config.block_out_channels[-1:] if only_middle else unet.config.block_out_channels
        self.taps = nn.ModuleList(nn.Conv2d(width, width, 1) for width in widths)
        if zero_init:
            zeroed(self.taps)

    def forward(self, noisy: Tensor, timesteps: Tensor, features: list[Tensor], code: Tensor, tokens: Tensor) -> Tensor:
        """The prediction for (B, n, C, h, w) latents at (B, n) timesteps."""
        return self.predict(noisy, timesteps, self.steer(features, code, tokens))

    def steer(self, features: list[Tensor], code: Tensor, tokens: Tensor) -> Steering:
        context = torch.cat([self.tokens(tokens), self.code_tokens(code).flatten(2).mT], dim=1)
        residuals = []
        for tap, maps, block in zip(
            *(each[-len(self.taps) :] for each in (self.taps, features, self.unet.down_blocks)), strict=True
        ):
            # diffusers adds a residual before a block's downsampler if the block has attention, and otherwise after.
            late = block.downsamplers and not getattr(block, "has_cross_attention", False)
            residuals.append(tap(resample(maps.flatten(0, 1), maps.shape[3] // (2 if late else 1))))
        return Steering(context[:, None].expand(-1, features[0].shape[1], -1, -1).flatten(0, 1), residuals)

    def predict(self, noisy: Tensor, timesteps: Tensor, steering: Steering) -> Tensor:
        control: dict[str, Any] = {"down_intrablock_additional_residuals": list(steering.residuals)}  # it is emptied
        if self.only_middle:  # diffusers ignores the middle's residual unless each skip has one too
            skips = 1 + sum(len(block.resnets) + bool(block.downsamplers) for block in self.unet.down_blocks)
            control = {
                "mid_block_additional_residual": steering.residuals[0],
                "down_block_additional_residuals": [0] * skips,
            }
        timesteps = timesteps.expand(noisy.shape[:2]).flatten()
        predicted = self.unet(noisy.flatten(0, 1), timesteps, steering.context, **control).sample
        return predicted.unflatten(0, noisy.shape[:2])


def make_unet(settings: UNetSettings, channels: int) -> Any:
    """For latents of that many channels."""
    if settings.name is None:
        attending = len(settings.widths) - 1
        return diffusers_class("UNet2DConditionModel")(
            in_channels=channels,
            out_channels=channels,
            block_out_channels=settings.widths,
            down_block_types=["CrossAttnDownBlock2D"] * attending + ["DownBlock2D"],
            up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * attending,
            layers_per_block=settings.depth,
            attention_head_dim=settings.heads,  # despite its name, the number of heads
            cross_attention_dim=settings.context_width,
            norm_num_groups=norm_groups(*settings.widths),
        )
    unet = load_diffusers_model("UNet2DConditionModel", settings.name, "unet", "unet.name")
    if {unet.config.in_channels, unet.config.out_channels} != {channels}:
        raise InputError(
            f"{settings.name} takes {unet.config.in_channels} channels, but the latents have {channels}. Set vae to "
            "the one that it was trained with."
        )
    if any(
        unet.config[key] for key in ("addition_embed_type", "class_embed_type", "num_class_embeds", "encoder_hid_dim")
    ):
        raise InputError(f"{settings.name} needs further conditions, as SDXL does. Use Stable Diffusion 1 or 2.")
    return unet.train()


def lock_unet(unet: nn.Module, settings: UNetSettings) -> None:
    parameters = dict(unet.named_parameters())
    for pattern in settings.unlock:
        if not any(fnmatchcase(name, pattern) for name in parameters):
            raise InputError(f"unet.unlock: {pattern} matches no weight. Names look like {max(parameters)}.")
    for name, parameter in parameters.items():
        free = {"none": True, "all_but_up": name.startswith(_UP_PARTS), "all": False}[settings.lock]
        parameter.requires_grad_(free or any(fnmatchcase(name, pattern) for pattern in settings.unlock))
