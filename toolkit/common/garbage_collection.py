"""Keeps Python's collector from searching, again and again, the objects that PyTorch's imports have made."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def existing_objects_frozen() -> Iterator[None]:
    """For a script's whole work: collections within it pass over older objects, and those at exit over all."""
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()  # what the work left in cycles may need finalising, such as a file that it did not close
        gc.unfreeze()
        atexit.register(_freeze_for_exit)


def _freeze_for_exit() -> None:
    # Python clears the globals of each module that outlives its last collection, which closes a script's open files.
    cycle: list[object] = [sys.modules["__main__"]]
    cycle.append(cycle)
    gc.freeze()
