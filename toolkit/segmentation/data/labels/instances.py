"""Telling masks that number objects from masks that number classes."""

from collections import Counter
from collections.abc import Mapping, Set
from pathlib import Path

from toolkit.common.errors import InputError

# Counts of distinct values: up to which no sign is sought, a sign only gets a note, and they can be classes at all.
_MAX_UNSUSPECTED, _MAX_TOLERATED, _MAX_CLASSES = 8, 64, 2048
_FEW_MASKS, _MAX_UNSUSPECTED_IN_FEW = 3, 256


def check_instance_ids(masks: Mapping[Path, Set[int]], notes: list[str]) -> None:
    """Refuse masks with these values if they are evidently instance ids. A few ids may be classes, and get a note."""
    occurrences = Counter(value for values in masks.values() for value in values)
    fullest = max(masks, key=lambda path: len(masks[path]))
    named = fullest.parent.name.lower() == "segmentationobject"
    sign = "VOC keeps those in that folder" if named else _find_sign(list(masks.values()), occurrences)
    if not sign:
        return
    finding = (
        f"The masks' {len(occurrences):,} values ({len(masks[fullest]):,} in {fullest}) look like instance ids, which "
        f"number objects and not classes: {sign}. To tell objects from the background, set data.mask_threshold=1, or "
        "else export masks with one value for each class. If the values are classes, list them in data.class_values."
    )
    if named or len(occurrences) > _MAX_TOLERATED:
        raise InputError(finding)
    notes.append(finding)


def _find_sign(masks: list[Set[int]], occurrences: Counter[int]) -> str | None:
    if len(occurrences) <= (_MAX_UNSUSPECTED if len(masks) > _FEW_MASKS else _MAX_UNSUSPECTED_IN_FEW):
        return None
    if len(occurrences) > _MAX_CLASSES:
        return f"there are over {_MAX_CLASSES:,}"
    # Even in a long-tailed vocabulary, far more than a twentieth of the classes recur.
    if sum(count == 1 for count in occurrences.values()) >= 0.95 * (len(occurrences) - 1):
        return "nearly every one occurs in a single mask"
    # Classes leave gaps in a mask that lacks some, unless nearly every mask has them all.
    numbered = [objects for values in masks if (objects := values - {0})]
    counts = Counter(len(objects) for objects in numbered if max(objects) == len(objects))
    if counts.total() >= 0.95 * len(numbered) and max(counts.values()) <= counts.total() / 2:
        return "each mask counts from 1 to a number of its own"
    return None
