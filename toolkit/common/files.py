"""Writing files that are either whole or absent."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit.common.errors import InputError
from toolkit.common.write_errors import why_full, why_unwritten


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    posix = hasattr(os, "O_DIRECTORY")  # Windows opens no folder, and flushes only what is open for writing
    if path.is_dir() and not posix:
        return
    descriptor = os.open(path, os.O_RDONLY if posix else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Reports a failure to write to a verb's `out` as the user's to correct."""
    try:
        yield
    except Exception as error:
        if (cause := why_unwritten(error)) is None:
            raise
        advice = "Make room, or set" if why_full(error) else "Set"
        raise InputError(f"Cannot write {path}: {cause}. {advice} out to another place.") from None


def write_text(path: Path, text: str) -> None:
    with written_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def as_spreadsheet_text(cell: str, prefix: str = "'") -> str:
    """A spreadsheet runs a cell that starts like a formula. A class named -1 is only a number."""
    return prefix + cell if re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"[+-]\d+(\.\d+)?", cell) else cell


def finite_or_none(values: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
