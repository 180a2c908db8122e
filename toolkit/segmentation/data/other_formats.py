"""Recognising annotations that are not read, so that an error can name them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from toolkit.common.errors import InputError

_MAX_FILES, _DEPTH, _HEAD_BYTES = 200, 4, 2**16
# Each format's suffix, a pattern that the start of its files holds, its name, and the way to labels that are read.
_FORMATS = (
    (".json", rb'"from_name"\s*:', "Label Studio's own JSON", "export the project as COCO or YOLO, with its images"),
    (".json", rb'"shape_attributes"\s*:', "a project of VIA", "export its annotations as COCO"),
    (".xml", rb"(?s)<annotation>.*<polygon>", "LabelMe's older XML", "import it into CVAT, and export CVAT for images"),
    (
        (".nii", ".nii.gz"),
        rb"",
        "a NIfTI volume",
        "save each slice of the scans into images/ and of their labels into masks/, for example with nibabel",
    ),
)


class NoMasksError(InputError):
    """The data has no masks. It may still have annotations."""


def refuse_other_formats(*places: Path) -> None:
    """For files or folders in which no masks were found. Returns if they hold no known format either."""
    for path in (path for place in places for path in _candidates(place)):
        for suffix, pattern, name, advice in _FORMATS:
            if path.name.lower().endswith(suffix) and re.search(pattern, _head(path)):
                raise NoMasksError(
                    f"{path} is {name}, which is not read yet. To train on it, {advice}. "
                    "If the data has masks too, set data.images and data.masks to their folders."
                )


def _candidates(place: Path) -> Iterator[Path]:
    yield place
    for depth in range(_DEPTH):
        files = place.glob("[!.]*/" * depth + "[!.]*")
        yield from islice((path for path in files if path.suffix in (".json", ".xml", ".nii", ".gz")), _MAX_FILES)


def _head(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""
