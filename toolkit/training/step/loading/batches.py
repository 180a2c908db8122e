"""Batches, and cutting and joining their collated data."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.common.randomness import Noise

NO_WHOLE_BATCH = (
    "With a collate_fn and a microbatch_size, each microbatch is collated on its own, so the step has no data as a "
    "whole. Read and change the data inside `for batch in loader.microbatches(loader.batch(step), model)`. "
    "For the step's number of tokens or boxes, give that call a count."
)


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
    count: Tensor | float = 1.0
    """What to divide a summed loss by: the number of samples, or what follows from the `count` of `microbatches`."""


class Parts:
    """The data of a step's microbatches. Each is fetched when it is first needed, and kept for a further pass."""

    def __init__(self, arriving: Iterator[Any], number: int, joinable: bool) -> None:
        self._arriving, self._number, self.joinable = arriving, number, joinable
        self._arrived: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        for index in range(self._number):
            if index == len(self._arrived):
                self._arrived.append(next(self._arriving))
            yield self._arrived[index]


class BatchInParts(Batch):
    """Its `data` is put together only if a recipe reads it, so a step can begin before its last sample is loaded."""

    parts: Parts | None = None

    @classmethod
    def of(cls, parts: Parts, noise: Noise) -> "BatchInParts":
        batch = cls(None, noise, slice(0, len(noise.keys)), count=len(noise.keys))
        del vars(batch)["data"]
        vars(batch)["parts"] = parts
        return batch

    def __getattr__(self, name: str) -> Any:
        if name != "data" or self.parts is None:
            raise AttributeError(name)
        if not self.parts.joinable:
            raise InputError(NO_WHOLE_BATCH)
        # From here on microbatches are cut from the whole, which the recipe may have changed in place.
        vars(self).update(data=join_rows(list(self.parts)), parts=None)
        return self.data


def whole_batch(data: Any, keys: Tensor) -> Batch:
    return Batch(data, Noise(keys), slice(0, size := keys.shape[0]), count=size)


def microbatch_rows(size: int, most: int | None) -> list[slice]:
    """The fewest even parts of at most `most` samples."""
    count = -(-size // (most or size))
    return [slice(*ends) for ends in itertools.pairwise(size * index // count for index in range(count + 1))]


def take_rows(data: Any, rows: slice) -> Any:
    if isinstance(data, Mapping):
        return {name: take_rows(value, rows) for name, value in data.items()}
    if isinstance(data, Tensor) or isinstance(data[0], str | bytes):  # text collates to a plain list
        return data[rows]
    return _like(data, [take_rows(value, rows) for value in data])


def join_rows(parts: Sequence[Any]) -> Any:
    """What `default_collate` gives for all samples, from what it gave for runs of them."""
    try:
        return parts[0] if len(parts) == 1 else _join(parts)
    except (RuntimeError, ValueError, KeyError) as error:
        raise cannot_stack(error) from None


def cannot_stack(error: Exception) -> Exception:
    if re.search("memory|space left|open files", str(error)):  # torch raises the same type for these
        return error
    return InputError(
        f"The samples do not stack into a batch: {error}. Make them tensors of one size, as a Stream's transform can, "
        "or pass a collate_fn that pads them or keeps them in a list, as in StepLoader(..., collate_fn=list)."
    )


def _join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    if isinstance(first, Mapping):
        return type(first)({name: _join([part[name] for part in parts]) for name in first})  # type: ignore[call-arg]
    if first and isinstance(first[0], str | bytes):
        return type(first)(itertools.chain.from_iterable(parts))
    return _like(first, [_join(column) for column in zip(*parts, strict=True)])


def _like(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)
