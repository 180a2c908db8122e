"""Progress bars for a terminal or a notebook. Output that goes to a file gets none."""

import importlib.util
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress_bar(items: Iterable[Any] | None = None, title: str | None = None, **options: Any) -> tqdm:
    """`options` are tqdm's. Only the first process shows a bar."""
    first = os.environ.get("RANK", "0") == "0"
    if first and in_a_notebook():
        # A rank that notebook_launcher forked can print into the cell, but cannot own a widget.
        if importlib.util.find_spec("ipywidgets") and multiprocessing.parent_process() is None:
            from tqdm import notebook

            return notebook.tqdm(items, title, **options)  # type: ignore[arg-type]
        return tqdm(items, title, file=sys.stdout, **options)  # type: ignore[arg-type]
    # stdout first, as `accelerate launch` turns a single process's stderr into a pipe.
    terminal = next((stream for stream in (sys.stdout, sys.stderr) if stream and stream.isatty()), None)
    hidden = not (first and terminal)
    return tqdm(items, title, file=terminal, disable=hidden, dynamic_ncols=True, **options)  # type: ignore[arg-type]


def if_slow(items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """`items`, with a bar that appears only once they have taken two seconds, and goes when they end."""
    return progress_bar(items, title, total=total, leave=False, delay=2)


@contextmanager
def polled_bar(done: Callable[[], int], title: str, total: int, **options: Any) -> Iterator[None]:
    """A bar for a library call that reports nothing. Another thread asks each second how much is `done`."""

    def poll() -> None:
        while not bar.disable and not ended.wait(1):
            bar.update(min(done(), total) - bar.n)

    ended = threading.Event()
    with progress_bar(title=title, total=total, leave=False, **options) as bar:
        (poller := threading.Thread(target=poll, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            poller.join()


def busy_with(title: str) -> AbstractContextManager[None]:
    """Names a phase of unknown length while it lasts."""
    return polled_bar(lambda: 0, title, 1, bar_format="{desc}: {elapsed}", miniters=0)


def in_a_notebook() -> bool:
    """Libraries import ipykernel too, so look for a shell that has a kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")
