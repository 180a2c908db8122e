"""Exchanges among the processes outside a step's gradients: shared work, and agreeing to stop.

They go over CPU sockets, so no GPU waits, and have no time limit of their own: one may export for hours.
"""

import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import Accelerator

from toolkit.training.errors import InputError
from toolkit.training.stopping import Stopped, StopSignals

T = TypeVar("T")
R = TypeVar("R")

_SECONDS_BETWEEN_POLLS = 0.5
_patient_groups: WeakKeyDictionary[Accelerator, Any] = WeakKeyDictionary()


def share_work(accelerator: Accelerator | None, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, computed once by some process and returned in order on all. Call it on all.

    Return small things, and tensors on the CPU. Without an accelerator this process does all the work.
    """
    rank, processes = place_among_processes(accelerator)
    done = gather_parts(accelerator, ((index, function(items[index])) for index in range(rank, len(items), processes)))
    return [result for _, result in sorted(done, key=lambda pair: pair[0])]


def place_among_processes(accelerator: Accelerator | None) -> tuple[int, int]:
    return (0, 1) if accelerator is None else (accelerator.process_index, accelerator.num_processes)


def gather_parts(accelerator: Accelerator | None, parts: Iterable[T]) -> list[T]:
    """The parts of all processes, in the order of their ranks. There may be none, or more on one than another."""
    own = list(parts)
    if accelerator is None or accelerator.num_processes == 1:
        return own
    everyones: list[Any] = [None] * accelerator.num_processes
    with _together():
        dist.all_gather_object(everyones, own, group=_patient_group(accelerator))
    return [part for theirs in everyones for part in theirs]


def on_main_process(accelerator: Accelerator | None, action: Callable[[], T]) -> T:
    """Run `action` once. All processes get its result, or all raise its `InputError`."""
    if accelerator is None or accelerator.num_processes == 1:
        return action()
    outcome: list[Any] = [None]
    if accelerator.is_main_process:
        try:
            outcome[0] = action()
        except InputError as error:
            outcome[0] = error
    with _together():
        dist.broadcast_object_list(outcome, src=0, group=_patient_group(accelerator))
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]


def _new_patient_group() -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))


def _patient_group(accelerator: Accelerator) -> Any:
    if accelerator not in _patient_groups:
        _patient_groups[accelerator] = _new_patient_group()
    return _patient_groups[accelerator]


def _take_maximum(values: torch.Tensor, group: Any, patience: float = math.inf) -> None:
    """Waits in Python, where a signal's handler can run. Inside the exchange it would not until the others came."""
    work: Any = dist.all_reduce(values, dist.ReduceOp.MAX, group=group, async_op=True)
    started = time.monotonic()
    while not work.is_completed():
        if (waited := time.monotonic() - started) > patience:
            raise TimeoutError(f"Another process has not ended its step in {waited:.0f} s (run.timeout_minutes).")
        time.sleep(min(waited / 10, 0.05))
    work.wait()


@contextmanager
def _together() -> Iterator[None]:
    """An exchange that all processes enter, or none."""
    if (interruptions := Interruptions.current) is None:
        yield
        return
    interruptions.end()
    try:
        yield
    finally:
        interruptions.begin()


class Interruptions:
    """Lets a stop abandon work that the processes share.

    Before each exchange they meet. One that abandons the work leaves word for the next meeting, without waiting:
    the others may be on their way to it, or may have no part in the work at all.
    """

    current: ClassVar["Interruptions | None"] = None

    def __init__(self, signals: StopSignals, accelerator: Accelerator) -> None:
        self._signals, self._someone_left = signals, False
        self._group = _new_patient_group() if accelerator.num_processes > 1 else None
        self._word: Any = None

    def begin(self) -> None:
        Interruptions.current, self._signals.immediate = self, True

    def cancel(self) -> None:
        Interruptions.current, self._signals.immediate = None, False

    def end(self) -> None:
        """Meet the others, and raise `Stopped` on all if one has had a signal."""
        self.cancel()
        if self._group is not None and not self._someone_left:
            number = torch.tensor([int(self._signals.received)])
            _take_maximum(number, self._group)
            self._signals.received, self._someone_left = self._signals.received or int(number), bool(number)
        if self._someone_left:
            raise Stopped

    def leave(self) -> None:
        self.cancel()
        if self._group is not None and not self._someone_left:
            self._someone_left, number = True, torch.tensor([int(self._signals.received or signal.SIGTERM)])
            self._word = dist.all_reduce(number, dist.ReduceOp.MAX, group=self._group, async_op=True)

    def close(self) -> None:
        """All processes call it as they stop, which completes a meeting that one has left word for."""
        self.leave()
        if self._word is not None:
            with suppress(RuntimeError):  # the others have gone
                self._word.wait(timedelta(seconds=20))


class Agreement:
    """Shares requests among processes about twice a second."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._group = _patient_group(accelerator) if accelerator.num_processes > 1 else None
        self._steps_since_poll, self._steps_between_polls = 0, 1
        self._polled_at = time.monotonic()

    def poll(self, requests: list[int], now: bool, patience: float) -> list[int]:
        """Call on every process after every step. Returns each request's maximum, or zeros between polls."""
        if self._group is None:
            return requests
        self._steps_since_poll += 1
        if self._steps_since_poll < self._steps_between_polls and not now:
            return [0] * len(requests)
        seconds_per_step = (time.monotonic() - self._polled_at) / self._steps_since_poll
        message = torch.tensor([*requests, seconds_per_step])
        _take_maximum(message, self._group, patience)
        *agreed, slowest = message.tolist()
        self._steps_between_polls = min(int(_SECONDS_BETWEEN_POLLS / max(slowest, 1e-6)), 100)
        self._steps_since_poll, self._polled_at = 0, time.monotonic()
        return [int(request) for request in agreed]
