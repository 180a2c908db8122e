"""Any timm network as a pyramid of feature maps."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from toolkit.common.errors import InputError, did_you_mean
from toolkit.images.intensity import Intensity
from toolkit.images.raw import count_channels
from toolkit.segmentation.models.deterministic import DeterministicResizing
from toolkit.segmentation.models.layers import Standardize, resize
from toolkit.training.checkpoints.store import list_checkpoints

_TIMM_EDITIONS = "Most transformers models have an edition in timm, such as vit_small_patch14_dinov2.lvd142m."
_NOT_TIMMS = f"Name a whole timm model, not an export of prompts. {_TIMM_EDITIONS}"


class Backbone(nn.Module):
    """Up to four (B, channels, h, w) maps, from fine to coarse, for images whose sides divide by `multiple`.

    `name` is a timm name, `hf-hub:REPO` or a folder that timm saved. A network that only takes one size is built
    for `size` if it can be, and is given resized images. `saved_config` is an earlier backbone's `config`, with
    which its repository or folder is not needed again. `intensity` gives the input's channels, if not RGB: timm
    sums a pretrained stem's kernels for one channel, and repeats them, scaled by 3 / channels, for others.
    """

    def __init__(
        self,
        name: str,
        pretrained: bool,
        size: tuple[int, int],
        saved_config: str | None = None,
        intensity: Intensity | None = None,
    ) -> None:
        super().__init__()
        with timm_source(name, saved_config) as source:
            self._build(name, source, pretrained, size, intensity)

    def _build(
        self, name: str, source: str, pretrained: bool, size: tuple[int, int], intensity: Intensity | None
    ) -> None:
        outline = _create(source, out_indices=(0,))
        self.config = _read_config(source)
        strides = [level["reduction"] for level in outline.feature_info.info]
        self.single_stride = len(set(strides)) == 1
        self.multiple = max(strides)
        if self.single_stride:  # a plain transformer, read at each quarter of its depth
            levels = sorted({max(len(strides) * quarter // 4 - 1, 0) for quarter in (1, 2, 3, 4)})
        else:
            levels = sorted({stride: level for level, stride in enumerate(strides)}.values())[-4:]

        about = outline.pretrained_cfg
        self.standardize = Standardize.for_backbone(about, intensity)
        stem = stem_options(name, about, intensity, pretrained)
        padded = tuple(side + -side % self.multiple for side in size)
        options, self.fixed_size = _find_size_options(source, about, padded, levels)
        self.network = _create(source, pretrained=pretrained, out_indices=levels, **options, **stem)
        try:
            self.channels = self._measure_and_freeze_unused(padded)
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"model.backbone: {name} fails on an input of {size[1]}x{size[0]}: {error}\n"
                "Raise data.size, or choose another backbone."
            ) from error

    def forward(self, images: Tensor) -> list[Tensor]:
        size = images.shape[-2:]
        strict = not images.is_cpu and torch.are_deterministic_algorithms_enabled()
        with DeterministicResizing() if strict else nullcontext():
            maps = self.network(self.standardize(resize(images, self.fixed_size or size)))
        if getattr(self.network, "output_fmt", "NCHW") == "NHWC":
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        if self.single_stride:  # strides 4 to 32, as from a convolutional network
            maps = [resize(level, [-(-side // (4 << index)) for side in size]) for index, level in enumerate(maps)]
        return maps

    def pad(self, images: Tensor) -> Tensor:
        """Extend the images to the right and below, so that their sides divide by `multiple`."""
        below, right = (-side % self.multiple for side in images.shape[-2:])
        return F.pad(images, (0, right, 0, below), mode="replicate") if below or right else images

    @torch.enable_grad()
    def _measure_and_freeze_unused(self, size: tuple[int, ...]) -> list[int]:
        """Some networks keep layers beyond their last feature map, and DDP would wait for their gradients."""
        self.eval()
        maps = self(torch.zeros(1, len(self.standardize.mean), *(min(side, 8 * self.multiple) for side in size)))
        self.train()
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad([level.sum() for level in maps], trained, allow_unused=True)
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        return [level.shape[1] for level in maps]


@contextmanager
def timm_source(name: str, saved_config: str | None) -> Iterator[str]:
    """What `timm.create_model` takes for a backbone's name, or for the config that a run saved of it."""
    with tempfile.TemporaryDirectory() as folder:
        if saved_config:
            Path(folder, "config.json").write_text(saved_config, encoding="utf-8")
        yield f"local-dir:{folder}" if saved_config else _source(name)


def stem_options(name: str, about: dict[str, Any], intensity: Intensity | None, pretrained: bool) -> dict[str, Any]:
    own, wanted = about.get("input_size", (3,))[0], intensity.channels if intensity else 3
    if own == 3 or not pretrained:
        return {"in_chans": wanted} if intensity or own != 3 else {}
    if own != wanted:
        raise InputError(
            f"model.backbone: {name} was trained on {count_channels(own)}, but the images have {wanted}. Only "
            "an RGB stem can be adapted, so choose another backbone."
        )
    # timm would take these weights for RGB, fail to adapt them, and start the stem anew.
    return {"in_chans": own, "pretrained_cfg_overlay": {"first_conv": None}}


def _source(name: str) -> str:
    if ":" in name or timm.is_model(name):
        return name
    if (folder := Path(name).expanduser()).is_dir():
        if list_checkpoints(folder) and not (folder / "config.json").exists():
            raise InputError(f"model.backbone: {name} is a run. Run its recipe's export, and name {folder / 'export'}.")
        return f"local-dir:{folder}"
    raise InputError(
        f"model.backbone: {name} is neither a timm model nor a folder.{did_you_mean(name, timm.list_models())} "
        f"timm.list_models() gives the names. {_TIMM_EDITIONS * ('/' in name)}".strip()
    )


def read_backbone_config(name: str) -> str | None:
    source = _source(name)
    _create(source, out_indices=(0,))  # says what is wrong with a source
    return _read_config(source)


def _read_config(source: str) -> str | None:
    """The text that describes a network, unless timm knows it by name."""
    kind, _, place = source.partition(":")
    if not place:
        return None
    if kind == "local-dir":
        return Path(place, "config.json").read_text(encoding="utf-8")
    repository, _, revision = place.partition("@")
    return Path(hf_hub_download(repository, "config.json", revision=revision or None)).read_text(encoding="utf-8")


def _create(source: str, **options: Any) -> Any:
    try:
        return timm.create_model(source, features_only=True, **options)
    except Exception as error:  # timm and the hub's client have many kinds, with no common base
        advice = (
            "Check the network connection, name a folder that timm saved, or set model.pretrained=false."
            if options.get("pretrained")
            else "Choose another backbone."
        )
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if isinstance(error, KeyError):
            reason, advice = f"its config.json lacks {error}", _NOT_TIMMS
        raise InputError(f"model.backbone: timm cannot load {source}: {reason}. {advice}") from error


def _find_size_options(
    source: str, about: dict[str, Any], size: tuple[int, ...], levels: list[int]
) -> tuple[dict[str, Any], Any]:
    """timm's arguments for the least constrained input size that works, and the one size that they allow, if any."""
    native = tuple(about.get("input_size", (3, 224, 224))[1:])
    if not about.get("fixed_input_size"):
        return {}, None
    candidates: list[tuple[dict[str, Any], Any]] = [({"dynamic_img_size": True}, None), ({"img_size": size}, size)]
    for options, fixed_size in candidates:
        try:
            network = _create(source, out_indices=levels, in_chans=3, **options).eval()
            # Several networks accept and ignore any argument, so only a forward pass tells.
            with torch.no_grad():
                network(torch.zeros(1, 3, *size))
                if fixed_size is None and size == native:
                    network(torch.zeros(1, 3, size[0], 2 * size[1]))
        except (InputError, AssertionError, RuntimeError):
            continue
        return options, fixed_size
    return {}, native
