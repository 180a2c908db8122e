"""A timm network with its input statistics and its prompts. B images, N patch tokens of width D.

timm is imported where it is used: it takes seconds to load, and a recipe's --help needs none of it.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from toolkit.common.errors import InputError
from toolkit.common.private_names import add_prefix_and_positions
from toolkit.images.intensity import Intensity


@dataclass(frozen=True)
class EncoderSpec:
    """All that it takes to build an encoder again, as JSON values."""

    architecture: str
    arguments: dict[str, Any]
    """For `timm.create_model`."""
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    norm_eps: float | None = None
    stem_stride: int | None = None
    """None is the network's own too, but leaves it to the image size to choose another."""
    pool: Literal["own", "mean"] = "own"
    prompts: Literal["shallow", "deep"] | None = None
    prompt_count: int = 0
    base: str | None = None
    """Where its weights came from, as long as nothing but prompts has been trained since."""
    intensity: Intensity | None = None
    """The window that takes its images to [0, 1], unless they are 8-bit RGB."""
    weight_rms: float | None = None
    """The size of the trained weights that its run began with, from which its default learning rate follows."""

    @property
    def channels(self) -> int:
        return len(self.mean)

    def for_images(self, intensity: Intensity | None) -> "EncoderSpec":
        """The same network for images with this window, or for 8-bit RGB."""
        mean, std = (intensity.mean, intensity.std) if intensity else (self.mean, self.std)
        if not intensity and self.channels != 3:
            mean, std = ((sum(values) / len(values),) * 3 for values in (mean, std))
        arguments = self.arguments if len(mean) == self.channels == 3 else self.arguments | {"in_chans": len(mean)}
        return replace(self, arguments=arguments, mean=mean, std=std, intensity=intensity)

    def to_json(self) -> dict[str, Any]:
        """Without the unset keys that released runs lack: a resume compares the two."""
        return {key: value for key, value in asdict(self).items() if value or key not in ("intensity", "weight_rms")}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "EncoderSpec":
        fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in saved.items()}
        fields["intensity"] = Intensity.of_run(saved)
        return EncoderSpec(**fields)


class Encoder(nn.Module):
    """From (B, C, H, W) images in [0, 1] to (B, width) features. A ViT also has `embed` and `encode`."""

    mean: Tensor
    std: Tensor
    network: Any

    def __init__(self, spec: EncoderSpec, drop_path: float = 0, checkpointing: bool = False) -> None:
        import timm

        super().__init__()
        self.spec, self.checkpointing = spec, checkpointing
        self.origin, self.pretrained = "random weights", False
        try:
            self.network = timm.create_model(
                spec.architecture, num_classes=0, drop_path_rate=drop_path or None, **spec.arguments
            )
            if checkpointing and not self.is_vit:
                self.network.set_grad_checkpointing()
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"timm cannot build {spec.architecture} like this: {error}. Check the encoder settings."
            ) from error
        self.width: int = getattr(self.network, "head_hidden_size", self.network.num_features)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(spec, name)).view(-1, 1, 1), persistent=False)
        if spec.stem_stride and spec.stem_stride != 4:
            self._shrink_stem(spec.stem_stride)
        if spec.norm_eps:
            set_norm_eps(self.network, spec.norm_eps)
        self.prompts = None
        if spec.prompts:
            # Equal prompts would get equal gradients, and stay copies of each other.
            sets = len(self.network.blocks) if spec.prompts == "deep" else 1
            self.prompts = nn.Parameter(0.02 * torch.randn(sets, spec.prompt_count, self.width))

    @property
    def is_vit(self) -> bool:
        from timm.models import VisionTransformer

        return type(self.network) is VisionTransformer

    @property
    def patch_size(self) -> int:
        return self.network.patch_embed.patch_size[0]

    @property
    def grid(self) -> tuple[int, int]:
        return self.network.patch_embed.grid_size

    def describe(self) -> str:
        spec, parameters = self.spec, sum(parameter.numel() for parameter in self.network.parameters())
        prompts = f", {spec.prompt_count} {spec.prompts} prompts" if spec.prompts else ""
        family = type(self.network).__name__
        return (
            f"Encoder: {family} of {parameters:,} parameters on {spec.size[1]}x{spec.size[0]}, {self.origin}{prompts}"
        )

    def standardize(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        if not self.is_vit:
            return self.network(self.standardize(images).contiguous(memory_format=torch.channels_last))
        prefix, patches = self.encode(*self.embed(images))
        if self.spec.pool == "mean":
            return self.network.fc_norm(patches.mean(1))
        return self.network.forward_head(torch.cat([prefix, patches], dim=1))

    def embed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The prefix (the class token first) and the (B, N, D) patch tokens, with position embeddings added."""
        tokens = add_prefix_and_positions(self.network, self.network.patch_embed(self.standardize(images)))
        return tokens[:, : self.network.num_prefix_tokens], tokens[:, self.network.num_prefix_tokens :]

    def encode(self, prefix: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        """The prefix and the patch tokens after the blocks and the final norm. Any subset of the patches will do."""
        tokens = self.network.norm_pre(torch.cat([prefix, patches], dim=1))
        length = tokens.shape[1]
        for index, block in enumerate(self.network.blocks):
            if self.prompts is not None and index < len(self.prompts):
                tokens = torch.cat([tokens[:, :length], self.prompts[index].expand(len(tokens), -1, -1)], dim=1)
            tokens = run_blocks([block], tokens, self.checkpointing)
        tokens = self.network.norm(tokens[:, :length])
        return tokens[:, : prefix.shape[1]], tokens[:, prefix.shape[1] :]

    def _shrink_stem(self, stride: int) -> None:
        network = self.network
        if not has_plain_stem(network) or stride == 3:
            raise InputError("encoder.stem_stride is 1, 2 or 4, and needs a ResNet with a 7x7 stem. Set it to null.")
        network.conv1 = nn.Conv2d(self.spec.channels, network.conv1.out_channels, 3, stride, padding=1, bias=False)
        nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out", nonlinearity="relu")
        network.maxpool = nn.Identity()


def weight_rms(weights: Mapping[str, Tensor], prefix: str = "network.") -> float | None:
    """The median over a network's matrices and kernels of their root mean square."""
    own = [t for name, t in weights.items() if name.startswith(prefix) and name.endswith("weight") and t.ndim > 1]
    return float(f"{median(float(t.float().norm()) / t.numel() ** 0.5 for t in own):.2g}") if own else None


def synchronize_batch_norms(model: nn.Module) -> None:
    """Convert to SyncBatchNorm in place. torch's own conversion drops the activations that timm fuses in."""
    from timm.layers import convert_sync_batchnorm

    convert_sync_batchnorm(model)


def check_batch_norms(model: nn.Module, own_batch: int, microbatch_size: int | None) -> None:
    """Refuse a layout that would leave one image alone in a forward pass of a model with BatchNorm."""
    alone = own_batch < max(2 * math.ceil(own_batch / (microbatch_size or own_batch or 1)), 1)
    if alone and any(hasattr(module, "track_running_stats") for module in model.modules()):
        raise InputError("BatchNorm needs two images in each forward pass. Raise batch_size or microbatch_size.")


def has_plain_stem(network: nn.Module) -> bool:
    from timm.models import ResNet

    return isinstance(network, ResNet) and isinstance(network.conv1, nn.Conv2d)


def set_norm_eps(model: nn.Module, eps: float) -> None:
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = eps


def run_blocks(blocks: Iterable[nn.Module], tokens: Tensor, checkpointing: bool) -> Tensor:
    for block in blocks:
        recompute = checkpointing and torch.is_grad_enabled()
        tokens = checkpoint(block, tokens, use_reentrant=False) if recompute else block(tokens)
    return tokens
