"""One pass over a data set, shared among the processes, in which each sample counts once."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.common.private_names import state_reductions
from toolkit.common.sharing import gather_parts
from toolkit.training.settings import RecipeConfig
from toolkit.training.step.loading.batches import Batch
from toolkit.training.step.loading.single_pass import single_pass
from toolkit.training.step.loading.workers import Collate

_MAX_VALUES = 10_000  # of one metric


@torch.no_grad()
def validate(
    model: nn.Module,
    dataset: Any,
    score: Callable[[Any, Batch], Mapping[str, Any]],
    accelerator: Accelerator,
    cfg: RecipeConfig,
    *,
    metrics: Mapping[str, nn.Module] | None = None,
    collate_fn: Collate | None = None,
    batch_size: int | None = None,
) -> dict[str, float]:
    """The scores of `model` in eval mode over all of `dataset`, for `run.report`. Call it on all processes.

    Args:
        dataset: Whatever a `StepLoader` takes. A stream must end.
        score: Takes the model and a batch, and returns named tensors with a value for each sample, token or box. Each
            name's result is the mean of all its values. A single number counts as the mean of the batch's samples.
            Under a name of `metrics` it returns the tuple of arguments for that metric's `update`.
        metrics: torchmetrics objects. They stay as they are, as copies do the counting.
        batch_size: Samples in one forward pass; by default as many as in training.
    """
    size = batch_size or min(cfg.microbatch_size or cfg.batch_size, -(-cfg.batch_size // accelerator.num_processes))
    # DDP's forward waits for the others, and they may have no batch left. Keeping the compiled wrapper would alter it.
    model = accelerator.unwrap_model(model, keep_torch_compile=False)
    counters = {name: _fresh_copy(metric, accelerator.device) for name, metric in (metrics or {}).items()}
    sums, counts, samples = defaultdict(list), defaultdict[str, int](int), 0
    with _in_eval_mode(model), closing(single_pass(dataset, size, collate_fn, accelerator, cfg.run)) as batches:
        for batch in batches:
            samples += (rows := len(batch.noise.keys))
            for name, values in _checked(score(model, batch), counters).items():
                if name in counters:
                    counters[name].update(*values if isinstance(values, tuple) else [values])
                    continue
                values = torch.as_tensor(values).float()
                sums[name].append(values.sum() if values.ndim else values * rows)
                counts[name] += values.numel() if values.ndim else rows
    totals = {name: (torch.stack(each).cpu().double().sum().item(), counts[name]) for name, each in sums.items()}
    own = accelerator.process_index, totals, _states(counters) if accelerator.num_processes > 1 else []
    if not (everyones := gather_parts(accelerator, [own] if samples else [])):
        raise InputError("The validation data is empty. Check the setting that names it.")
    ranks, all_totals, all_states = zip(*everyones, strict=True)
    results = _means(all_totals)
    if counters:
        computes = accelerator.process_index == ranks[0]
        if computes and len(ranks) > 1:
            _merge(counters, all_states, accelerator.device)
        found = [pair for name, each in counters.items() if computes for pair in _numbers(name, each.compute())]
        results |= dict(gather_parts(accelerator, found))
    return results


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():  # parents come first; some adapters unmerge their weights in `train`
            if module.training != mode:
                module.train(mode)


def _checked(scores: Any, counters: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(scores, Mapping):
        raise InputError(
            f"score returned a {type(scores).__name__}. Return named values, as in {{'val_loss': losses}}."
        )
    if missing := counters.keys() - scores.keys():
        raise InputError(f"score returned nothing for the metric {min(missing)}. Add its (predictions, targets).")
    if stray := [name for name, values in scores.items() if isinstance(values, tuple) and name not in counters]:
        raise InputError(f"score returned a tuple as {stray[0]}, which is not in metrics. Return a tensor, or add it.")
    return scores


def _means(all_totals: tuple[dict[str, tuple[float, int]], ...]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(itertools.chain(*all_totals)):
        total, count = map(sum, zip(*(totals[name] for totals in all_totals if name in totals), strict=True))
        means[name] = total / count if count else float("nan")
    return means


def _fresh_copy(metric: Any, device: torch.device) -> Any:
    """Its own all-gather would hang where the processes have unequal numbers of batches, and cannot be stopped."""
    metric = copy.deepcopy(metric).to(device)
    metric.reset()
    for part in _parts({"": metric}):
        part.distributed_available_fn = lambda: False
    return metric


def _parts(counters: Mapping[str, nn.Module]) -> list[Any]:
    """A collection or a wrapper holds further metrics."""
    return [part for metric in counters.values() for part in metric.modules() if hasattr(part, "add_state")]


def _states(counters: Mapping[str, nn.Module]) -> list[dict[str, Any]]:
    return [_moved(part.metric_state, "cpu") for part in _parts(counters)]


def _merge(counters: Mapping[str, nn.Module], all_states: tuple[Any, ...], device: torch.device) -> None:
    for part, *states in zip(_parts(counters), *all_states, strict=True):
        states = [_moved(state, device) for state in states]
        for name, reduction in state_reductions(part).items():
            values = [state[name] for state in states]
            if isinstance(values[0], list):
                setattr(part, name, list(itertools.chain(*values)))
            else:
                setattr(part, name, reduction(torch.stack(values)) if reduction else torch.stack(values))


def _moved(state: Mapping[str, Any], device: torch.device | str) -> dict[str, Any]:
    def move(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    return {name: list(map(move, value)) if isinstance(value, list) else move(value) for name, value in state.items()}


def _numbers(name: str, result: Any) -> Iterator[tuple[str, float]]:
    """A result for each class becomes name_0, name_1 and so on, and a collection's name_key."""
    if isinstance(result, Tensor) and result.numel() > _MAX_VALUES:
        raise InputError(f"The metric {name} gives {result.numel():,} values, over {_MAX_VALUES:,}. Average them.")
    if isinstance(result, Tensor):
        result = result.tolist()
    if isinstance(result, Mapping | list | tuple):
        for key, value in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _numbers(f"{name}_{key}", value)
    else:
        yield name, float(result)
