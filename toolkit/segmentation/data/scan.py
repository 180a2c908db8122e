"""Reading every pair once, so that all that is wrong with the files shows before training."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.common.errors import InputError
from toolkit.common.progress_bars import progress_bar
from toolkit.images.files import check_bands, read_header, read_rgb
from toolkit.images.threads import read_ahead
from toolkit.segmentation.data.cache import cache_folder, fingerprint, store
from toolkit.segmentation.data.masks import Runs, count_values, read_runs
from toolkit.segmentation.data.pairs import Pair, some
from toolkit.segmentation.settings import DataSettings

_MAX_FAULTS_SHOWN = 10
_MAX_VALUES = 2**16
_DARK = 32


class _Finding(NamedTuple):
    mask: Runs
    brightest: int
    turned_alone: bool  # EXIF rotates or flips the image, but not its mask
    band_dropped: bool


def scan(pairs: Sequence[Pair], settings: DataSettings, notes: list[str]) -> dict[Path, Runs]:
    """Each mask's values with their pixel counts. Unreadable files and mismatched sizes are refused together."""
    files = (path for pair in pairs for path in (pair.image, pair.mask))
    saved = cache_folder(settings) / "scans" / f"{fingerprint(settings.reader_version, *files)}.json"
    try:
        findings = [_from_json(*entry) for entry in json.loads(saved.read_bytes())]
    except (OSError, ValueError, TypeError):
        findings = _examine_all(pairs, settings.reader_version)
        text = json.dumps(findings, default=np.ndarray.tolist)
        store(saved, lambda file: file.write(text.encode()))
    if (brightest := max(finding.brightest for finding in findings)) < _DARK:
        notes.append(
            f"No image is brighter than {brightest} of 255. Only the upper 8 bits of 16 are read, so stretch images "
            "from a 10- or 12-bit sensor to the full range. Or are images and masks swapped?"
        )
    if turned := [pair.image for pair, finding in zip(pairs, findings, strict=True) if finding.turned_alone]:
        notes.append(
            f"EXIF tags turn or flip {len(turned):,} images: {some(turned)}. Their masks are taken to be drawn on the "
            "upright picture. If the labelling tool ignored the tags, remove them."
        )
    if cut := [pair.image for pair, finding in zip(pairs, findings, strict=True) if finding.band_dropped]:
        notes.append(
            f"The last band of {len(cut):,} TIFF images is not alpha, and is dropped: {some(cut)}. If it matters, as "
            "near infrared may, export it in place of another."
        )
    return {pair.mask: finding.mask for pair, finding in zip(pairs, findings, strict=True)}


def _from_json(mask: list[Any], brightest: int, turned_alone: bool, band_dropped: bool) -> _Finding:
    storage, (height, width), *arrays = mask
    return _Finding(Runs(storage, (height, width), *map(np.array, arrays)), brightest, turned_alone, band_dropped)


def _examine_all(pairs: Sequence[Pair], reader_version: int) -> list[_Finding]:
    examined = read_ahead(partial(_examine, reader_version=reader_version), pairs)
    results = list(progress_bar(examined, "Scanning", total=len(pairs), leave=False, delay=2))
    faults = [result for result in results if isinstance(result, str)]
    if faults:
        more = [f"and {len(faults) - _MAX_FAULTS_SHOWN:,} more"] * (len(faults) > _MAX_FAULTS_SHOWN)
        heading = f"{len(faults):,} of {len(pairs):,} pairs cannot be used:"
        raise InputError("\n  ".join([heading, *faults[:_MAX_FAULTS_SHOWN], *more]))
    return [result for result in results if not isinstance(result, str)]


def _examine(pair: Pair, reader_version: int) -> _Finding | str:
    try:
        image, mask = read_rgb(pair.image), count_values(read_runs(pair.mask))
        dropped = [reader_version > 1 and check_bands(path) for path in (pair.image, pair.mask)]
    except InputError as error:
        return str(error)
    if len(mask.values) > _MAX_VALUES:
        return f"{pair.mask} has {len(mask.values):,} colours, like a photo. Are images and masks swapped?"
    if image.shape[:2] == mask.size:
        turned_alone = read_header(pair.image).turned and not read_header(pair.mask).turned
        return _Finding(mask, int(image.max()), turned_alone, any(dropped))
    sizes = [f"{width}x{height}" for height, width in (image.shape[:2], mask.size)]
    advice = (
        "The image's EXIF tag turns it, and the mask was drawn on it unturned. Turn the mask, or remove the tag."
        if read_header(pair.image).stored_size == mask.size
        else "Export the mask at the image's size."
    )
    return f"{pair.image} is {sizes[0]}, but {pair.mask} is {sizes[1]}. {advice}"
