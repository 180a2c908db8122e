"""The `Observer` of a trial: it takes a snapshot of each step, and varies the step as its plan says."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from toolkit.commands.checking.recorded_streams import Listing, Recording, Replay
from toolkit.commands.checking.snapshots import Digests, Snapshot, digest, digests_of, fold
from toolkit.commands.checking.variables import loop_variables, variable_digests
from toolkit.common.private_names import BatchNormBase, prepared_models, prepared_optimizers, prepared_schedulers
from toolkit.common.randomness import seed_host_generators
from toolkit.training.checkpoints.optimizers import unwrap
from toolkit.training.checkpoints.state_files import load_state, save_state
from toolkit.training.run.stopping import Stopped
from toolkit.training.step.loading.batches import Batch
from toolkit.training.step.loading.streams import Stream
from toolkit.training.step.observer import ObservedRun, current_observer
from toolkit.training.step.sample_order import Draw

_SHUFFLE_BUFFER = 4  # with the usual one, a resume after a few steps would read the stream from its beginning


@dataclass(frozen=True)
class Plan:
    notes: Path
    steps: int
    evaluate_after: tuple[int, ...] = ()
    lead: bool = False
    """Save the state before each step, for other trials to follow."""
    follow: Path | None = None
    """Start each step from that trial's state. Adam would otherwise turn rounding into whole updates."""
    first_rows: int | None = None
    """Keep only so many samples of each batch, and give them `copies` times over."""
    copies: int = 1
    without_dropout: bool = False
    list_readers: bool = False
    """Leave streams unshuffled, and list the samples of each reader."""


class Probe:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._snapshot, self._step = plan, Snapshot(), 0
        self._names: dict[Tensor, str] = {}
        self._optimizers: list[Optimizer] = []
        self._tensors: dict[str, Tensor] = {}
        self._generators = ""
        self._streams: list[Stream] = []
        self._at_evaluation: tuple[Digests, str] | None = None  # the tensors and the generators

    @contextmanager
    def observing(self) -> Iterator[None]:
        attend, drop = F.scaled_dot_product_attention, F.dropout

        def watch_attention(query: Tensor, key: Tensor, *others: Any, **options: Any) -> Tensor:
            self._snapshot.attended_to_one_key |= key.shape[-2] == 1
            if self._plan.without_dropout:  # the third of the others, if it is not named
                others = (*others[:2], 0.0, *others[3:]) if len(others) > 2 else others
                options |= {"dropout_p": 0.0} if "dropout_p" in options else {}
            return attend(query, key, *others, **options)

        token = current_observer.set(self)
        with (
            mock.patch.object(F, "scaled_dot_product_attention", watch_attention),  # it has no hook
            mock.patch.object(F, "dropout", (lambda input, *_, **__: input) if self._plan.without_dropout else drop),
            register_optimizer_step_pre_hook(lambda optimizer, *_: self._watch_update(optimizer)),
        ):
            try:
                yield
            finally:
                current_observer.reset(token)

    def before_step(self, run: ObservedRun, step: int) -> None:
        for prepared in prepared_optimizers(run.accelerator):
            self._note_optimizer(prepared.optimizer)
        self._names = _first_names(run, "named_parameters")
        tensors = {f"the weight {name}": tensor for tensor, name in self._names.items()} | _buffers(run)
        own, exported = {id(tensor) for tensor in tensors.values()}, run.export.state_dict(keep_vars=True).items()
        self._tensors = tensors | {f"the exported {name}": tensor for name, tensor in exported if id(tensor) not in own}
        self._lead_or_follow(run, self._tensors, step)
        modes = {name: module.training for module, name in _first_names(run, "named_modules").items()}
        self._snapshot, self._run, self._at_evaluation = Snapshot(modes=modes), run, None
        if self._plan.follow is None:
            self._snapshot.before = self._describe(run, self._tensors) | variable_digests(*loop_variables())
        self._step, self._generators = step + 1, _generator_states()

    def after_step(self, run: ObservedRun, step: int, used_prepared_loader: bool) -> None:
        snapshot, modules = self._snapshot, _first_names(run, "named_modules").items()
        snapshot.drew_outside |= not snapshot.passes and _generator_states() != self._generators
        snapshot.after = self._describe(run, self._tensors | _buffers(run))  # a step may replace a buffer
        snapshot.trainable = {name: f"the weight {name}" for p, name in self._names.items() if p.requires_grad}
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        snapshot.optimized = {self._names.get(p, "") for group in groups for p in group["params"]}
        snapshot.batch_norms = [name for m, name in modules if isinstance(m, BatchNormBase) and m.training]
        snapshot.adapters = list(getattr(run.model, "peft_config", ()))
        snapshot.streams = [stream.splits_itself for stream in self._streams]
        if self._at_evaluation:
            snapshot.changed_after_evaluation = not self._at_evaluation[0].items() <= snapshot.after.items()
            snapshot.drew_in_evaluation = self._at_evaluation[1] != _generator_states()
        snapshot.prepared_loader = used_prepared_loader
        snapshot.save(self._plan.notes, run.accelerator.process_index, step + 1)
        if step + 1 >= min(self._plan.steps, run.steps):
            raise Stopped  # past the save and the final exports

    def evaluates(self, interval: int | None) -> bool:
        due = interval is not None and self._step in self._plan.evaluate_after
        self._snapshot.evaluated |= due
        if due and not self._at_evaluation:
            if self._snapshot.gradients:  # the step's update is done, so the same weights are scored as in the lead
                self._follow(self._run, self._tensors, self._step)
            tensors = {name: digest(tensor) or "" for name, tensor in self._tensors.items()}
            self._at_evaluation = tensors, _generator_states()
        return due

    def report(self, values: Mapping[str, float]) -> None:
        self._snapshot.reported |= values

    def _lead_or_follow(self, run: ObservedRun, tensors: dict[str, Tensor], step: int) -> None:
        if self._plan.lead:
            (folder := self._plan.notes / f"before-{step}").mkdir()
            save_state(folder, {"tensors": tensors, "state": {name: s.state_dict() for name, s in run.state.items()}})
        self._follow(run, tensors, step)

    def _follow(self, run: ObservedRun, tensors: dict[str, Tensor], step: int) -> None:
        if self._plan.follow is not None and step:
            saved = load_state(self._plan.follow / f"before-{step}")
            with torch.no_grad():
                for name, tensor in tensors.items():
                    if name in saved["tensors"] and saved["tensors"][name].shape == tensor.shape:
                        tensor.copy_(saved["tensors"][name])
            for name, holder in run.state.items():
                holder.load_state_dict(saved["state"][name])

    def _describe(self, run: ObservedRun, tensors: dict[str, Tensor]) -> Digests:
        found = {name: digest(tensor) or "" for name, tensor in tensors.items()}
        for number, optimizer in enumerate(self._optimizers):
            for parameter, state in optimizer.state.items():
                found |= digests_of(state, f"the optimizer's state of {self._names.get(parameter, '?')}")
            groups = [{key: v for key, v in group.items() if key != "params"} for group in optimizer.param_groups]
            found |= digests_of(groups, f"{f'optimizer {number}' if number else 'the optimizer'}'s param_groups")
        # Also those that no checkpoint holds, whose loss may not show in the rate for thousands of steps.
        holders = map(unwrap, [*prepared_schedulers(run.accelerator), *loop_variables()[0].values()])
        for number, scheduler in enumerate(dict.fromkeys(each for each in holders if isinstance(each, LRScheduler))):
            found |= digests_of(scheduler.state_dict(), f"the scheduler {type(scheduler).__name__}{number or ''}")
        return found | digests_of({name: holder.state_dict() for name, holder in run.state.items()}, "state")

    def stream(self, stream: Stream) -> Any:
        self._streams.append(stream)
        plan, name = self._plan, f"stream-{len(self._streams)}"
        if plan.follow is not None:
            return Replay(plan.follow / name)
        (folder := plan.notes / name).mkdir(exist_ok=True)
        if plan.list_readers:
            return replace(stream, transform=Listing(folder, stream.transform), shuffle_buffer=0)
        transform = Recording(folder, stream.transform) if plan.lead else stream.transform
        return replace(stream, transform=transform, shuffle_buffer=min(stream.shuffle_buffer, _SHUFFLE_BUFFER))

    def draw(self, draw: Draw) -> Draw:
        indices, keys = (np.tile(each[: self._plan.first_rows], self._plan.copies) for each in draw)
        return indices, keys

    def batch(self, parts: Iterable[Any], own_collate_fn: bool) -> None:
        self._snapshot.samples += "".join(digests_of(list(parts), "").values())
        self._snapshot.own_collate_fn |= own_collate_fn

    def microbatches(self, parts: Iterator[Batch]) -> Iterator[Batch]:
        snapshot = self._snapshot
        for part in parts:
            snapshot.drew_outside |= _generator_states() != self._generators
            if self._plan.follow is not None:  # the same samples get the same dropout, wherever they are computed
                seed_host_generators(key := int(part.noise.keys[0]))
                torch.manual_seed(key)
            before = _generator_states()
            yield part
            self._generators = _generator_states()
            snapshot.drew_within |= self._generators != before
            snapshot.passes += 1

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)

    def _watch_update(self, optimizer: Optimizer) -> None:
        self._note_optimizer(optimizer)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                name = self._names.setdefault(parameter, f"of shape {list(parameter.shape)} outside the models")
                if parameter.grad is not None and name not in self._snapshot.gradients:
                    self._snapshot.gradients[name] = fold(parameter.grad.to_dense())
                    self._snapshot.rates[name] = float(group.get("lr", 1))


def _buffers(run: ObservedRun) -> dict[str, Tensor]:
    return {f"the buffer {name}": tensor for tensor, name in _first_names(run, "named_buffers").items()}


def _first_names(run: ObservedRun, listing: str) -> dict[Any, str]:
    """A prepared model is often a part of the run's own, whose names then count."""
    others = [model for model in prepared_models(run.accelerator) if model is not run.model]
    models = [("", run.model), *((f"{type(model).__name__}:", model) for model in others)]
    names: dict[Any, str] = {}
    for index, (prefix, model) in enumerate(models):
        taken = set(names.values())
        for name, member in getattr(model, listing)():
            names.setdefault(member, f"{index}:{prefix}{name}" if prefix + name in taken else prefix + name)
    return names


def _generator_states() -> str:
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return f"{hash(states[0])}{digests_of(states[1:], '')}"
