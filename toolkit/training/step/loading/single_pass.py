"""This process's part of a data set, once through, with nothing padded or dropped."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset

from toolkit.common.randomness import host_generators_preserved
from toolkit.training.settings import RunSettings
from toolkit.training.step.loading.batches import Batch, whole_batch
from toolkit.training.step.loading.indexed import IndexedFeed, index_tensors, is_in_memory
from toolkit.training.step.loading.mistakes import as_stream_or_indexed
from toolkit.training.step.loading.sources import refuse_cut_off_tars, source_of
from toolkit.training.step.loading.streamed import place_among_workers, take_prepared
from toolkit.training.step.loading.streams import Reader, Stream
from toolkit.training.step.loading.workers import Collate, Piece, Pieces, Throttle, collated, loader_options
from toolkit.training.step.sample_order import random_keys


def single_pass(
    dataset: Any, size: int, collate_fn: Collate | None, accelerator: Accelerator, run: RunSettings
) -> Generator[Batch, None, None]:
    """A sample's noise is the same in every pass and every run; outside a stream, on any layout too."""
    dataset, device = as_stream_or_indexed(dataset, "validate"), accelerator.device
    rank, processes = accelerator.process_index, accelerator.num_processes
    if isinstance(dataset, Stream):
        refuse_cut_off_tars(dataset.dataset)
        source = source_of(dataset.dataset)
        once = _Once(replace(dataset, shuffle_buffer=0), size, collate_fn, rank, processes)
        loader = DataLoader(once, **loader_options(run.workers, device))
        try:
            with closing(Pieces(loader, Throttle(run), device)) as pieces:
                yield from (whole_batch(*piece.data) for piece in pieces)
        finally:
            source.rewind()
        return
    keys, indices = random_keys(len(dataset), "validation"), np.arange(len(dataset))
    own = [slice(start, start + size) for start in range(rank * size, len(keys), processes * size)]
    draws = ((indices[rows], keys[rows]) for rows in own)
    if own and is_in_memory(dataset) and collate_fn is None:
        yield from itertools.starmap(whole_batch, index_tensors(dataset, draws, None, device))
    elif own:
        with closing(IndexedFeed(dataset, draws, None, collate_fn, run, device)) as feed:
            for _ in own:
                drawn, (data,) = feed.next_step()
                yield whole_batch(data, torch.from_numpy(drawn).to(device, non_blocking=True))


@dataclass
class _Once(IterableDataset):
    stream: Stream
    size: int
    collate_fn: Collate | None
    rank: int
    processes: int

    def __iter__(self) -> Iterator[Piece]:
        worker, workers = place_among_workers()
        number = self.rank * workers + worker
        reader = Reader(self.stream, 0, number, self.processes * workers, Reader.start_of(0))
        samples = reader.epoch()
        for turn in itertools.count():
            keys = random_keys(self.size, "validation", number, turn).tolist()
            with host_generators_preserved():  # without workers, this runs in the training process
                some = take_prepared(samples, keys, reader, self.stream)
                if not some:
                    return
                data = collated(some, self.collate_fn, keys[0])
            yield Piece((data, torch.tensor(keys[: len(some)])), len(some))
