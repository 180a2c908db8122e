"""BatchNorm on several processes."""

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.common.private_names import NormBase, foreach_copy_


@torch.no_grad()
def average_norm_statistics(model: nn.Module, accelerator: Accelerator) -> None:
    """Replace all running means and variances by their mean over processes, in one all-reduce.

    Call it after each step. The processes then agree on all that a checkpoint or an EMA takes from the model.
    """
    if accelerator.num_processes == 1:
        return
    norms = [module for module in model.modules() if isinstance(module, NormBase)]
    buffers = [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var) if buffer is not None]
    if buffers:
        means = accelerator.reduce(torch.cat(buffers), "mean")
        foreach_copy_(buffers, means.split([len(buffer) for buffer in buffers]))
