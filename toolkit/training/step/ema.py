"""An exponential moving average of a model."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.common.private_names import foreach_add_, foreach_mul_, foreach_sub


class EMA:
    """`model` is a frozen copy of `source` with ξ ← decay · ξ + (1 − decay) θ. Build it before `accelerator.prepare`.

    `torch.optim.swa_utils.AveragedModel` reads its counter on the host, and cannot skip an update on a
    device flag. Floating-point buffers are averaged like weights; other buffers are copied.
    """

    def __init__(self, source: nn.Module, decay: float = 0.999) -> None:
        self.decay = decay
        self._source = source
        # bfloat16 would round a 0.1% update to nothing.
        self.model = copy.deepcopy(source).float().requires_grad_(False).eval()

    @torch.no_grad()
    def update(self, applied: Tensor | bool = True, decay: float | None = None) -> None:
        """Move towards the source if `guarded_step` applied its update. `decay` serves a schedule."""
        floats, targets = [], []
        for average, current in zip(_tensors(self.model), _tensors(self._source), strict=True):
            if average.is_floating_point():
                floats.append(average)
                targets.append(current.to(average.dtype))
            else:
                average.copy_(current)
        moves = foreach_sub(targets, floats)
        foreach_mul_(moves, applied * (1 - (self.decay if decay is None else decay)))
        foreach_add_(floats, moves)

    def restart(self) -> None:
        """Forget the past, as after loading new weights into the source."""
        self.model.load_state_dict(self._source.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]
