"""The seam through which `toolkit check` watches and varies a recipe's loop. Ordinary runs have no observer."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from accelerate import Accelerator
from torch import nn

if TYPE_CHECKING:
    from toolkit.training.step.loader import Batch


class ObservedRun(NamedTuple):
    accelerator: Accelerator
    model: nn.Module
    export: nn.Module
    state: Mapping[str, Any]
    steps: int


class Observer(Protocol):
    def before_step(self, run: ObservedRun, step: int) -> None: ...

    def after_step(self, run: ObservedRun, step: int, used_prepared_loader: bool) -> None: ...

    def evaluates(self, interval: int | None) -> bool:
        """The answer of `Run.every`."""

    def batch(self, batch: "Batch") -> "Batch":
        """What `StepLoader.batch` returns in place of `batch`."""

    def microbatches(self, parts: Iterator["Batch"]) -> Iterator["Batch"]:
        """What `StepLoader.microbatches` returns in place of `parts`."""


current_observer: ContextVar[Observer | None] = ContextVar("current_observer", default=None)
"""Set it before calling a recipe's `train`. Each `Run` and `StepLoader` reads it once, when it is built."""
