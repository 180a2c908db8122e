"""Parameter groups with layer-wise learning-rate decay, and the schedule that they share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from timm.models import group_parameters
from torch import nn
from torch.optim import Optimizer

from toolkit.pretraining.lars import LARS
from toolkit.pretraining.models.encoder import Encoder, weight_rms
from toolkit.pretraining.settings import OptimizerSettings
from toolkit.training.step.schedules import scale_lr, warmup_cosine

_SMALL_ENCODER = 2_000_000  # parameters


def _peak_lr(settings: OptimizerSettings, batch_size: int) -> float:
    return (settings.lr or settings.scratch_lr or 0) * batch_size / (settings.reference_batch_size or batch_size)


def _encoder_limit(encoder: Encoder, settings: OptimizerSettings) -> tuple[float, str] | None:
    """The highest default rate in batches of up to 256, and the kind of encoder; None for a small one.

    Adam moves each weight by about the rate, whatever its gradient. So trained weights bear a rate in proportion to
    their size, which differs sevenfold among ResNet-18s, and a layer's output moves in proportion to its width.
    Networks with BatchNorm bear far more.
    """
    network = encoder.network
    if sum(each.numel() for each in network.parameters() if each.requires_grad) < _SMALL_ENCODER:
        return None
    rms = encoder.pretrained and (encoder.spec.weight_rms or weight_rms(encoder.state_dict()))
    if any(hasattr(module, "track_running_stats") for module in network.modules()):
        return (1e-2 * rms, f"a pretrained network with BatchNorm and weights of {rms}") if rms else None
    share = 3e-3 if settings.layer_decay < 1 else 1e-3  # the decay spares the first blocks, which bear least
    family = f"{type(network).__name__} of width {encoder.width}"
    at_384, kind = (share * rms, f"a pretrained {family} with weights of {rms}") if rms else (3e-4, f"a new {family}")
    return at_384 * 384 / max(encoder.width, 384), kind


def _encoder_factor(encoder: Encoder, settings: OptimizerSettings, batch_size: int) -> float:
    if settings.lr or settings.kind not in ("adam", "adamw") or not (limit := _encoder_limit(encoder, settings)):
        return 1
    highest = limit[0] * max(batch_size / 256, 1) ** 0.5  # Adam's scaling rule
    return min(highest / _peak_lr(settings, batch_size), 1)


@dataclass(frozen=True)
class Schedule:
    """Each step's learning rates, in a run of `steps` over a data set of `samples`."""

    settings: OptimizerSettings
    batch_size: int
    steps: int
    samples: int

    @property
    def epochs(self) -> float:
        return self.steps / (self.samples / self.batch_size)

    def apply(self, optimizer: Optimizer, step: int) -> float:
        """Set the optimizer up for a step. Returns the rate of the weights that have no factor of their own."""
        scale_lr(optimizer, factor := self._factor(step))
        return factor * _peak_lr(self.settings, self.batch_size)

    def describe(self, encoder: Encoder) -> str:
        peak, factor = (
            _peak_lr(self.settings, self.batch_size),
            _encoder_factor(encoder, self.settings, self.batch_size),
        )
        if factor == 1 or not (limit := _encoder_limit(encoder, self.settings)):
            return f"Peak learning rate: {peak:.2g}"
        return (
            f"Peak learning rate: {factor * peak:.2g} for the encoder, as {limit[1]}, and {peak:.2g} for the rest. "
            "optimizer.lr sets one for all."
        )

    def _factor(self, step: int) -> float:
        settings, warmup_steps = self.settings, round(self.settings.warmup_fraction * self.steps)
        if step < warmup_steps:
            return step / warmup_steps
        if settings.schedule == "steps":
            return settings.drop_factor ** int(step * self.batch_size / (self.samples * settings.drop_epochs) + 1e-9)
        return warmup_cosine(step, self.steps, warmup_steps, settings.final_factor)


def make_optimizer(
    model: nn.Module,
    encoder: Encoder,
    settings: OptimizerSettings,
    batch_size: int,
    lr_factors: Mapping[nn.Module, float] | None = None,
) -> Optimizer:
    """AdamW, Adam, SGD or LARS for what `model` trains. `lr_factors` multiplies the rate of some of its modules.

    Within the encoder, a layer at depth k below the head gets lr × layer_decay^k.
    """
    depths = _depths_below_top(encoder) if settings.layer_decay < 1 else {}
    factors = {parameter: settings.layer_decay**depth for parameter, depth in depths.items()}
    factors |= {p: factor for module, factor in (lr_factors or {}).items() for p in module.parameters()}
    # Their groups stay apart even at one rate, so that a run can resume with optimizer.lr set.
    limited = settings.scratch_lr and encoder and _encoder_limit(encoder, settings)
    own = set(encoder.network.parameters()) if limited else set()
    slower = _encoder_factor(encoder, settings, batch_size) if limited else 1
    members: dict[tuple[float, bool, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            factor = factors.get(parameter, 1) * (slower if parameter in own else 1)
            members.setdefault((factor, parameter.ndim > 1, parameter in own), []).append(parameter)
    lr = _peak_lr(settings, batch_size)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": lr * factor, "weight_decay": settings.weight_decay * decayed}
        | ({"trust": 0} if settings.kind == "lars" and not decayed else {})
        for (factor, decayed, _), parameters in members.items()
    ]
    if settings.kind == "lars":
        return LARS(groups, lr, settings.momentum, settings.lars_trust)
    if settings.kind == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
    adam = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    return adam(groups, betas=(settings.momentum, settings.beta2), fused=True)


def _depths_below_top(encoder: Encoder) -> dict[nn.Parameter, int]:
    """1 for the last block and one more for each before it, down to the embeddings. Final norms go with the head."""
    network = encoder.network
    if not hasattr(network, "group_matcher"):  # not timm's, so it counts as one block
        return dict.fromkeys(network.parameters(), 1)
    layers = group_parameters(network, network.group_matcher(coarse=False), reverse=True)
    inner = {name: layer for name, layer in layers.items() if not name.startswith(("norm.", "fc_norm.", "head."))}
    top = max(inner.values()) + 1
    return {parameter: top - inner[name] for name, parameter in network.named_parameters() if name in inner}
