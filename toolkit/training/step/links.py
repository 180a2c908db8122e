"""How a run, its loaders and `guarded_step` find each other, whichever is built first."""

from typing import Protocol
from weakref import WeakSet

from toolkit.common.per_accelerator import PerAccelerator
from toolkit.training.step.metrics import PendingMeans


class Loader(Protocol):
    @property
    def _dataset_length(self) -> int: ...

    def _end_workers(self) -> None: ...


class StepLinks(PerAccelerator):
    def __init__(self) -> None:
        self.loaders: WeakSet[Loader] = WeakSet()
        self.metrics: PendingMeans | None = None  # of the run that is open

    def dataset_lengths(self) -> set[int]:
        return {loader._dataset_length for loader in self.loaders}

    def end_workers(self) -> None:
        """Left to the garbage collector they would stay, as a notebook keeps the frames of its last exception."""
        for loader in list(self.loaders):
            loader._end_workers()
