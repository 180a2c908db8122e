"""Whether a Numba kernel can stand in for plain PyTorch, which it does only in eager code on a CPU.

A function that has a kernel says so in its body, in a branch on `kernel_fits`. Delete that branch to run the rest.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.common.numba_threads import usable_in_this_process
from toolkit.common.private_names import has_storage, linear_parameters, transforms_are_active
from toolkit.surface.kernels.ahead import load_kernels

_ORDINARY = Tensor, nn.Parameter  # unlike a fake tensor, say
_enabled = True
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@contextmanager
def plain_versions() -> Iterator[None]:
    """Within it plain PyTorch runs in place of a step's kernels. The hash grid and `LazyAdamW` keep theirs."""
    global _enabled
    before, _enabled = _enabled, False
    try:
        yield
    finally:
        _enabled = before


def kernel_fits(*tensors: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    if torch.compiler.is_compiling() or not _enabled or transforms_are_active():
        return False
    for tensor in tensors:
        if type(tensor) not in _ORDINARY or not tensor.is_cpu or tensor.dtype != dtype:
            return False
    return usable_in_this_process()


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def warn_of_slow_path(module: nn.Module, cause: str) -> None:
    """Once for each module that a change has taken off its kernel."""
    if module not in _warned:
        _warned.add(module)
        warnings.warn(f"{type(module).__name__} runs as plain PyTorch, which is slower, as {cause}.", stacklevel=2)


def tiled_parameters(
    module: nn.Module, layers: Sequence[nn.Module], sizes: Sequence[tuple[int, int]]
) -> list[Tensor | None] | None:
    """The `linear_parameters` of a module's `layers`. None, with a warning, unless they are as they were built."""
    if len(layers) != len(sizes):
        warn_of_slow_path(module, "its number of layers has changed")
        return None
    found: list[Tensor | None] = []
    for layer, size in zip(layers, sizes, strict=True):
        own = linear_parameters(layer)
        if own is None or own[1].shape != size or own[1].dtype != torch.float32:
            name = next(name for name, part in module.named_modules() if part is layer)
            warn_of_slow_path(module, f"its layer {name} has a hook, or another type, size or parametrization")
            return None
        found += own
    return found


def is_small(inputs: int, outputs: int) -> bool:
    """Whether to run a layer by tiles. A larger one's time goes into its products, for which BLAS starts threads."""
    return (inputs + 1) * (outputs + 1) <= 4096


def kernel_can_go_back(upstream: Sequence[Tensor | None]) -> bool:
    """In a backward pass: not if the gradient is to be differentiated again, or is one of a batch."""
    return not torch.is_grad_enabled() and all(each is None or has_storage(each) for each in upstream)


def plain_gradients(
    plain: Callable[..., Any], inputs: Sequence[Any], upstream: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A backward pass through `plain(*inputs)`: the source of every derivative that a kernel does not give."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), plain_versions():
        aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in inputs]  # one input may depend on another
        results = plain(*aliases)
    pairs = zip([results] if isinstance(results, Tensor) else results, upstream, strict=False)
    given = {y: by_y.reshape(y.shape) for y, by_y in pairs if by_y is not None and y.requires_grad}
    sources = [x if given and isinstance(x, Tensor) and x.requires_grad else None for x in aliases]
    if not (wanted := [x for x in sources if x is not None]):
        return sources
    found = iter(torch.autograd.grad(list(given), wanted, list(given.values()), create_graph=again, allow_unused=True))
    return [None if x is None else next(found) for x in sources]


def with_parameters(body: Callable[..., Any], layers: Sequence[nn.Module]) -> Callable[..., Any]:
    """`body`, with the `tiled_parameters` of the `layers` that it calls as further arguments.

    By the backward pass the layers may hold others, as they do after a `functional_call`.
    """

    def call(*arguments: Any) -> Any:
        holder = nn.ModuleList(layers)
        holder.forward = body  # type: ignore[method-assign]
        names: dict[Tensor, str] = {parameter: name for name, parameter in holder.named_parameters()}
        own = [each for layer in layers for each in linear_parameters(layer) or ()]
        given = {names[old]: new for old, new in zip(own, arguments[-len(own) :], strict=True) if old is not None}
        return torch.func.functional_call(holder, given, arguments[: -len(own)])

    return call


def step_kernels(name: str) -> ModuleType:
    return load_kernels(f"step.{name}")


def as_array(tensor: Tensor) -> np.ndarray:
    """Contiguous, so that Numba compiles each kernel once."""
    return np.ascontiguousarray(tensor.numpy(force=True))
