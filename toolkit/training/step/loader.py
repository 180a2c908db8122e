"""Batches as a function of the step, on any number of processes."""

import functools
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from toolkit.common.errors import InputError
from toolkit.common.private_names import shut_down_workers
from toolkit.common.randomness import Noise, host_generators_preserved, seed_host_generators
from toolkit.training.settings import RecipeConfig
from toolkit.training.step.links import StepLinks
from toolkit.training.step.observer import current_observer
from toolkit.training.step.sample_order import Draw, SampleOrder, checked_weights

_STEPS_AT_ONCE, _BYTES_AT_ONCE = 64, 2**20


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
        *,
        weights: Sequence[float] | np.ndarray | Tensor | None = None,
    ) -> None:
        self._dataset, self._accelerator = dataset, accelerator
        self._microbatch_size, self._workers = cfg.microbatch_size, cfg.run.workers
        self._order = SampleOrder(
            self._dataset_length,
            batch_size_at or cfg.batch_size,
            cfg.run.seed,
            accelerator.process_index,
            accelerator.num_processes,
            None if weights is None else checked_weights(weights, self._dataset_length),
        )
        self._in_memory = isinstance(dataset, Tensor) or type(dataset) is TensorDataset
        if self._in_memory and self._workers:
            raise InputError("This data is held in memory, so workers have nothing to load. Set run.workers=0.")
        self._batches: Iterator[tuple[Any, Tensor]] = iter(())
        self._next_step: int | None = None
        self._worker_pool: Any = None
        self._links, self._observer = StepLinks.of(accelerator), current_observer.get()
        self._links.loaders.add(self)

    def batch(self, step: int) -> Batch:
        """This process's samples for a step. Consecutive steps are prefetched."""
        started = time.perf_counter()
        if step != self._next_step:
            self._batches = self._start(step)
        self._next_step = step + 1
        data, keys = next(self._batches)
        if metrics := self._links.metrics:
            metrics.seconds_waiting_for_data += time.perf_counter() - started
        batch = Batch(data, Noise(keys), slice(0, len(keys)))
        return self._observer.batch(batch) if self._observer else batch

    def microbatches(self, batch: Batch, *models: nn.Module) -> Iterator[Batch]:
        """Split a batch evenly. The prepared `models` all-reduce gradients only in the last part's backward."""
        parts = self._split(batch, models)
        return self._observer.microbatches(parts) if self._observer else parts

    @property
    def _dataset_length(self) -> int:
        return len(self._dataset)  # type: ignore[arg-type]

    def _end_workers(self) -> None:
        if self._worker_pool is not None:
            with suppress(RuntimeError):  # a worker has died, which the run has reported
                shut_down_workers(self._worker_pool)
            self._next_step = self._worker_pool = None

    def _split(self, batch: Batch, models: tuple[nn.Module, ...]) -> Iterator[Batch]:
        size = len(batch.noise.keys)
        count = -(-size // (self._microbatch_size or size))
        if count == 1:
            yield batch
            return
        for start, stop in itertools.pairwise(size * index // count for index in range(count + 1)):
            rows = slice(start, stop)
            with ExitStack() as stack:
                for model in models if stop < size else ():
                    stack.enter_context(self._accelerator.no_sync(model))
                yield Batch(take_rows(batch.data, rows), batch.noise[rows], rows, (stop - start) / size)

    def _start(self, step: int) -> Iterator[tuple[Any, Tensor]]:
        draws, device = self._order.draws_from(step), self._accelerator.device
        if self._in_memory:
            size = self._order.batch_size
            return _index(self._dataset, draws, None if callable(size) else size, device)
        loader = DataLoader(
            _SeededBatches(self._dataset),
            sampler=draws,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self._workers,
            worker_init_fn=_outlive_launcher_signals,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or starting the iterator would draw from the global one
        )
        # Workers inherit the block. Set later, it would miss the threads that they start before their init function.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            batches = iter(loader)
            if self._workers:
                self._worker_pool = batches
            return map(functools.partial(send_to_device, device=device, non_blocking=True), batches)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _index(dataset: Any, draws: Iterator[Draw], size: int | None, device: torch.device) -> Iterator[tuple[Any, Tensor]]:
    """Small batches of a fixed `size` are taken many at a time, as the calls cost more than the copying."""
    tensors = (dataset,) if isinstance(dataset, Tensor) else dataset.tensors
    steps = min(max(_BYTES_AT_ONCE // (size * sum(t[0].nbytes for t in tensors) + 1), 1), _STEPS_AT_ONCE) if size else 1
    while True:
        indices, keys = (torch.from_numpy(np.stack(part)) for part in zip(*itertools.islice(draws, steps), strict=True))
        columns = [
            *(tensor[indices.to(tensor.device, non_blocking=True)] for tensor in tensors),
            keys,
        ]  # (steps, B, ...)
        for *data, own_keys in zip(*(each.to(device, non_blocking=True).unbind() for each in columns), strict=True):
            data = [rows.detach() for rows in data]  # autograd restricts what is done in place to unbind's views
            yield data[0] if isinstance(dataset, Tensor) else tuple(data), own_keys


@dataclass
class _SeededBatches(Dataset):
    dataset: Dataset | Tensor

    def __getitem__(self, draw: Draw) -> tuple[Any, Tensor]:
        samples = []
        with host_generators_preserved():  # without workers, this runs in the training process
            for index, key in zip(draw[0].tolist(), draw[1].tolist(), strict=True):
                seed_host_generators(key)
                samples.append(self.dataset[index])
        return default_collate(samples), torch.from_numpy(draw[1])


def _unchanged(batch: Any) -> Any:
    return batch


def take_rows(data: Any, rows: slice) -> Any:
    if isinstance(data, Mapping):
        return {name: take_rows(value, rows) for name, value in data.items()}
    if isinstance(data, Tensor) or isinstance(data[0], str | bytes):  # text collates to a plain list
        return data[rows]
    parts = [take_rows(value, rows) for value in data]
    return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)


def _outlive_launcher_signals(worker_id: int) -> None:
    """Launchers signal the whole process tree, and a dead worker would fail the rank before it has saved."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if not hasattr(signal, "sigtimedwait"):  # macOS cannot tell who sent a signal
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def exit_with_the_parent_or_when_it_asks() -> None:
        while os.getppid() == parent:  # an orphan could hold the run's lock, which it has inherited
            if (received := signal.sigtimedwait({signal.SIGTERM}, 0.5)) and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=exit_with_the_parent_or_when_it_asks, daemon=True).start()
