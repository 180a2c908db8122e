"""BatchNorm on a batch of one, and on several processes."""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase


def allow_batch_of_one(model: nn.Module) -> None:
    """One image pooled to 1x1 has no variance, so a BatchNorm that is given one uses its running statistics.

    Hooks reach a backbone's own kinds of BatchNorm too, and leave the names of its weights alone.
    """
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.register_forward_pre_hook(_pause_statistics)
            module.register_forward_hook(_resume_statistics, always_call=True)


def _pause_statistics(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    if norm.training and inputs[0].numel() == norm.num_features:
        norm.training, norm.paused = False, True


def _resume_statistics(norm: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    if getattr(norm, "paused", False):
        norm.training, norm.paused = True, False


@torch.no_grad()
def average_norm_statistics(model: nn.Module, accelerator: Accelerator) -> None:
    """Replace all running means and variances by their mean over processes, in one exchange.

    Call it after each step. The processes then agree on all that a checkpoint or an EMA takes from the model.
    """
    if accelerator.num_processes == 1:
        return
    norms = [module for module in model.modules() if isinstance(module, _NormBase)]
    buffers = [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var) if buffer is not None]
    if buffers:
        means = accelerator.reduce(torch.cat(buffers), "mean")
        torch._foreach_copy_(buffers, means.split([len(buffer) for buffer in buffers]))
