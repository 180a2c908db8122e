"""What people hand a loader out of habit, and what to hand it in its place."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler, WeightedRandomSampler

from toolkit.common.errors import InputError
from toolkit.training.step.loading.streams import Stream

_NO_SAMPLER = (
    "StepLoader takes no sampler, as the order must follow from the seed and the step. It shuffles, and gives each "
    "process its part. For uneven draws pass weights=, a number for each sample; for a part of the data, a Subset."
)
_ARGUMENTS = {
    "sampler": _NO_SAMPLER,
    "batch_sampler": _NO_SAMPLER,
    "batch_size": "Set the config's batch_size, which counts the samples of all processes.",
    "num_workers": "Set run.workers in the config.",
    "prefetch_factor": "Set run.prefetch_gb in the config.",
    "shuffle": "StepLoader always shuffles. For evaluation, use toolkit.validate.",
    "drop_last": "A batch may span two epochs, so none is short.",
    "pin_memory": "Batches for a GPU are always pinned.",
    "persistent_workers": "Workers always last for the whole run.",
    "worker_init_fn": "The global generators are seeded for each sample.",
    "generator": "Set run.seed in the config.",
}


def refuse_dataloader_arguments(arguments: Mapping[str, Any], *others: object) -> None:
    """`others` are the values of a loader's own optional arguments."""
    for value in (*arguments.values(), *others):
        _refuse_sampler(value)
    for name in arguments:
        if name not in _ARGUMENTS:
            raise TypeError(f"StepLoader() got an unexpected keyword argument {name!r}")
        raise InputError(f"Remove {name} from the call of StepLoader. {_ARGUMENTS[name]}")


def as_stream_or_indexed(dataset: Any, taker: str) -> Any:
    """A `Stream`, or else the data set itself, which then has a length and is read by index."""
    if isinstance(dataset, DataLoader):
        raise InputError(
            f"{taker} takes the data set, not a DataLoader. Pass loader.dataset, and its collator as collate_fn. "
            "The config holds the rest: batch_size and run.workers."
        )
    _refuse_sampler(dataset)
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        raise InputError(
            f"{taker} takes one data set, not a {type(dataset).__name__} of {list(dataset)[:5]}. Pick one."
        )
    if isinstance(dataset, str):
        raise InputError(f"{taker} takes a data set, not the text {dataset!r}. Load it first.")
    indexed = hasattr(dataset, "__len__") and getattr(type(dataset), "__getitem__", None) not in _NO_INDEXING
    return dataset if indexed or isinstance(dataset, Stream) else Stream(dataset)


_NO_INDEXING = None, Dataset.__getitem__


def _refuse_sampler(value: object) -> None:
    if isinstance(value, WeightedRandomSampler):
        raise InputError("StepLoader takes the weights, not their sampler: StepLoader(dataset, ..., weights=weights).")
    if isinstance(value, Sampler):
        raise InputError(_NO_SAMPLER)
