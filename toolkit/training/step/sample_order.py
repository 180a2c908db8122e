"""Which samples a step holds, and the key from which each one's random numbers come."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from toolkit.common.errors import InputError
from toolkit.common.randomness import derive_seed

Draw = tuple[np.ndarray, np.ndarray]  # (B,) sample indices and (B,) keys, both int64


@dataclass(frozen=True)
class SampleOrder:
    samples: int
    batch_size: int | Callable[[int], int]
    seed: int
    rank: int
    processes: int

    def __post_init__(self) -> None:
        if not self.samples:
            raise InputError("The training data is empty. Check the setting that names it.")
        self._size_at(0)

    def draws_from(self, first_step: int) -> Iterator[Draw]:
        """This process's part of each step."""
        if callable(self.batch_size):
            position = sum(map(self.batch_size, range(first_step)))
        else:
            position = first_step * self.batch_size
        epoch, offset = divmod(position, self.samples)
        waiting = self._shuffled(epoch)[offset:]
        for step in itertools.count(first_step):
            size = self._size_at(step)
            while len(waiting) < size:
                epoch += 1
                waiting = np.concatenate([waiting, self._shuffled(epoch)])
            keys = (np.random.PCG64(derive_seed(self.seed, "samples", step)).random_raw(size) >> 1).view(np.int64)
            mine = slice(size // self.processes * self.rank, size // self.processes * (self.rank + 1))
            yield waiting[mine], keys[mine]
            waiting = waiting[size:]

    def _size_at(self, step: int) -> int:
        size = self.batch_size(step) if callable(self.batch_size) else self.batch_size
        if size < 1 or size % self.processes:
            lower = size - size % self.processes
            nearest = " or ".join(str(n) for n in (lower, lower + self.processes) if n > 0)
            raise InputError(f"{self.processes} processes cannot share batch_size={size}. Use {nearest}.")
        return size

    def _shuffled(self, epoch: int) -> np.ndarray:
        return np.random.default_rng(derive_seed(self.seed, "order", epoch)).permutation(self.samples)
