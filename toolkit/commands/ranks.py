"""Local ranks without a launcher. Forked from a process that has done the imports, they start in milliseconds."""

import importlib
import multiprocessing
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Self

_SECONDS_TO_FOLLOW = 10  # after one rank has failed


class Ranks:
    """Runs `action` on processes that find each other as under torchrun. All their output goes to `log`.

    The `method` "fork" needs a caller that has not computed with torch's threads or with CUDA.
    """

    def __init__(
        self, action: Callable[[], object], count: int, log: Path, method: str = "fork", **variables: str
    ) -> None:
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # reserved here, and rank 0 may still take it
        self._port.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self._port.getsockname()[1])}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1"}
        shared |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        context: Any = multiprocessing.get_context(method)
        self.processes = []
        for rank in range(count):
            place = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
            self.processes.append(context.Process(target=_serve, args=(action, log, os.environ | place | variables)))
            self.processes[-1].start()

    def wait(self, seconds: float | None = None) -> list[int | None]:
        """The exit statuses, with None for a rank that is still running after `seconds` or well after a failure."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while running := [process.sentinel for process in self.processes if process.is_alive()]:
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline or float("inf"), time.monotonic() + _SECONDS_TO_FOLLOW)
            if deadline is not None and time.monotonic() >= deadline:
                break
            wait(running, 0.2 if deadline is None else min(deadline - time.monotonic(), 0.2))
        return [process.exitcode for process in self.processes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self._port.close()


def import_for_later_forks(modules: Iterable[str]) -> None:
    """Take on the libraries that an earlier child turned out to need."""
    with warnings.catch_warnings(action="ignore"):
        for name in modules:
            if name not in sys.modules:
                with suppress(Exception):  # such as the modules that a library makes up as it runs
                    importlib.import_module(name)


def _serve(action: Callable[[], object], log: Path, variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they would in a real run
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(descriptor, number)
        setattr(sys, name, os.fdopen(number, "w", buffering=1, errors="backslashreplace", closefd=False))
    action()
