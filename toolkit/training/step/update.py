"""From per-element losses to an optimizer update, without waiting for the device."""

import math

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_
from torch.optim import Optimizer

from toolkit.common.private_names import foreach_norm, mark_as_stepped
from toolkit.training.step.links import StepLinks


def masked_mean(values: Tensor, mask: Tensor, coverage: Tensor | None = None) -> Tensor:
    """The mean of `values` where the boolean `mask` is true, and 0 if that is nowhere.

    `coverage` is the valid fraction of the step's global batch: `accelerator.reduce(mask.float().mean(),
    "mean")`, taken before the batch is split. With it every valid element counts the same, however
    unevenly the valid ones fall on processes and microbatches.
    """
    if coverage is None:
        coverage = mask.float().mean()
    return torch.where(mask, values, 0).mean() / coverage.clamp(min=1e-12)


def guarded_step(optimizer: Optimizer, accelerator: Accelerator, max_grad_norm: float | None = None) -> Tensor:
    """Update the weights unless a gradient is not finite. Returns whether it did, as a flag on the device.

    A fused optimizer skips on the device. Any other makes the host wait for the flag. An open `Run` logs the
    gradient's L2 norm, and ends on too many skips.
    """
    if accelerator.scaler is not None:
        accelerator.unscale_gradients(optimizer)
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    gradients = [p.grad for p in parameters]
    norms = torch.stack(foreach_norm(gradients)) if gradients else torch.zeros(1, device=accelerator.device)
    norm = torch.linalg.vector_norm(norms)
    applied = norm < math.inf
    if metrics := StepLinks.of(accelerator).metrics:
        metrics.add_update(norm, parameters, norms)
    if max_grad_norm is not None:
        clip_grads_with_norm_(parameters, max_grad_norm, norm)

    # Without a scaler the prepared optimizer would only add a search for an optional package, on every call.
    inner = getattr(optimizer, "optimizer", optimizer)
    if isinstance(inner, torch.optim.SGD) and not inner.state:
        _start_momentum_at_zero(inner)
    mark_as_stepped(optimizer)
    if accelerator.scaler is not None:
        optimizer.step()  # the scaler skips, and lowers the loss scale
    elif inner.defaults.get("fused") and _reading_waits(applied):
        inner.found_inf = (~applied).float()  # type: ignore[union-attr]
        inner.step()
        del inner.found_inf  # type: ignore[union-attr]
    elif applied:
        inner.step()
    return applied


def _reading_waits(flag: Tensor) -> bool:
    return not flag.is_cpu


def _start_momentum_at_zero(sgd: torch.optim.SGD) -> None:
    """If its first update is skipped, as is usual in fp16, fused SGD leaves its own buffers uninitialised."""
    for group in sgd.param_groups:
        if group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
