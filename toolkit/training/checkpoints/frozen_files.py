"""The files of unchanging tensors that a run's checkpoints share.

Each lies in checkpoints/frozen/, is named after its checksum and is never edited. Checkpoints name them and hold no
links to them, as `cp -r`, `scp` and `zip` would turn each link into a copy. A checkpoint that has left its run may
hold its files itself.
"""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from toolkit.common.files import file_checksum, sync

_NAME = re.compile(r"frozen-[0-9a-f]{16}\.safetensors")
_SPARE_LINK = ".link"  # made first and then renamed, as a link cannot replace a file
_SECONDS_TRUSTED = 3600
_last_read: dict[tuple[object, ...], float] = {}


def frozen_folder(run_folder: Path) -> Path:
    return run_folder / "checkpoints" / "frozen"


def is_whole(path: Path, checksum: str) -> bool:
    """These files are large, so one whose size and time have not changed is read again only after an hour."""
    try:
        stamp = _stamp(path, checksum)
        if stamp not in _last_read or time.monotonic() - _last_read[stamp] > _SECONDS_TRUSTED:
            if file_checksum(path) != checksum:
                return False
            _last_read[stamp] = time.monotonic()
    except OSError:
        return False
    return True


def _stamp(path: Path, checksum: str) -> tuple[object, ...]:
    status = path.stat()
    return checksum, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _places(checkpoint: Path, name: str) -> list[Path]:
    """A checkpoint may be a link from its run to an archive, or from elsewhere into its run."""
    parents = dict.fromkeys([checkpoint.absolute().parent, checkpoint.resolve().parent])
    return [checkpoint / name, *(parent / "frozen" / name for parent in parents)]


def find_whole(checkpoint: Path, name: str, checksum: str) -> Path | None:
    return next((path for path in _places(checkpoint, name) if is_whole(path, checksum)), None)


def describe_damage(checkpoint: Path, name: str) -> str:
    """For a file that `find_whole` did not find."""
    if present := next((path for path in _places(checkpoint, name) if path.exists()), None):
        return f"{present}, which holds its frozen weights, is unreadable or does not match its checksum"
    return f"{name}, which holds its frozen weights, is missing: copy it in from checkpoints/frozen of its run"


def admit(written: Path, run_folder: Path) -> tuple[str, str]:
    """Move a new file among the shared ones, in the place of any damaged twin. Returns its name and checksum."""
    sync(written)
    checksum = file_checksum(written)
    path = frozen_folder(run_folder) / f"frozen-{checksum[:16]}.safetensors"
    path.parent.mkdir(exist_ok=True)
    written.replace(path)
    sync(path.parent)
    sync(path.parent.parent)
    _last_read[_stamp(path, checksum)] = time.monotonic()
    return path.name, checksum


def remove_all_but(run_folder: Path, needed: Collection[str]) -> None:
    for path in frozen_folder(run_folder).glob("*"):
        if path.name == _SPARE_LINK or (_NAME.fullmatch(path.name) and path.name not in needed):
            with suppress(OSError):
                path.unlink()
    with suppress(OSError):
        frozen_folder(run_folder).rmdir()  # if it is empty
