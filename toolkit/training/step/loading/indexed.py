"""Loading from a data set that has a length and is read by index."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from toolkit.common.randomness import host_generators_preserved, seed_host_generators
from toolkit.training.settings import RunSettings
from toolkit.training.step.loading.batches import join_rows, microbatch_rows
from toolkit.training.step.loading.workers import Collate, Piece, Pieces, Throttle, collated, loader_options
from toolkit.training.step.sample_order import Draw

_STEPS_AT_ONCE, _BYTES_AT_ONCE = 64, 2**20
_Task = tuple[int, np.ndarray, np.ndarray]  # the number of samples before a piece, and its indices and keys


def is_in_memory(dataset: object) -> bool:
    return isinstance(dataset, Tensor) or type(dataset) is TensorDataset


def index_tensors(
    dataset: Any, draws: Iterator[Draw], size: int | None, device: torch.device
) -> Iterator[tuple[Any, Tensor]]:
    """The data and keys of each draw. Small batches of a fixed `size` are taken many at a time, as the calls cost
    more than the copying."""
    tensors = (dataset,) if isinstance(dataset, Tensor) else dataset.tensors
    steps = min(max(_BYTES_AT_ONCE // (size * sum(t[0].nbytes for t in tensors) + 1), 1), _STEPS_AT_ONCE) if size else 1
    while some := list(itertools.islice(draws, steps)):
        indices, keys = (torch.from_numpy(np.stack(part)) for part in zip(*some, strict=True))
        columns = [
            *(tensor[indices.to(tensor.device, non_blocking=True)] for tensor in tensors),
            keys,
        ]  # (steps, B, ...)
        for *data, own_keys in zip(*(each.to(device, non_blocking=True).unbind() for each in columns), strict=True):
            data = [rows.detach() for rows in data]  # autograd restricts what is done in place to unbind's views
            yield data[0] if isinstance(dataset, Tensor) else tuple(data), own_keys


class IndexedFeed:
    """Loads the samples of `draws` a microbatch at a time. Samples that stack may come in smaller pieces."""

    def __init__(
        self,
        dataset: Any,
        draws: Iterator[Draw],
        microbatch_size: int | None,
        collate_fn: Collate | None,
        run: RunSettings,
        device: torch.device,
    ) -> None:
        self._draws, ahead = itertools.tee(draws)
        self._microbatch_size, throttle = microbatch_size, Throttle(run)
        tasks = _tasks(ahead, microbatch_size, None if collate_fn else throttle)
        pieces = _SeededPieces(dataset, collate_fn, throttle)
        self._pieces = Pieces(
            DataLoader(pieces, sampler=tasks, **loader_options(run.workers, device)), throttle, device
        )

    def next_step(self) -> tuple[np.ndarray, Iterator[Any]]:
        """The step's keys and the data of its microbatches, all of which must be taken before the next call."""
        _, keys = next(self._draws)
        return keys, (self._take(rows.stop - rows.start) for rows in microbatch_rows(len(keys), self._microbatch_size))

    def close(self) -> None:
        self._pieces.close()

    def _take(self, samples: int) -> Any:
        parts = []
        while samples:
            piece = next(self._pieces)
            parts.append(piece.data)
            samples -= piece.samples
        return join_rows(parts)


def _tasks(draws: Iterator[Draw], microbatch_size: int | None, cut_for: Throttle | None) -> Iterator[_Task]:
    before = 0
    for indices, keys in draws:
        for rows in microbatch_rows(len(keys), microbatch_size):
            start = rows.start
            while start < rows.stop:
                stop = min(start + cut_for.piece_samples, rows.stop) if cut_for else rows.stop
                yield before + start, indices[start:stop], keys[start:stop]
                start = stop
        before += len(keys)


@dataclass
class _SeededPieces(Dataset):
    dataset: Any
    collate_fn: Collate | None
    throttle: Throttle

    def __getitem__(self, task: _Task) -> Piece:
        before, indices, keys = task
        return self.throttle.load(before, len(keys), lambda: self._build(indices.tolist(), keys.tolist()))

    def _build(self, indices: list[int], keys: list[int]) -> Any:
        samples = []
        with host_generators_preserved():  # without workers, this runs in the training process
            for index, key in zip(indices, keys, strict=True):
                seed_host_generators(key)
                samples.append(self.dataset[index])
            return collated(samples, self.collate_fn, keys[0])
