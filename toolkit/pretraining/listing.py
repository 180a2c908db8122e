"""Which images a folder holds, their classes and their splits. No file is opened."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.images.files import IMAGE_SUFFIXES, walk_images
from toolkit.pretraining.settings import DataSettings
from toolkit.training.errors import InputError

NO_LABEL = -1
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SPLITS |= {"test": "test", "testing": "test"}
_MOST_HELD_OUT = 5000


@dataclass(frozen=True)
class Files:
    """Names below `root` in one string, which is small, and which loader workers share without copying it."""

    root: Path
    text: str
    spans: np.ndarray  # (N, 2): where each name starts and ends
    labels: np.ndarray  # (N,)

    @staticmethod
    def of(root: Path, names: Sequence[str], labels: np.ndarray | None = None) -> "Files":
        lengths = np.fromiter(map(len, names), np.int64, len(names))
        spans = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], axis=1)
        return Files(root, "".join(names), spans, np.full(len(names), NO_LABEL) if labels is None else labels)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        return self.text[slice(*self.spans[index])]

    def take(self, chosen: np.ndarray) -> "Files":
        return Files(self.root, self.text, self.spans[chosen], self.labels[chosen])

    def checksum(self) -> str:
        return f"{len(self)} ({zlib.crc32(self.text.encode(errors='replace'), zlib.crc32(self.spans.tobytes())):08x})"


@dataclass(frozen=True)
class Listing:
    splits: dict[str, Files]
    classes: tuple[str, ...]
    """Empty if the images have no labels."""
    notes: list[str]
    drawn: bool
    """Whether val was drawn from the training images, and so changes with them."""


def list_files(path: Path | None, setting: str) -> Files:
    """One image, or all below a folder, without labels."""
    if path is None or not path.exists():
        raise InputError(
            f"{path} does not exist. Check {setting}." if path else f"Set {setting} to an image or a folder."
        )
    return Files.of(path, _sorted_names(path, setting)) if path.is_dir() else Files.of(path.parent, [path.name])


def _sorted_names(folder: Path, setting: str) -> list[str]:
    if not folder.is_dir():
        raise InputError(f"{setting}: {folder} is not a folder. Name a folder of images; unpack an archive first.")
    if not (names := sorted(walk_images(folder))):
        raise InputError(f"{setting}: {folder} holds no images. They end in {', '.join(IMAGE_SUFFIXES)} or .gif.")
    return names


def list_data(root: Path, settings: DataSettings) -> Listing:
    names, notes = _sorted_names(root, "data.path"), []
    folders = {
        top: _SPLITS[top.lower()] for top in {name.partition("/")[0] for name in names} if top.lower() in _SPLITS
    }
    groups: dict[str, list[str]] = {"train": names}
    if has_splits := "train" in folders.values():
        groups = {split: [] for split in ("train", "val", "test", "")}
        for name in names:
            groups[folders.get(name.partition("/")[0], "")].append(name)
        if outside := groups.pop(""):
            notes.append(f"{len(outside):,} images, such as {outside[0]}, lie in no split and are left out.")
    elif folders:
        raise InputError(f"data.path: {root} has {min(folders)}/ but no train/. Move the training images into train/.")

    def class_folder(name: str) -> str | None:
        parts = name.split("/", has_splits + 1)
        return parts[has_splits] if len(parts) > has_splits + 1 else None

    found = set(map(class_folder, groups["train"]))
    classes = tuple(sorted(filter(None, found))) if len(found - {None}) > 1 else ()
    indices: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    splits = {}
    for split, members in groups.items():
        labels = np.fromiter((indices.get(class_folder(name), NO_LABEL) for name in members), np.int64, len(members))
        if classes and len(loose := np.flatnonzero(labels == NO_LABEL)):
            notes.append(
                f"{len(loose):,} {split} images, such as {members[loose[0]]}, lie in none of the training classes' "
                "folders, so they have no label."
            )
        if members:
            splits[split] = Files.of(root, members, labels)

    drawn = False
    has_test = "test" in splits and (not classes or (splits["test"].labels != NO_LABEL).any())
    if (
        "val" not in splits
        and not has_test
        and (count := min(int(settings.val_fraction * len(splits["train"])), _MOST_HELD_OUT))
    ):
        held = _even_share(splits["train"].labels, count / len(splits["train"]), settings.split_seed, least=0)
        if held.any() and not held.all():
            splits, drawn = splits | {"train": splits["train"].take(~held), "val": splits["train"].take(held)}, True
    if settings.train_fraction < 1:
        kept = _even_share(splits["train"].labels, settings.train_fraction, settings.split_seed + 1, least=1)
        splits["train"] = splits["train"].take(kept)
    return Listing(splits, classes, notes, drawn)


def _even_share(labels: np.ndarray, share: float, seed: int, least: int) -> np.ndarray:
    """A mask of that share of each class."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    chosen = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        chosen[members[: max(round(share * len(members)), least)]] = True
    return chosen
