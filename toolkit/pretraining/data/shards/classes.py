"""The labels of several shards as one list of classes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from toolkit.common.errors import InputError
from toolkit.pretraining.data.shards.index import Label


def distinct(names: Sequence[str]) -> list[str]:
    """Names that recur get their number: ImageNet has the crane that flies and the one that lifts."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def named_labels(shard: Path, labels: list[Label], names: Sequence[str]) -> list[Label]:
    """Numbers become their `names`, if there are any. A negative one or an empty text becomes None."""

    def name(label: Label) -> Label:
        if not isinstance(label, int):
            return label or None
        if names and label >= len(names):
            raise InputError(
                f"{shard} has the label {label}, but only {len(names):,} classes are named, counting from 0. "
                "Correct the names, or data.label_column."
            )
        return None if label < 0 else names[label] if names else label

    table = {label: name(label) for label in set(labels)}
    return [table[label] for label in labels]


def class_depth(folders: set[tuple[str, ...]]) -> int:
    """Of the class folders in an archive: below whatever folders wrap them all."""
    if not (paths := [each for each in folders if each]):
        return 0
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
    return min(len(list(shared)), max(map(len, paths)) - 1)


def ordered_classes(found: set[Label], declared: Sequence[str]) -> tuple[str, ...]:
    """Declared names in their order, then numbers by value, then texts. One class alone is none."""
    numbers = sorted(label for label in found if isinstance(label, int))
    texts = sorted(label for label in found if isinstance(label, str))
    return tuple(dict.fromkeys([*declared, *map(str, numbers), *texts])) if len(numbers) + len(texts) > 1 else ()
