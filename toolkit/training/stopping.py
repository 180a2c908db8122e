"""Signals: when a request to stop may act, and the thread that watches over the run."""

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

_STANDARD_ERROR = 2  # a notebook's sys.stderr need not have a descriptor
_SECONDS_BETWEEN_LOOKS = 0.25
_SET_BY_LAUNCHERS = ("TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_USE_FULLGRAPH")


class Stopped(BaseException):
    """Leaves a run's `with` block early, past the code that expects a finished model."""


class StopSignals:
    """Turns SIGTERM, SIGHUP and Ctrl-C into a flag, so that the step in progress ends before the run saves.

    SIGUSR1 asks for a checkpoint alone. SIGUSR2 prints all threads' stacks, even from inside a call that hangs.
    """

    def __init__(self) -> None:
        self.received, self._save_requested, self._first_at = 0, False, 0.0
        self.immediate = False  # raise `Stopped` at once, because nothing in progress needs to be saved
        self._previous: dict[signal.Signals, Any] = {}
        self._removed = threading.Event()
        self._watcher: threading.Thread | None = None

    def install(self, look: Callable[[threading.Event], None]) -> None:
        """`look` is called from another thread a few times a second. Its argument is set when the run ends."""
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
                self._previous[number] = signal.signal(number, self._note)
            self._previous[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, self._note_save)
            faulthandler.register(signal.SIGUSR2, _STANDARD_ERROR)
        launcher = os.getppid() if any(name in os.environ for name in _SET_BY_LAUNCHERS) else None
        self._watcher = threading.Thread(target=self._watch, args=(launcher, look), daemon=True)
        self._watcher.start()

    def stop_watching(self) -> None:
        self.immediate = False
        self._removed.set()
        if self._watcher:
            self._watcher.join()

    def remove(self) -> None:
        self.stop_watching()
        if self._previous:
            faulthandler.unregister(signal.SIGUSR2)
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def take_save_request(self) -> bool:
        if not self._save_requested:
            return False
        self._save_requested = False
        return True

    def pass_on(self, note: Path) -> None:
        """Share a signal through a file. Processes that are deep in an evaluation make no exchange that could."""
        with suppress(OSError, ValueError):
            if not self.received:
                self.received = int(note.read_text())
            elif not note.exists():
                note.write_text(str(int(self.received)))

    def _watch(self, launcher: int | None, look: Callable[[threading.Event], None]) -> None:
        while not self._removed.wait(_SECONDS_BETWEEN_LOOKS):
            if launcher is not None and os.getppid() != launcher:  # a killed launcher leaves its ranks running
                self.received = self.received or signal.SIGTERM
            if self.received and self.immediate and self._previous:  # the signal came before the block began
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            look(self._removed)

    def _note_save(self, number: int, frame: FrameType | None) -> None:
        self._save_requested = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A launcher passes one Ctrl-C on at once, as a second SIGINT or SIGTERM. Only a later one is the user's.
        if not self.received or not self._first_at:
            self.received, self._first_at = self.received or number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > 1:
            raise KeyboardInterrupt
        if self.immediate:
            self.immediate = False
            raise Stopped
