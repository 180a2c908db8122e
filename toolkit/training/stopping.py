"""Requests to stop, and all processes agreeing on the step at which to act."""

import faulthandler
import signal
import threading
import time
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

_SECONDS_BETWEEN_POLLS = 0.5
_STANDARD_ERROR = 2  # a notebook's sys.stderr need not have a descriptor


class Stopped(BaseException):
    """Leaves a run's `with` block early, past the code that expects a finished model."""


class StopSignals:
    """Turns SIGTERM and Ctrl-C into a flag, so that the step in progress ends before the run saves.

    SIGUSR1 asks for a checkpoint alone. SIGUSR2 prints all threads' stacks, even from inside a call that hangs.
    """

    def __init__(self) -> None:
        self.received, self._save_requested = 0, False
        self.immediate = False  # raise `Stopped` at once, because nothing in progress needs to be saved
        self._previous: dict[signal.Signals, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
            self._previous[signal.SIGUSR1] = signal.signal(signal.SIGUSR1, self._note_save)
            faulthandler.register(signal.SIGUSR2, _STANDARD_ERROR)

    def remove(self) -> None:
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

    def _note_save(self, number: int, frame: FrameType | None) -> None:
        self._save_requested = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A launcher passes one Ctrl-C on at once, as a second SIGINT or SIGTERM. Only a later one is the user's.
        if not self.received:
            self.received, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > 1:
            raise KeyboardInterrupt
        if self.immediate:
            self.immediate = False
            raise Stopped


class Agreement:
    """Shares requests among processes about twice a second, over CPU sockets so that no GPU has to wait."""

    def __init__(self, processes: int) -> None:
        self._alone = processes == 1
        self._group: Any = None if self._alone or dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        self._steps_since_poll, self._steps_between_polls = 0, 1
        self._polled_at = time.monotonic()

    def poll(self, requests: list[int], now: bool) -> list[int]:
        """Call on every process after every step. Returns each request's maximum, or zeros between polls."""
        if self._alone:
            return requests
        self._steps_since_poll += 1
        if self._steps_since_poll < self._steps_between_polls and not now:
            return [0] * len(requests)
        seconds_per_step = (time.monotonic() - self._polled_at) / self._steps_since_poll
        message = torch.tensor([*requests, seconds_per_step])
        dist.all_reduce(message, dist.ReduceOp.MAX, group=self._group)
        *agreed, slowest = message.tolist()
        self._steps_between_polls = min(int(_SECONDS_BETWEEN_POLLS / max(slowest, 1e-6)), 100)
        self._steps_since_poll, self._polled_at = 0, time.monotonic()
        return [int(request) for request in agreed]
