"""The user's names for frames, as names of files."""

import re
from collections.abc import Iterable
from itertools import chain, count
from pathlib import Path

from toolkit.data.names import clean_name

_FORBIDDEN = re.compile(r'^\.|[<>:"\\|?*\x00-\x1f\ud800-\udfff]')  # hidden, refused by Windows, or not Unicode
_MAX_BYTES = 200  # of 255, which leaves room for suffixes


def file_stems(names: Iterable[str]) -> list[str]:
    """A stem for each of these paths without suffixes, distinct even where case and the spelling of accents are not.

    It is the last part alone. Where those repeat, the folders that differ come before it, or else a number after it.
    """
    paths = [name.split("/") for name in names]
    if len({_folded(parts[-1]) for parts in paths}) == len(paths):
        paths = [parts[-1:] for parts in paths]
    while paths and all(len(parts) > 1 and parts[0] == paths[0][0] for parts in paths):
        paths = [parts[1:] for parts in paths]
    wanted = [_FORBIDDEN.sub("_", "-".join(parts)).encode()[:_MAX_BYTES].decode(errors="ignore") for parts in paths]
    reserved = set(map(_folded, wanted))
    stems: dict[str, str] = {}
    for stem in wanted:
        numbered = (f"{stem}-{n}" for n in count(2) if _folded(f"{stem}-{n}") not in reserved)
        free = next(each for each in chain([stem], numbered) if _folded(each) not in stems)
        stems[_folded(free)] = free
    return list(stems.values())


def photo_stems(photos: Iterable[Path]) -> list[str]:
    return file_stems(photo.with_suffix("").as_posix() for photo in photos)


def _folded(name: str) -> str:
    return clean_name(name).casefold()
