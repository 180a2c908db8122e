"""A stream gives other samples on another layout, so trials that compare layouts replay the reference's.

The loader seeds torch with a sample's key before it reads or transforms that sample, which names its file. The folder
is a private temporary one, so the pickles are this command's own.
"""

import hashlib
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from toolkit.commands.checking.snapshots import digest, leaves


@dataclass(frozen=True)
class Recording:
    """A stream's `transform` that also keeps each result."""

    folder: Path
    transform: Callable[[Any], Any] | None

    def __call__(self, sample: Any) -> Any:
        key = torch.initial_seed()
        sample = self.transform(sample) if self.transform else sample
        (self.folder / str(key)).write_bytes(pickle.dumps(sample))
        return sample


@dataclass(frozen=True)
class Replay:
    folder: Path

    def __len__(self) -> int:
        return 2**16  # any, as the index is not used

    def __getitem__(self, index: int) -> Any:
        return pickle.loads((self.folder / str(torch.initial_seed())).read_bytes())


@dataclass(frozen=True)
class Listing:
    """A stream's `transform` that also lists what each reader got."""

    folder: Path
    transform: Callable[[Any], Any] | None

    def __call__(self, sample: Any) -> Any:
        values = [digest(leaf) or pickle.dumps(leaf) for _, leaf in leaves(sample, "")]
        with (self.folder / f"{os.getpid()}.reader").open("a") as file:
            print(hashlib.sha256(repr(values).encode()).hexdigest(), file=file)
        return self.transform(sample) if self.transform else sample


def readers_repeat_each_other(notes: Path) -> bool:
    """Whether two readers of one stream began with the same samples."""
    for stream in notes.glob("stream-*"):
        lists = [path.read_text().splitlines() for path in stream.glob("*.reader")]
        shortest = min(map(len, lists), default=0)
        if shortest and len({tuple(each[:shortest]) for each in lists}) < len(lists):
            return True
    return False
