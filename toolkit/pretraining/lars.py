"""LARS (You et al. 2017), as BYOL uses it. timm's needs a host sync to skip a non-finite update."""

from typing import Any

import torch
from torch.optim import Optimizer

from toolkit.common.private_names import foreach_add_, foreach_mul, foreach_mul_, foreach_norm, foreach_sub_


class LARS(Optimizer):
    """Momentum SGD with a trust ratio for each tensor w, whose gradient is g:

        u = g + weight_decay w
        m ← momentum m + trust (‖w‖₂ / ‖u‖₂) u
        w ← w − lr m

    u is left unscaled in groups whose `trust` is 0, and where either norm is 0.
    """

    def __init__(self, groups: Any, lr: float, momentum: float, trust: float, weight_decay: float = 0) -> None:
        # `fused` tells `guarded_step` that this optimizer heeds `found_inf` on the device.
        defaults = {"lr": lr, "momentum": momentum, "trust": trust, "weight_decay": weight_decay, "fused": True}
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (weights := [parameter for parameter in group["params"] if parameter.grad is not None]):
                continue
            applied = 1 - getattr(self, "found_inf", weights[0].new_zeros(()))
            updates = [weight.grad.nan_to_num(0, 0, 0) for weight in weights]
            foreach_add_(updates, weights, alpha=group["weight_decay"])
            foreach_mul_(updates, applied)
            if group["trust"]:
                weight_norms, update_norms = (torch.stack(foreach_norm(each)) for each in (weights, updates))
                factors = group["trust"] * weight_norms / update_norms
                foreach_mul_(updates, torch.where((weight_norms > 0) & (update_norms > 0), factors, 1).unbind())
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
            foreach_mul_(buffers, 1 - applied * (1 - group["momentum"]))
            foreach_add_(buffers, updates)
            foreach_sub_(weights, foreach_mul(buffers, applied * group["lr"]))
