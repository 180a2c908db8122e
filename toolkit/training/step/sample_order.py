"""Which samples a step holds, and the key from which each one's random numbers come."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.common.randomness import derive_seed

Draw = tuple[np.ndarray, np.ndarray]  # (B,) sample indices and (B,) keys, both int64


@dataclass(frozen=True)
class SampleOrder:
    samples: int | None  # a stream has no length, and takes only the keys
    batch_size: int | Callable[[int], int]
    seed: int
    rank: int
    processes: int
    weights: np.ndarray | None = None  # from `checked_weights`

    def __post_init__(self) -> None:
        if self.samples == 0:
            raise InputError("The training data is empty. Check the setting that names it.")
        self._size_at(0)

    def draws_from(self, first_step: int) -> Iterator[Draw]:
        """This process's part of each step."""
        assert self.samples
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
            yield waiting[self._own_rows(size)], self.keys_at(step)
            waiting = waiting[size:]

    def keys_at(self, step: int) -> np.ndarray:
        size = self._size_at(step)
        return random_keys(size, self.seed, "samples", step)[self._own_rows(size)]

    def _own_rows(self, size: int) -> slice:
        return slice(size // self.processes * self.rank, size // self.processes * (self.rank + 1))

    def _size_at(self, step: int) -> int:
        size = self.batch_size(step) if callable(self.batch_size) else self.batch_size
        if size < 1 or size % self.processes:
            lower = size - size % self.processes
            nearest = " or ".join(str(n) for n in (lower, lower + self.processes) if n > 0)
            raise InputError(f"{self.processes} processes cannot share batch_size={size}. Use {nearest}.")
        return size

    def _shuffled(self, epoch: int) -> np.ndarray:
        assert self.samples
        generator = np.random.default_rng(derive_seed(self.seed, "order", epoch))
        order = generator.permutation(self.samples)
        if self.weights is None:
            return order
        # Systematic resampling: a sample that is due 2.3 times in an epoch comes twice or three times.
        # Independent draws would leave out over a third of a class whose weight is 1.
        due = np.cumsum(self.weights[order], dtype=np.float64)
        reached = np.floor(due / due[-1] * self.samples + generator.random()).clip(max=self.samples).astype(np.int64)
        return generator.permutation(np.repeat(order, np.diff(reached, prepend=0)))


def random_keys(count: int, *seed: int | str) -> np.ndarray:
    return (np.random.PCG64(derive_seed(*seed)).random_raw(count) >> 1).view(np.int64)


def checked_weights(weights: Sequence[float] | np.ndarray | Tensor, samples: int) -> np.ndarray:
    """Scaled to at most 1 and rounded to float32, so that another machine's last bits rarely change the order."""
    try:
        values = np.asarray(weights.detach().double().cpu() if isinstance(weights, Tensor) else weights, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"weights is a {type(weights).__name__}. Give a number for each sample.") from None
    if values.shape != (samples,):
        raise InputError(
            f"weights has the shape {list(values.shape)}, but there are {samples:,} samples. Give one for each sample: "
            "for a weight by class, that is class_weights[labels]."
        )
    if len(faulty := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise InputError(f"weights[{faulty[0]}] is {values[faulty[0]]}. A weight must be finite and at least 0.")
    if not values.any():
        raise InputError("All weights are 0, so no sample can be drawn. Give at least one a weight above 0.")
    return (values / values.max()).astype(np.float32)
