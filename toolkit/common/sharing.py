"""Work shared among the ranks, outside a step's gradients.

These collectives run on gloo, so no GPU waits, and have no time limit of their own: one rank may export for hours.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator

from toolkit.common.errors import InputError
from toolkit.common.per_accelerator import PerAccelerator

T = TypeVar("T")
R = TypeVar("R")
Task = Callable[[int, int], None]  # given the rank and the number of processes
OnAll = Callable[[Task], object]


def new_host_group() -> Any:
    """Call it on all ranks, in the same order as other new groups."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))


class HostCollectives(PerAccelerator):
    def __init__(self) -> None:
        self.guard: Callable[[], AbstractContextManager[None]] = nullcontext
        """Entered around each collective. A run's `Stopper` sets it, so that all ranks take part or none does."""

    @cached_property
    def group(self) -> Any:
        return new_host_group()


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
    with (collectives := HostCollectives.of(accelerator)).guard():
        dist.all_gather_object(everyones, own, group=collectives.group)
    return [part for theirs in everyones for part in theirs]


def alone(task: Task) -> None:
    task(0, 1)


def led_by_main_process(accelerator: Accelerator, action: Callable[[OnAll], T]) -> T:
    """`on_main_process`, for an `action` that is given a function which runs a picklable task on all processes.

    Between such tasks, the action has the threads of all its machine's processes.
    """
    own = torch.get_num_threads()

    def join(task: Task | None) -> bool:
        if (task := on_main_process(accelerator, lambda: task)) is None:
            return False
        failures = []
        try:
            with _threads(own):
                task(*place_among_processes(accelerator))
        except OSError as error:
            failures.append(error)
        if (failures := gather_parts(accelerator, failures)) and accelerator.is_main_process:
            raise failures[0]
        return True

    def lead() -> T:
        try:
            with _threads(own * int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
                result = action(join)
        except InputError:
            join(None)
            raise
        join(None)
        return result

    while not accelerator.is_main_process and join(None):
        pass
    return on_main_process(accelerator, lead)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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
    with (collectives := HostCollectives.of(accelerator)).guard():
        dist.broadcast_object_list(outcome, src=0, group=collectives.group)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]
