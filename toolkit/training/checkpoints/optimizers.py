"""Resuming optimizers and their schedulers.

A parameter group mixes what the recipe built (a peak rate, a decay) with what training made of it (today's rate).
So a checkpoint also records how each was built, and a resume is a three-way merge: the saved values stand, except
those that the recipe now builds otherwise.
"""

import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from toolkit.common.private_names import (
    INNER_SCHEDULERS,
    has_scheduler,
    prepared_optimizers,
    prepared_schedulers,
    set_last_lr,
)
from toolkit.training.checkpoints.state_files import Stateful

Setup = list[dict[str, str]]
"""The values of each parameter group and then of each scheduler, as JSON text, or its hash if that is long."""

_LINKS = ("params", "optimizer", INNER_SCHEDULERS)


@dataclass(frozen=True)
class ScheduledOptimizer:
    optimizer: Optimizer
    schedulers: list[Any]  # torch's, or others that have an `optimizer`, such as timm's

    def values(self) -> list[dict[str, Any]]:
        """The live dictionaries. Loading a state replaces those of the groups."""
        return [*self.optimizer.param_groups, *(vars(part) for each in self.schedulers for part in _parts(each))]

    def setup(self) -> Setup:
        return [{key: _text(value) for key, value in each.items() if key not in _LINKS} for each in self.values()]

    def as_built(self, folder: Path) -> Setup:
        """What checkpoints record. A notebook may enter its run again, with an optimizer that has trained since."""
        return vars(self.optimizer).setdefault("_setups", {}).setdefault(folder, self.setup())

    @contextmanager
    def loading(self, folder: Path, first_built: Setup | None, settings_changed: bool) -> Iterator[None]:
        """Around the loading of a checkpoint, which recorded `first_built` unless the first release wrote it."""
        built, built_setup = [dict(each) for each in self.values()], self.setup()
        has_trained = built_setup != self.as_built(folder)
        yield
        if has_trained:
            return
        if first_built is None or len(first_built) != len(built):
            first_built = self._guess_setup(built_setup, settings_changed)
        if (settings_changed or first_built != built_setup) and self._follows_a_count():
            self._replay(built)
        else:
            self._merge(built, first_built)

    def _guess_setup(self, built: Setup, settings_changed: bool) -> Setup:
        groups = len(self.optimizer.param_groups)
        guessed = []
        for now, saved in zip(built, self.setup()[:groups], strict=False):
            first = saved if settings_changed else now
            # A scheduler's first call has moved the built rate, and keeps the earlier one as initial_lr.
            peak = {"initial_lr" if "initial_lr" in now else "lr": saved["initial_lr"]} if "initial_lr" in saved else {}
            guessed.append(first | peak)
        return guessed + built[groups:]

    def _follows_a_count(self) -> bool:
        kinds = [isinstance(each, LRScheduler) and not isinstance(each, ReduceLROnPlateau) for each in self.schedulers]
        return kinds == [True]

    def _replay(self, built: list[dict[str, Any]]) -> None:
        """Most schedulers derive a rate from the one before, so a changed one must be stepped from its start."""
        (scheduler,) = self.schedulers
        counter = next(part for part in _parts(scheduler) if hasattr(part, "last_epoch"))
        calls = int(counter.last_epoch)
        for live, fresh in zip(self.values(), built, strict=True):
            live.update(fresh)
        with warnings.catch_warnings(action="ignore"):  # of a scheduler that steps before its optimizer
            for _ in range(calls - counter.last_epoch):
                scheduler.step()

    def _merge(self, built: list[dict[str, Any]], first_built: Setup) -> None:
        for live, fresh, first in zip(self.values(), built, first_built, strict=True):
            for key in fresh.keys() - {*_LINKS, "lr"}:
                # An equal value is taken as built, as the first release saved a Counter of milestones as a dict.
                if first.get(key) != _text(fresh[key]) or _text(live.get(key)) == _text(fresh[key]):
                    live[key] = fresh[key]
            if "params" in fresh and fresh.get("lr") is not None:
                _merge_rate(live, fresh, first)
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                set_last_lr(scheduler, [float(group["lr"]) for group in self.optimizer.param_groups])


def _merge_rate(group: dict[str, Any], built: Mapping[str, Any], first_built: Mapping[str, str]) -> None:
    """Today's rate keeps its ratio to the peak."""
    key = "initial_lr" if "initial_lr" in built and "initial_lr" in first_built else "lr"
    rate, peak, old_peak = group["lr"], float(built[key]), json.loads(first_built[key])
    if peak != old_peak:
        rate = peak * (float(rate) / old_peak if old_peak else 1)
        group |= {"initial_lr": peak} if "initial_lr" in group else {}
    # A rate that was built as a tensor stays that tensor, on its device.
    group["lr"] = built["lr"].fill_(rate) if isinstance(built["lr"], Tensor) else rate


def scheduled_optimizers(accelerator: Accelerator, state: Mapping[str, Stateful]) -> list[ScheduledOptimizer]:
    """All that a checkpoint holds, whether they were prepared or are named in `state`."""
    holders = dict.fromkeys(
        each
        for each in map(unwrap, [*prepared_optimizers(accelerator), *state.values()])
        if isinstance(each, Optimizer)
    )
    others = {id(each): each for each in map(unwrap, [*prepared_schedulers(accelerator), *state.values()])}.values()
    schedulers = [each for each in others if not isinstance(each, Optimizer | torch.nn.Module)]
    return [
        ScheduledOptimizer(each, [one for one in schedulers if unwrap(getattr(one, "optimizer", None)) is each])
        for each in holders
    ]


def scheduler_warnings(accelerator: Accelerator, optimizers: Sequence[ScheduledOptimizer]) -> Iterator[str]:
    saved = [each.optimizer for each in optimizers if each.schedulers]
    for prepared in prepared_optimizers(accelerator):
        scheduled = any(has_scheduler(each) for each in (prepared, prepared.optimizer))
        if scheduled and prepared.optimizer not in saved:
            yield "warning: no checkpoint holds an optimizer's scheduler, which would resume from 0. Add it to `state`."
    if (
        prepared_schedulers(accelerator)
        and (count := accelerator.num_processes) > 1
        and accelerator.step_scheduler_with_optimizer
    ):
        yield (
            f"warning: a prepared scheduler advances {count} times in each call, once for each process. "
            "Name it in Run(state=...) instead, and it advances once."
        )


def unwrap(holder: Any) -> Any:
    if isinstance(holder, AcceleratedScheduler):
        return holder.scheduler
    return holder.optimizer if isinstance(holder, AcceleratedOptimizer) else holder


def numpy_scalars_allowed() -> Any:
    """A schedule that was computed with NumPy leaves its scalars in the rates, which torch's loader would refuse."""
    dtypes = [type(np.dtype(kind)) for kind in ("float32", "float64", "int64")]
    return torch.serialization.safe_globals([np.float64().__reduce__()[0], *dtypes])  # type: ignore[list-item]


def _parts(scheduler: Any) -> list[Any]:
    """`SequentialLR` and `ChainedScheduler` hold others."""
    return [scheduler, *(part for inner in getattr(scheduler, INNER_SCHEDULERS, ()) for part in _parts(inner))]


def _text(value: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value

    text = json.dumps(plain(value), default=lambda function: type(function).__name__)
    return text if len(text) <= 64 else hashlib.sha256(text.encode()).hexdigest()
