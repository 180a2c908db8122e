"""Decoding files, and other work that releases the GIL, on several cores."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from toolkit.common.progress_bars import if_slow

T = TypeVar("T")
R = TypeVar("R")
_thread_pools = functools.cache(ThreadpoolController)


def read_ahead(read: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """A threaded `map` with bounded prefetch. `Executor.map` would hold all results, and finish them on an error."""
    threads = threads or torch.get_num_threads()
    waiting = iter(items)
    # NumPy's BLAS would start threads of its own in each of these, and leave them spinning.
    # Of overlapping calls only the first sets the limit, as a later one would restore it.
    blas = _thread_pools().select(user_api="blas")
    is_limited = all(library["num_threads"] == 1 for library in blas.info())
    with nullcontext() if is_limited else blas.limit(limits=1), ThreadPoolExecutor(threads) as pool:
        pending = deque(pool.submit(read, item) for item in itertools.islice(waiting, threads))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(read, item) for item in itertools.islice(waiting, 1))
            yield result


def in_threads(work: Callable[[T], R], items: Sequence[T], title: str) -> Iterable[R]:
    """`read_ahead` for a phase that may be long, which then shows its progress under `title`."""
    return if_slow(read_ahead(work, items), title, len(items))
