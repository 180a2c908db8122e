"""Every use of another library's private names, so that an upgrade which drops one fails here and in one test file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.parametrizations import _WeightNorm
from torch.optim import Optimizer
from torch.utils.data._utils import worker as loader_worker

Function = TypeVar("Function", bound=Callable[..., Any])

BatchNormBase, NormBase = _BatchNorm, _NormBase  # the second also covers InstanceNorm

# One kernel for a list of tensors.
foreach_add_, foreach_sub_, foreach_mul_ = torch._foreach_add_, torch._foreach_sub_, torch._foreach_mul_
foreach_sub, foreach_mul = torch._foreach_sub, torch._foreach_mul
foreach_copy_, foreach_norm = torch._foreach_copy_, torch._foreach_norm

TORCH_LIBRARY = torch._C.__file__
"""The shared object through which PyTorch's own OpenMP runtime is found."""

INNER_SCHEDULERS = "_schedulers"
"""The attribute in which `SequentialLR` and `ChainedScheduler` hold their parts."""


def reset_accelerate_state(keep_process_group: bool) -> None:
    AcceleratorState._reset_state(reset_partial_state=not keep_process_group)
    GradientState._reset_state()


def prepared_models(accelerator: Accelerator) -> list[nn.Module]:
    """Without their DDP and torch.compile wrappers."""
    return [accelerator.unwrap_model(model, keep_torch_compile=False) for model in accelerator._models]


def prepared_optimizers(accelerator: Accelerator) -> list[Any]:
    return accelerator._optimizers


def prepared_schedulers(accelerator: Accelerator) -> list[Any]:
    return accelerator._schedulers


def has_scheduler(optimizer: Optimizer) -> bool:
    """Whether a torch scheduler was built on it. `ReduceLROnPlateau` leaves no such trace."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keeps its scheduler from warning that it steps before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def set_last_lr(scheduler: Any, rates: list[float]) -> None:
    scheduler._last_lr = rates


def shut_down_workers(data_loader_iterator: Any) -> None:
    data_loader_iterator._shutdown_workers()


@contextmanager
def outside_of_workers() -> Iterator[None]:
    """`get_worker_info` returns None within, so a data set that would split itself among workers gives all it has."""
    info, loader_worker._worker_info = loader_worker._worker_info, None
    try:
        yield
    finally:
        loader_worker._worker_info = info


def describe_streaming_dataset(dataset: Any) -> tuple[bool, bool, bool]:
    """Whether one of `datasets` is split by node, has a shuffle buffer, and is as `load_dataset` gave it."""
    stages = [type(stage).__name__ for stage in _stages_of(dataset)]
    as_loaded = stages in (["ExamplesIterable"], ["ArrowExamplesIterable"]) and dataset._formatting is None
    return dataset._distributed is not None, "BufferShuffledExamplesIterable" in stages, as_loaded


def files_of_streaming_dataset(dataset: Any) -> list[str]:
    """As far as its readers' arguments name them."""
    arguments = [getattr(stage, "kwargs", {}) for stage in _stages_of(dataset)]
    lists = [each[key] for each in arguments for key in ("tar_paths", "files", "base_files") if key in each]
    return [file for files in lists for file in files if isinstance(file, str)]


def _stages_of(dataset: Any) -> list[Any]:
    stages = [dataset._ex_iterable]
    for stage in stages:
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return stages


def state_reductions(metric: Any) -> dict[str, Callable[[Tensor], Tensor] | None]:
    """How a torchmetrics object joins the stacked values of each of its states."""
    return metric._reductions


def exclude_from_ddp(model: nn.Module, parameter_names: list[str]) -> None:
    """Call it before the model is wrapped. DDP then neither broadcasts these nor all-reduces their gradients."""
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, parameter_names)


def add_prefix_and_positions(timm_vit: Any, patch_tokens: Tensor) -> Tensor:
    return timm_vit._pos_embed(patch_tokens)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def run_eagerly_what_does_not_compile() -> None:
    """From now on the compiler logs a warning for such a function, in place of raising."""
    torch._dynamo.config.suppress_errors = True


def mark_as_base_init(init: Callable[..., None]) -> None:
    """Keeps pydantic from calling a model's own `__init__` when it validates that model as a field of another."""
    init.__pydantic_base_init__ = True  # type: ignore[attr-defined]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def linear_parameters(layer: nn.Module) -> tuple[Tensor | None, Tensor, Tensor] | None:
    """The lengths and directions of a layer's weight norm, or None and its weight; then its bias.

    None for anything but a linear layer with a bias, no hook and no other parametrization.
    """
    own: Any = layer._parameters
    if has_hooks(layer) or own.get("bias") is None:
        return None
    if type(layer) is nn.Linear:
        return (None, own["weight"], own["bias"]) if "weight" in own else None
    if type(layer).__base__ is not nn.Linear or "parametrizations" not in layer._modules:
        return None
    weight = layer._modules["parametrizations"]._modules.get("weight")  # type: ignore[union-attr]
    if weight is None or [(type(each), vars(each).get("dim")) for each in weight._modules.values()] != [
        (_WeightNorm, 0)
    ]:
        return None
    return weight._parameters["original0"], weight._parameters["original1"], own["bias"]  # type: ignore[return-value]


def transforms_are_active() -> bool:
    """Those of `torch.func`, or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_storage(tensor: Tensor) -> bool:
    """A gradient that is batched for a vectorised Jacobian has none."""
    return torch._C._has_storage(tensor)
