"""Batches as a function of the step, on any number of processes."""

import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from toolkit.training.errors import InputError
from toolkit.training.randomness import Noise, derive_seed, host_generators_preserved, seed_host_generators
from toolkit.training.settings import RecipeConfig

Draw = tuple[list[int], list[int]]  # sample indices, and a random key for each


@dataclass(frozen=True)
class Batch:
    """One process's samples of one step, or a microbatch of them."""

    data: Any
    """The collated samples, on the training device."""
    noise: Noise
    rows: slice
    """Where these samples lie in the process's batch."""
    share: float = 1.0
    """Their fraction of the process's batch: the factor for a mean loss before `backward`."""


class StepLoader:
    """Deals an endless stream of shuffled epochs into steps. A batch may span two epochs, so none is cut.

    A dataset's `__getitem__` may use the global generators of torch, NumPy and Python: they are seeded for
    each sample of each step. A tensor or a `TensorDataset` is indexed a batch at a time, on its own device.
    `batch_size_at` makes the global batch size a function of the step, in place of `cfg.batch_size`.
    """

    def __init__(
        self,
        dataset: Dataset | Tensor,
        accelerator: Accelerator,
        cfg: RecipeConfig,
        batch_size_at: Callable[[int], int] | None = None,
    ) -> None:
        self._dataset, self._accelerator = dataset, accelerator
        self._microbatch_size, self._workers = cfg.microbatch_size, cfg.run.workers
        self._order = _SampleOrder(
            len(dataset),  # type: ignore[arg-type]
            batch_size_at or cfg.batch_size,
            cfg.run.seed,
            accelerator.process_index,
            accelerator.num_processes,
        )
        self._in_memory = isinstance(dataset, Tensor) or type(dataset) is TensorDataset
        if self._in_memory and self._workers:
            raise InputError("This data is held in memory, so workers have nothing to load. Set run.workers=0.")
        self._batches: Iterator[tuple[Any, Tensor]] = iter(())
        self._next_step: int | None = None

    def batch(self, step: int) -> Batch:
        """This process's samples for a step. Consecutive steps are prefetched."""
        if step != self._next_step:
            self._batches = self._start(step)
        self._next_step = step + 1
        data, keys = send_to_device(next(self._batches), self._accelerator.device, non_blocking=True)
        return Batch(data, Noise(keys), slice(0, len(keys)))

    def microbatches(self, batch: Batch, *models: nn.Module) -> Iterator[Batch]:
        """Split a batch evenly. The prepared `models` exchange gradients only in the last part's backward."""
        size = len(batch.noise.keys)
        count = -(-size // (self._microbatch_size or size))
        for start, stop in itertools.pairwise(size * index // count for index in range(count + 1)):
            rows = slice(start, stop)
            with ExitStack() as stack:
                for model in models if stop < size else ():
                    stack.enter_context(self._accelerator.no_sync(model))
                yield Batch(_take_rows(batch.data, rows), batch.noise[rows], rows, (stop - start) / size)

    def _start(self, step: int) -> Iterator[tuple[Any, Tensor]]:
        draws = self._order.draws_from(step)
        if self._in_memory:
            dataset = self._dataset
            return ((dataset[torch.tensor(indices)], torch.tensor(keys)) for indices, keys in draws)
        loader = DataLoader(
            _SeededBatches(self._dataset),
            sampler=draws,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self._workers,
            worker_init_fn=_outlive_launcher_signals,
            pin_memory=self._accelerator.device.type == "cuda",
            generator=torch.Generator(),  # or starting the iterator would draw from the global one
        )
        # Workers inherit the block. Set later, it would miss the threads that they start before their init function.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            return iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@dataclass(frozen=True)
class _SampleOrder:
    samples: int
    batch_size: int | Callable[[int], int]
    seed: int
    rank: int
    processes: int

    def __post_init__(self) -> None:
        if not self.samples:
            raise InputError("The training data is empty. Check data.path.")
        self._size_at(0)

    def _size_at(self, step: int) -> int:
        size = self.batch_size(step) if callable(self.batch_size) else self.batch_size
        if size < 1 or size % self.processes:
            lower = size - size % self.processes
            nearest = " or ".join(str(n) for n in (lower, lower + self.processes) if n > 0)
            raise InputError(f"{self.processes} processes cannot share batch_size={size}. Use {nearest}.")
        return size

    def draws_from(self, first_step: int) -> Iterator[Draw]:
        if callable(self.batch_size):
            position = sum(map(self.batch_size, range(first_step)))
        else:
            position = first_step * self.batch_size
        stream = self._stream_from(position)
        for step in itertools.count(first_step):
            size = self._size_at(step)
            indices = list(itertools.islice(stream, size))
            keys = np.random.default_rng(derive_seed(self.seed, "samples", step)).integers(2**63, size=size)
            mine = slice(size // self.processes * self.rank, size // self.processes * (self.rank + 1))
            yield indices[mine], keys[mine].tolist()

    def _stream_from(self, position: int) -> Iterator[int]:
        first_epoch, offset = divmod(position, self.samples)
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng(derive_seed(self.seed, "order", epoch)).permutation(self.samples)
            yield from map(int, order[offset:])
            offset = 0


@dataclass
class _SeededBatches(Dataset):
    dataset: Dataset | Tensor

    def __getitem__(self, draw: Draw) -> tuple[Any, Tensor]:
        samples = []
        with host_generators_preserved():  # without workers, this runs in the training process
            for index, key in zip(*draw, strict=True):
                seed_host_generators(key)
                samples.append(self.dataset[index])
        return default_collate(samples), torch.tensor(draw[1])


def _unchanged(batch: Any) -> Any:
    return batch


def _take_rows(data: Any, rows: slice) -> Any:
    if isinstance(data, Mapping):
        return {name: _take_rows(value, rows) for name, value in data.items()}
    if isinstance(data, Tensor) or isinstance(data[0], str | bytes):  # text collates to a plain list
        return data[rows]
    parts = [_take_rows(value, rows) for value in data]
    return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)


def _outlive_launcher_signals(worker_id: int) -> None:
    """Launchers signal the whole process tree, and a dead worker would fail the rank before it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def exit_when_the_parent_asks() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=exit_when_the_parent_asks, daemon=True).start()
