"""The seam through which `toolkit check` watches and varies a recipe's loop. Ordinary runs have no observer."""

from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from accelerate import Accelerator
from torch import nn

from toolkit.training.step.loading.batches import Batch
from toolkit.training.step.loading.streams import Stream
from toolkit.training.step.sample_order import Draw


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

    def report(self, values: Mapping[str, float]) -> None:
        """Told what `Run.report` is given on the main process."""

    def stream(self, stream: Stream) -> Any:
        """The data set that a `StepLoader` reads in place of `stream`."""

    def draw(self, draw: Draw) -> Draw:
        """The samples that a step gets in place of these."""

    def batch(self, parts: Iterable[Any], own_collate_fn: bool) -> None:
        """Told a step's data: as a whole, or that of each microbatch."""

    def microbatches(self, parts: Iterator[Batch]) -> Iterator[Batch]:
        """What `StepLoader.microbatches` returns in place of `parts`."""


current_observer: ContextVar[Observer | None] = ContextVar("current_observer", default=None)
"""Set it before calling a recipe's `train`. Each `Run` and `StepLoader` reads it once, when it is built."""
