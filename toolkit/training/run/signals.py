"""The signal handlers of a run. They only take note; `stopping.py` decides what follows."""

import faulthandler
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

_STANDARD_ERROR = 2  # a notebook's sys.stderr need not have a descriptor


class SignalHandlers:
    """SIGINT, SIGTERM and SIGHUP call `on_stop` with their number, and SIGUSR1 calls `on_save`.

    SIGUSR2 prints all threads' stacks, even from inside a call that hangs. Only the main thread can have handlers.
    """

    def __init__(self, on_stop: Callable[[int], None], on_save: Callable[[], None]) -> None:
        self._on_stop, self._on_save, self._first_at = on_stop, on_save, 0.0
        self._previous: dict[signal.Signals, Any] = {}

    @property
    def installed(self) -> bool:
        return bool(self._previous)

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
            self._previous[number] = signal.signal(number, self._handle_stop)
        self._previous[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, lambda number, frame: self._on_save())
        faulthandler.register(signal.SIGUSR2, _STANDARD_ERROR)

    def remove(self) -> None:
        if self._previous:
            faulthandler.unregister(signal.SIGUSR2)
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle_stop(self, number: int, frame: FrameType | None) -> None:
        # A launcher forwards one Ctrl-C at once, as a second SIGINT or SIGTERM. Only a later one is the user's.
        if not self._first_at:
            self._first_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > 1:
            raise KeyboardInterrupt
        self._on_stop(number)
