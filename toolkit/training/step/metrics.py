"""Values that a step logs: held on the device, and read once per logging interval."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

_FP16_SKIPS_IN_A_ROW = 50  # each halves the loss scale, so by then it is no overflow


class _Update(NamedTuple):
    step: int
    norm: Tensor
    parameters: Sequence[Tensor]
    norms: Tensor  # (P,), of each parameter's gradient


class PendingMeans:
    def __init__(self, accelerator: Accelerator, names: Mapping[Tensor, str], skips_in_a_row: int) -> None:
        self.step, self.seconds_waiting_for_data = 0, 0.0
        self._accelerator, self._names = accelerator, names
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._steps: defaultdict[str, list[int]] = defaultdict(list)
        self._updates: list[_Update] = []
        self._max_skips = max(skips_in_a_row, _FP16_SKIPS_IN_A_ROW if accelerator.scaler else 0)
        self._skips = 0

    def add(self, name: str, value: Tensor | float) -> None:
        self._values[name].append(value.detach() if isinstance(value, Tensor) else torch.tensor(float(value)))
        self._steps[name].append(self.step)

    def add_update(self, norm: Tensor, parameters: Sequence[Tensor], norms: Tensor) -> None:
        self._updates.append(_Update(self.step, norm, parameters, norms))

    def read(self) -> dict[str, float]:
        """The means over steps, microbatches and processes. All processes raise if a value is not finite."""
        values, steps, updates = self._values, self._steps, self._updates
        self._values, self._steps, self._updates = defaultdict(list), defaultdict(list), []
        columns = [*values.values(), *([[update.norm for update in updates]] if updates else [])]
        if not columns:
            return {}
        series = [torch.stack(column).float().flatten().to(self._accelerator.device) for column in columns]
        shared = self._accelerator.reduce(torch.cat(series), "mean").cpu().split([len(each) for each in series])
        means, faults = {}, defaultdict(list)
        for name, column in zip(values, shared, strict=False):
            means[name] = column.double().mean().item()
            if not math.isfinite(means[name]):
                first = int(column.isfinite().byte().argmin()) * len(steps[name]) // len(column)
                faults[steps[name][first]].append(name)
        if updates:
            means |= self._summarize_updates(updates, shared[-1].tolist(), faults)
        if faults:
            raise FloatingPointError(
                f"Not finite in step {min(faults) + 1}: {', '.join(faults[min(faults)])}. The weights and checkpoints "
                "are unharmed. Resume with run.precision=no, with a lower learning rate and run.allow_changes=true, "
                "or past a rare bad gradient with run.skips_in_a_row=1."
            )
        return means

    def _summarize_updates(
        self, updates: list[_Update], norms: list[float], faults: defaultdict[int, list[str]]
    ) -> dict[str, float]:
        first_norms: dict[int, float] = {}  # a step may have several optimizers
        skipped: dict[int, _Update] = {}
        for update, norm in zip(updates, norms, strict=True):
            first_norms.setdefault(update.step, norm)
            if not math.isfinite(norm):
                skipped.setdefault(update.step, update)
        for step in first_norms:
            self._skips = self._skips + 1 if step in skipped else 0
            if self._skips > self._max_skips:
                faults[step].append(self._name_gradient(skipped[step]))
                break
        finite = [norm for norm in first_norms.values() if math.isfinite(norm)]
        mean_norm = {"grad_norm": sum(finite) / len(finite)} if finite else {}
        return {"skipped_updates": len(skipped) / len(first_norms), **mean_norm}

    def _name_gradient(self, update: _Update) -> str:
        # The backward pass spreads the fault to all layers before it, so the last one is nearest to its source.
        faulty = (~update.norms.isfinite()).nonzero().flatten().tolist()
        name = self._names.get(update.parameters[faulty[-1]]) if faulty else None
        others = f" and {len(faulty) - 1} more" if len(faulty) > 1 else ""
        streak = f" ({self._skips} steps in a row)" if self._skips > 1 else ""
        return (f"the gradient of {name}{others}" if name else "the gradient") + streak
