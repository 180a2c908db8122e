"""What is kept of each step of a trial: digests where bits must agree, and folded gradients where rounding may not."""

import hashlib
import pickle
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Digests = dict[str, str]
_FOLDED_LENGTH = 4093  # a prime, so that the rows of a matrix do not line up


@dataclass
class Snapshot:
    before: Digests = field(default_factory=dict)  # the run's state and the recipe's variables
    modes: dict[str, bool] = field(default_factory=dict)  # whether each module starts the step in training mode
    samples: str = ""
    rates: dict[str, float] = field(default_factory=dict)  # of each parameter that was in an update
    gradients: dict[str, np.ndarray] = field(default_factory=dict)
    after: Digests = field(default_factory=dict)
    trainable: dict[str, str] = field(default_factory=dict)  # each such parameter's name in `before` and `after`
    optimized: set[str] = field(default_factory=set)
    batch_norms: list[str] = field(default_factory=list)
    passes: int = 0  # microbatches
    drew_within: bool = False  # from the global generators, in a microbatch
    drew_outside: bool = False
    evaluated: bool = False
    reported: dict[str, float] = field(default_factory=dict)
    drew_in_evaluation: bool = False
    changed_after_evaluation: bool = False  # whether a weight or a buffer did, within the step
    streams: list[bool] = field(default_factory=list)  # whether each splits itself
    adapters: list[str] = field(default_factory=list)  # the names of a PEFT model's
    own_collate_fn: bool = False
    prepared_loader: bool = False  # whether training takes its batches from one
    attended_to_one_key: bool = False

    def save(self, folder: Path, rank: int, step: int) -> None:
        (folder / f"{rank}-{step}.snapshot").write_bytes(pickle.dumps(self))


def read_snapshots(folder: Path, rank: int) -> dict[int, Snapshot]:
    """The folder is a private temporary one, so the pickles are this command's own."""
    paths = {int(path.stem.partition("-")[2]): path for path in folder.glob(f"{rank}-*.snapshot")}
    return {step: pickle.loads(paths[step].read_bytes()) for step in sorted(paths)}


def fold(gradient: Tensor) -> np.ndarray:
    """At most 4093 sums of elements. Two folded gradients differ by about the same share as the whole ones."""
    flat = gradient.detach().flatten().float()
    if len(flat) > _FOLDED_LENGTH:
        flat = F.pad(flat, (0, -len(flat) % _FOLDED_LENGTH)).view(-1, _FOLDED_LENGTH).sum(0)
    return flat.cpu().numpy().copy()


def digest(value: Any) -> str | None:
    """Of a tensor, an array, a random generator or a plain value; None for anything else."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy() if value.numel() else 0
    if isinstance(value, np.generic):  # a checkpoint returns it as a Python number
        value = value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, np.random.Generator):
        value = repr(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        value = pickle.dumps(value.get_state())
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        value = repr(value.getstate())
    if isinstance(value, bool | int | float | str | bytes | None):
        return hashlib.sha256(repr(value).encode()).hexdigest()
    return None


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}[{key!r}]")
    else:
        yield name, value


def digests_of(value: Any, name: str) -> Digests:
    return {key: found for key, leaf in leaves(value, name) if (found := digest(leaf)) is not None}
