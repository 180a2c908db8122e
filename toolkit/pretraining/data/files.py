"""A list of images with their labels, compact enough for millions."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.common.fingerprints import fingerprint_files
from toolkit.pretraining.data.shards.reading import PackedImages

NO_LABEL = -1


@dataclass(frozen=True)
class Files:
    """Names below `root` in one string, which is small, and which loader workers share without copying it."""

    root: Path
    text: str
    spans: np.ndarray  # (N, 2): where each name starts and ends
    labels: np.ndarray  # (N,)
    packed: PackedImages | None = None
    """For images in shards, whose names are then SHARD/MEMBER."""

    @staticmethod
    def of(
        root: Path, names: Sequence[str], labels: np.ndarray | None = None, packed: PackedImages | None = None
    ) -> "Files":
        lengths = np.fromiter(map(len, names), np.int64, len(names))
        spans = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], axis=1)
        return Files(root, "".join(names), spans, np.full(len(names), NO_LABEL) if labels is None else labels, packed)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        return self.text[slice(*self.spans[index])]

    def content(self, index: int) -> bytes | None:
        """The encoded image, unless it is a file of its own."""
        return self.packed.read(index) if self.packed else None

    def take(self, chosen: np.ndarray) -> "Files":
        packed = self.packed.take(chosen) if self.packed else None
        return Files(self.root, self.text, self.spans[chosen], self.labels[chosen], packed)

    def checksum(self) -> str:
        return f"{len(self)} ({zlib.crc32(self.text.encode(errors='replace'), zlib.crc32(self.spans.tobytes())):08x})"

    def fingerprint(self) -> str:
        """Of the images' content and labels."""
        labels = self.labels.astype("<i8").tobytes()
        if self.packed:
            return self.packed.fingerprint(labels)
        return fingerprint_files((f"{self.root}/{self.text[start:end]}" for start, end in self.spans.tolist()), labels)
