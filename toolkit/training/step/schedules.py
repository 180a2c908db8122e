"""Schedules are functions of the step, so a resumed run has nothing of them to restore."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import NonNegativeFloat, ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from torch.optim import Optimizer

Ramp = tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]


def _check_weight(value: Any, convert: ValidatorFunctionWrapHandler) -> Any:
    try:
        weight = convert(value)
    except ValidationError:
        raise ValueError("give a number from 0 up, or a ramp [start, end, first, last]") from None
    if isinstance(weight, tuple) and not weight[0] <= weight[1] <= 1:
        raise ValueError("a ramp [start, end, first, last] needs start <= end <= 1, as fractions of the run")
    return weight


Weight = Annotated[NonNegativeFloat | Ramp, WrapValidator(_check_weight)]
"""The type of a setting that is a number, or a ramp [start, end, first, last] for `ramp`."""


def ramp(weight: float | Ramp, progress: float) -> float:
    """A number as it is; a ramp goes linearly from `first` to `last` as progress goes from `start` to `end`."""
    if not isinstance(weight, tuple):
        return weight
    start, end, first, last = weight
    if progress >= end:
        return last
    if progress <= start:
        return first
    return first + (last - first) * (progress - start) / (end - start)


def warmup_cosine(step: int, steps: int, warmup_steps: int = 0, final: float = 0.0) -> float:
    """A factor that climbs to 1 over the warm-up and then falls to `final` along half a cosine."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = min((step - warmup_steps) / max(steps - warmup_steps, 1), 1)
    return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2


def exponential_decay(step: int, steps: int, final: float = 0.1) -> float:
    """The factor `final` ** (step / steps), which falls from 1 to `final`."""
    return final ** (step / steps)


def stepped_decay(
    step: int, steps: int, warmup_steps: float = 0, drops: Sequence[float] = (), ratio: float = 0.1
) -> float:
    """A factor that climbs from 0 to 1 over the warm-up, and falls by `ratio` at each of these fractions of the run."""
    return step / warmup_steps if step < warmup_steps else ratio ** sum(step >= drop * steps for drop in drops)


def scale_lr(optimizer: Optimizer, factor: float) -> None:
    """Set each group's learning rate to `factor` times the rate that it was built with."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * float(factor)
