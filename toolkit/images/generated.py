"""Built-in data is written as files once, so that it is then read like anyone's own."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from toolkit.common.errors import InputError


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plainloop")


def generated_folder(folder: Path, write: Callable[[Path], None], content: str = "the built-in data") -> Path:
    """`folder`, which `write` fills first if it does not exist. Several processes may ask at once."""
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".partial-"))
        try:
            write(partial / folder.name)
            (partial / folder.name).rename(folder)
        finally:
            shutil.rmtree(partial)
    except OSError as error:
        if not folder.is_dir():  # or else another process was first
            raise InputError(
                f"Cannot write {content} to {folder}: {error.strerror}. Set XDG_CACHE_HOME to another place."
            ) from None
    return folder
