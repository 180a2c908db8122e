"""Which images a folder holds, their classes and their splits. No file is opened."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolkit.common.errors import InputError
from toolkit.images.files import image_suffixes, walk_images
from toolkit.images.layouts import SIDE_FILE_SUFFIXES, SPLITS, false_split_notes, topmost
from toolkit.pretraining.settings import DataSettings

NO_LABEL = -1
_MAX_HELD_OUT = 5000
_LABEL_WORDS = re.compile("train|val|test|split|label|class|categor|annot|meta|list")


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
    return Files.of(path, _walk(path, setting)[0]) if path.is_dir() else Files.of(path.parent, [path.name])


def _walk(folder: Path, setting: str, suffixes: tuple[str, ...] = image_suffixes()) -> tuple[list[str], list[str]]:
    """The images in order, and the files whose names suggest labels or splits."""
    if not folder.is_dir():
        raise InputError(f"{setting}: {folder} is not a folder. Name a folder of images; unpack an archive first.")
    names, label_files = [], []
    for name in walk_images(folder, suffixes + SIDE_FILE_SUFFIXES):
        if (lower := name.lower()).endswith(suffixes):
            names.append(name)
        elif not lower.endswith((".txt", ".json")) or _LABEL_WORDS.search(lower, lower.rfind("/") + 1):
            label_files.append(name)
    if not names:
        raise InputError(f"{setting}: {folder} holds no images. They end in {', '.join(suffixes)}.")
    names.sort()
    return names, label_files


def list_data(root: Path, settings: DataSettings) -> Listing:
    (names, label_files), notes = _walk(root, "data.path", image_suffixes(settings.reader_version)), []
    folders = {top: SPLITS[top.lower()] for top in {name.partition("/")[0] for name in names} if top.lower() in SPLITS}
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

    if label_files:
        notes.append(
            f"Classes and splits come from folders alone. {len(label_files):,} files may state others, "
            f"and are not read: {topmost(label_files)}"
        )
    if not has_splits:
        notes += _overlooked_splits(root, sorted(filter(None, found)))

    drawn = _hold_out(splits, bool(classes), settings, notes)
    if settings.train_fraction < 1:
        kept = _stratified_mask(
            splits["train"].labels, settings.train_fraction, settings.split_seed + 1, min_per_class=1
        )
        splits["train"] = splits["train"].take(kept)
    return Listing(splits, classes, notes, drawn)


def _overlooked_splits(root: Path, folders: list[str]) -> list[str]:
    if nested := next((name for name in folders if (root / name / "train").is_dir()), None):
        return [f"{nested}/train/ and the folders beside it are not taken for splits. Move them up into {root}."]
    return false_split_notes(folders)


def _hold_out(splits: dict[str, Files], has_classes: bool, settings: DataSettings, notes: list[str]) -> bool:
    """Draw val from train, unless the data has a split on which to report. Returns whether it did."""
    given = next((name for name in ("val", "test") if name in splits), None)
    if given and (not has_classes or (splits[given].labels != NO_LABEL).any()):
        return False
    if given == "val" and settings.reader_version == 1:
        return False
    train = splits["train"]
    count = min(int(settings.val_fraction * len(train)), _MAX_HELD_OUT)
    held = _stratified_mask(train.labels, count / len(train), settings.split_seed, min_per_class=0)
    if drawn := bool(held.any() and not held.all()):
        splits |= {"train": train.take(~held), "val": train.take(held)}
    if given and drawn:
        notes.append(f"No {given} image has a class, so {held.sum():,} training images are held out as val instead.")
    elif given:
        notes.append(f"No {given} image has a class, so none gives an accuracy. Raise data.val_fraction to use others.")
    return drawn


def _stratified_mask(labels: np.ndarray, share: float, seed: int, min_per_class: int) -> np.ndarray:
    """Selects that fraction of each class at random."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    chosen = np.zeros(len(labels), bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        chosen[members[: max(round(share * len(members)), min_per_class)]] = True
    return chosen
