"""Parameter groups with layer-wise learning-rate decay, and the schedule that they share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from timm.models import group_parameters
from torch import nn
from torch.optim import Optimizer

from toolkit.pretraining.lars import LARS
from toolkit.pretraining.models.encoder import Encoder
from toolkit.pretraining.settings import OptimizerSettings
from toolkit.training.step.schedules import scale_lr, warmup_cosine


def _peak_lr(settings: OptimizerSettings, batch_size: int) -> float:
    return settings.lr * batch_size / (settings.reference_batch_size or batch_size)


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
    """For the trainable parameters of `model`. `lr_factors` multiplies the learning rate of some of its modules.

    Within the encoder, a layer at depth k below the head gets lr × layer_decay^k.
    """
    depths = _depths_below_top(encoder) if settings.layer_decay < 1 else {}
    factors = {parameter: settings.layer_decay**depth for parameter, depth in depths.items()}
    factors |= {p: factor for module, factor in (lr_factors or {}).items() for p in module.parameters()}
    members: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            members.setdefault((factors.get(parameter, 1), parameter.ndim > 1), []).append(parameter)
    lr = _peak_lr(settings, batch_size)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "lr": lr * factor, "weight_decay": settings.weight_decay * decayed}
        | ({"trust": 0} if settings.kind == "lars" and not decayed else {})
        for (factor, decayed), parameters in members.items()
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
    layers = group_parameters(network, network.group_matcher(coarse=False), reverse=True)
    inner = {name: layer for name, layer in layers.items() if not name.startswith(("norm.", "fc_norm.", "head."))}
    top = max(inner.values()) + 1
    return {parameter: top - inner[name] for name, parameter in network.named_parameters() if name in inner}
