"""Numbers that change from step to step, in a form that compiled code and CUDA graphs can read."""

import torch
from torch import Tensor


class StepNumbers:
    """Turns numbers into scalar tensors on a device. On a GPU, each call overwrites those of the one before.

    Compiled code would be compiled again for each new float, and a CUDA graph replays reads of fixed addresses.
    """

    def __init__(self) -> None:
        self._stored = torch.empty(0)

    def __call__(self, device: torch.device, *numbers: float) -> tuple[Tensor, ...]:
        values = torch.tensor(numbers, dtype=torch.float32, device="cpu")
        if device.type == "cpu":
            return values.unbind()
        if self._stored.device != device or len(self._stored) != len(values):
            with torch.inference_mode(False):
                self._stored = torch.empty_like(values, device=device)
        return self._stored.copy_(values, non_blocking=True).unbind()
