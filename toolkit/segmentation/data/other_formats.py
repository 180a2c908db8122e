"""Recognising annotations that are not read, so that an error can name them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from toolkit.common.errors import InputError

_MAX_FILES, _DEPTH, _HEAD_BYTES = 200, 4, 2**16
_FROM_CVAT = "import it into CVAT and export that as Segmentation mask 1.1"
# Each format's suffix, a pattern that the start of its files holds, its name, and how it becomes PNG masks.
_FORMATS = (
    (".json", rb'"shapes"\s*:', "LabelMe JSON", "run LabelMe's labelme2voc.py and set data.path to its output"),
    (
        ".json",
        rb'"category_id"\s*:|"images"\s*:\s*\[\s*\{[^}]*"file_name"',
        "COCO JSON",
        f"draw them with pycocotools' annToMask, or {_FROM_CVAT}",
    ),
    (
        ".txt",
        rb"\A\W*\d+([ \t]+\d[\d.e-]*){4,}[ \t]*(\r|\n|\Z)",
        "a YOLO label file",
        f"fill each polygon with its class number plus 1, or {_FROM_CVAT}",
    ),
    (".xml", rb"<annotations>", "CVAT's XML", "export the task from CVAT as Segmentation mask 1.1, with its images"),
    (
        (".nii", ".nii.gz"),
        rb"",
        "a NIfTI volume",
        "save each slice of the scans into images/ and of their labels into masks/, for example with nibabel",
    ),
)


def refuse_other_formats(*places: Path) -> None:
    """For files or folders in which no masks were found. Returns if they hold no known format either."""
    for path in (path for place in places for path in _candidates(place)):
        for suffix, pattern, name, advice in _FORMATS:
            if path.name.lower().endswith(suffix) and re.search(pattern, _head(path)):
                raise InputError(
                    f"{path} is {name}, which is not read yet: labels must be masks. To get PNG masks, {advice}. "
                    "If the data has masks too, set data.images and data.masks to their folders."
                )


def _candidates(place: Path) -> Iterator[Path]:
    yield place
    for depth in range(_DEPTH):
        files = place.glob("[!.]*/" * depth + "[!.]*")
        yield from islice(
            (path for path in files if path.suffix in (".json", ".txt", ".xml", ".nii", ".gz")), _MAX_FILES
        )


def _head(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""
