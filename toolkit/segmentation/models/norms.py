"""BatchNorm on a batch of one."""

from typing import Any

from torch import Tensor, nn

from toolkit.common.private_names import BatchNormBase


def allow_batch_of_one(model: nn.Module) -> None:
    """One image pooled to 1x1 has no variance, so a BatchNorm that is given one uses its running statistics.

    Hooks reach a backbone's own kinds of BatchNorm too, and leave the names of its weights alone.
    """
    for module in model.modules():
        if isinstance(module, BatchNormBase):
            module.register_forward_pre_hook(_pause_statistics)
            module.register_forward_hook(_resume_statistics, always_call=True)


def _pause_statistics(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    if norm.training and inputs[0].numel() == norm.num_features:
        norm.training, norm.paused = False, True


def _resume_statistics(norm: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    if getattr(norm, "paused", False):
        norm.training, norm.paused = True, False
