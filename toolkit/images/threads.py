"""Decoding files on several cores."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


def read_ahead(read: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """A threaded `map` with bounded prefetch. `Executor.map` would hold all results, and finish them on an error."""
    threads = threads or min(8, torch.get_num_threads())
    waiting = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        pending = deque(pool.submit(read, item) for item in itertools.islice(waiting, threads))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(read, item) for item in itertools.islice(waiting, 1))
            yield result
