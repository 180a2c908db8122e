"""OpenMP's idle threads spin while the machine is free, and sleep while other programs need its cores.

Spinning saves a quarter of a small step. But beside one busy program, a thread that spins holds up the one that it
waits for, and the step takes several times as long.

OMP_WAIT_POLICY would choose once and for all, and only before PyTorch is imported. GNU's runtime also stops spinning
whenever it has more threads than there are cores. So a few more are parked in it while the machine is busy.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable

import psutil
import torch

from toolkit.common.private_names import TORCH_LIBRARY

_SECONDS = 0.2  # between looks at the machine
_SPARE_CORES = 0.3  # what a desktop's idle programs may use


def yield_to_other_programs() -> None:
    """Call it once PyTorch has its number of threads."""
    chosen = os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}
    if sys.platform == "linux" and torch.get_num_threads() > 1 and not chosen:
        _start_watching(os.getpid())


@functools.cache
def _start_watching(process: int) -> None:
    if start_team := getattr(ctypes.CDLL(TORCH_LIBRARY), "GOMP_parallel", None):
        threading.Thread(target=_watch, args=(start_team,), name="load watcher", daemon=True).start()


def _watch(start_team: Callable[..., object]) -> None:
    cores, threads = set(psutil.Process().cpu_affinity() or ()), torch.get_num_threads()

    def wait_until(busy: bool) -> None:
        while (_load_of_others(cores) + threads > len(cores) + _SPARE_CORES) != busy:
            pass

    def park() -> None:
        """A team lasts as long as the thread that started it."""
        start_team(ctypes.CDLL(None).getpid, None, max(len(cores) - threads, 0) + 2, 0)
        wait_until(busy=False)

    while True:
        wait_until(busy=True)
        (parked := threading.Thread(target=park, name="parked OpenMP team", daemon=True)).start()
        parked.join()


def _load_of_others(cores: set[int]) -> float:
    """How many of these cores other processes use in the next moment."""

    def seconds() -> float:
        times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
        return sum(each.user + each.nice + each.system for each in times) - time.process_time()

    before, started = seconds(), time.monotonic()
    time.sleep(_SECONDS)
    return (seconds() - before) / (time.monotonic() - started)
