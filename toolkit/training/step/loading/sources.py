"""The two kinds of stream, each as shards that open at a saved state."""

import copy
import sys
from pathlib import Path
from typing import Any, Protocol

from toolkit.common.errors import InputError
from toolkit.common.private_names import describe_streaming_dataset, files_of_streaming_dataset
from toolkit.common.randomness import derive_seed

_TAR_BLOCK = 512


class Source(Protocol):
    shards: int

    def open(self, shard: int, epoch: int, seed: int, state: Any) -> Any:
        """An iterable with a `state_dict`. Without a `state` it starts at the beginning."""

    def decode(self, sample: Any) -> Any:
        """What was put off until after the shuffle."""

    def rewind(self) -> None:
        """Leave the recipe's object as it was found."""


def source_of(dataset: Any) -> Source:
    return _Sharded(dataset) if is_streaming_dataset(dataset) else _Iterable(dataset)


def is_streaming_dataset(dataset: object) -> bool:
    return "datasets" in sys.modules and isinstance(dataset, sys.modules["datasets"].IterableDataset)


def files_of(dataset: Any) -> list[str]:
    return files_of_streaming_dataset(dataset) if is_streaming_dataset(dataset) else []


def refuse_cut_off_tars(dataset: Any) -> None:
    """A tar ends in blocks of zeros. `tarfile` takes one that was cut within a header for whole."""
    for path in (Path(name) for name in files_of(dataset) if name.endswith(".tar") and Path(name).is_file()):
        with path.open("rb") as file:
            file.seek(max((size := path.stat().st_size) - _TAR_BLOCK, 0))
            if size % _TAR_BLOCK or file.read() != bytes(_TAR_BLOCK):
                raise InputError(f"The shard {path} is cut off. Copy or write it again, or leave it out.")


class _Sharded:
    """An `IterableDataset` of the `datasets` library."""

    def __init__(self, dataset: Any) -> None:
        split_by_node, buffered, as_loaded = describe_streaming_dataset(dataset)
        if split_by_node:
            raise InputError("Each process is given its own shards already. Remove split_dataset_by_node.")
        if buffered:
            raise InputError(
                "The samples in the buffer of the stream's .shuffle() would be lost on a resume. Remove that call: "
                "StepLoader shuffles shards and samples, and Stream(dataset, shuffle_buffer=...) says how far."
            )
        # The library waits 5 s for Arrow's threads at the end of a mixture of Parquet files, which here is each shard.
        sys.modules["datasets"].config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0.05
        # A buffer of photos takes a tenth of the memory as JPEG. After a `map` they are decoded already.
        self._features = dataset.features if as_loaded else None
        self._dataset, self.shards = dataset.decode(False) if self._features else dataset, dataset.num_shards

    def open(self, shard: int, epoch: int, seed: int, state: Any) -> Any:
        part = self._dataset.shard(self.shards, shard)
        part.set_epoch(derive_seed(seed, "shard", epoch, shard) % 2**31)  # varies the draws of interleave_datasets
        if state is not None:
            part.load_state_dict(state)
        return part

    def decode(self, sample: Any) -> Any:
        return self._features.decode_example(sample) if self._features else sample

    def rewind(self) -> None:
        """Its shards are objects of their own."""


class _Iterable:
    """Each epoch starts from the state that it had at first."""

    shards = 1

    def __init__(self, dataset: Any) -> None:
        if not all(hasattr(dataset, name) for name in ("state_dict", "load_state_dict")):
            raise InputError(
                f"A {type(dataset).__name__} has neither a length nor a state, so a resume could not find its place. "
                "Give it __len__ and __getitem__, or state_dict and load_state_dict. For tar shards, use "
                "datasets.load_dataset('webdataset', data_files=..., split='train', streaming=True)."
            )
        self._dataset, self._first_state = dataset, copy.deepcopy(dataset.state_dict())

    def open(self, shard: int, epoch: int, seed: int, state: Any) -> Any:
        dataset = copy.copy(self._dataset)  # not deep, as it may hold all its data or an open file
        dataset.load_state_dict(copy.deepcopy(self._first_state) if state is None else state)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        return dataset

    def decode(self, sample: Any) -> Any:
        return sample

    def rewind(self) -> None:
        self._dataset.load_state_dict(copy.deepcopy(self._first_state))
