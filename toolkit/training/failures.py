"""What a run does about an exception, on whichever process it came. Nothing here waits for another process."""

import errno
import os
import shutil
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from toolkit.training.errors import InputError

_SECONDS_TO_NOTICE = 3  # over sockets a process sees its peer go; on a GPU it would wait in an exchange
_SECONDS_FOR_LAST_WORDS = 20


class ErrorFile:
    """error.txt holds the first traceback of any process. The later ones only say that a peer has gone."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "error.txt"

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def claim(self, error: BaseException, rank: int, step: int) -> bool:
        """Whether this is the run's first error."""
        try:
            with self._path.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(
                    f"Process {rank} failed with {step} steps done.\n{''.join(traceback.format_exception(error))}"
                )
        except FileExistsError:
            return False
        except OSError:  # a full disk must not hide the error
            pass
        return True

    def exists(self) -> bool:
        # Listing the folder makes NFS forget that the file was absent.
        try:
            return self._path.name in os.listdir(self._path.parent)  # noqa: PTH208
        except OSError:
            return False

    def read(self) -> str:
        if not self._path.stat().st_size:
            time.sleep(1)  # it is being written
        return self._path.read_text(encoding="utf-8").rstrip()

    def exit_if_written(self, left: threading.Event, last_words: Callable[[], None]) -> None:
        """From another thread: end a process that has not `left` the run by itself soon after another failed."""
        if self.exists() and not left.wait(_SECONDS_TO_NOTICE):
            speaker = threading.Thread(target=last_words, daemon=True)  # it may hang too, behind a GPU's queue
            speaker.start()
            speaker.join(_SECONDS_FOR_LAST_WORDS)
            os._exit(1)


def why_full(error: BaseException) -> str | None:
    """The system's words, if this error comes of a full disk or quota."""
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next(
        (cause for cause in causes if isinstance(error, OSError | SafetensorError) and cause in str(error)), None
    )


def why_unwritten(error: BaseException) -> str | None:
    """The cause, if this is a failure to write a file. torch and safetensors do not raise OSError for one."""
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if isinstance(error, SafetensorError) and "I/O error" in str(error):
        return str(error).partition("I/O error: ")[2]
    if isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("inline_container", "cannot be opened")):
        return "a write failed, as on a full disk"
    return None


def cannot_write(folder: Path, cause: str) -> InputError:
    free = f" Its disk has {shutil.disk_usage(folder).free / 1e6:,.0f} MB free." if folder.is_dir() else ""
    return InputError(
        f"Cannot write into {folder}: {cause}.{free} Earlier checkpoints are unharmed. "
        "Make room, or resume with a new run.dir on another disk."
    )
