"""Replacing a chain of small PyTorch operations by one Numba kernel, in eager code on a CPU.

Everywhere else the plain version runs, which `torch.compile` can fuse itself.
"""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.surface.kernels.threads import usable_in_this_process

Function = TypeVar("Function", bound=Callable[..., Any])
Shape = tuple[int, ...]
_enabled = True


@contextmanager
def plain_versions() -> Iterator[None]:
    """Within it nothing is fused but the hash grid, which has a setting of its own."""
    global _enabled
    before, _enabled = _enabled, False
    try:
        yield
    finally:
        _enabled = before


def can_fuse(*tensors: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    if torch.compiler.is_compiling() or not _enabled:
        return False
    return all(type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == dtype for x in tensors) and (
        usable_in_this_process()
    )


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def is_small(inputs: int, outputs: int) -> bool:
    """Whether to run a layer by tiles. A larger one's time goes into its products, for which BLAS starts threads."""
    return (inputs + 1) * (outputs + 1) <= 4096


@functools.cache
def step_kernels(name: str) -> ModuleType:
    """A module of `step/`. Numba is slow to import, so it is loaded with the first kernel that runs."""
    return importlib.import_module(f"{__package__}.step.{name}")


def as_array(tensor: Tensor) -> np.ndarray:
    """Contiguous, so that Numba compiles each kernel once."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def fused(kernel: str, signature: str, gradients: int = 0) -> Callable[[Function], Function]:
    """Run the `kernel`, as "module.function" in `step/`, in place of the decorated function wherever it fits.

    `signature` gives the last axes of each argument and result, as in "s, s c -> c". All share the axes before those,
    which the kernel sees as one. "." has no axis of its own, "*" is all axes as one, "?" marks booleans and "-" is a
    number. Arguments of any other shape or type go to the plain version.

    The kernel takes the arguments, and arrays for the results. If the first few arguments have `gradients`, it also
    takes arrays for those and a flag `backward`. With that, the results' arrays hold their upstream gradients.
    """

    def decorate(plain: Function) -> Function:
        operator = _Operator(plain, kernel, signature, gradients)

        @functools.wraps(plain)
        def choose(*arguments: Any, **named: Any) -> Any:
            return plain(*arguments, **named) if torch.compiler.is_compiling() else operator(arguments, named)

        return cast(Function, choose)

    return decorate


class _Operator:
    def __init__(self, plain: Callable[..., Any], kernel: str, signature: str, gradients: int) -> None:
        self.plain, self.gradients, self._kernel = plain, gradients, kernel.split(".")
        self._inputs, self._outputs = (tuple(map(str.strip, side.split(","))) for side in signature.split("->"))

    def __call__(self, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
        if named or len(arguments) != len(self._inputs):
            bound = inspect.signature(self.plain).bind(*arguments, **named)
            bound.apply_defaults()
            arguments = bound.args
        kinds = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x is None for x in arguments)
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        layout = _layout(self._inputs, self._outputs, kinds) if _enabled else None
        if layout is None or not all(can_fuse(x, dtype=x.dtype) for x in tensors):
            return self.plain(*arguments)
        if needs_gradient(*tensors[self.gradients :]):
            return self.plain(*arguments)
        if needs_gradient(*tensors):
            results = _Differentiable.apply(self, layout, *arguments)
        else:
            results = self.forward(layout, self.arrays(layout, arguments))
        return results[0] if len(results) == 1 else results

    def arrays(self, layout: "_Layout", arguments: Sequence[Any]) -> list[Any]:
        return [
            as_array(x).reshape(shape) if shape else float(x.numpy(force=True) if isinstance(x, Tensor) else x)
            for x, shape in zip(arguments, layout[0], strict=True)
        ]

    def forward(self, layout: "_Layout", arrays: list[Any]) -> tuple[Tensor, ...]:
        results = [np.empty(shape, dtype) for shape, _, dtype in layout[1]]
        flat = [result.reshape(shape) for result, (_, shape, _) in zip(results, layout[1], strict=True)]
        unused = [*arrays[: self.gradients], False] if self.gradients else []
        self._run(*arrays, *flat, *unused)
        return tuple(map(torch.from_numpy, results))

    def backward(self, layout: "_Layout", arrays: list[Any], upstream: Sequence[Tensor]) -> list[np.ndarray]:
        flat = [as_array(each).reshape(shape) for each, (_, shape, _) in zip(upstream, layout[1], strict=True)]
        gradients = [np.empty_like(array) for array in arrays[: self.gradients]]
        self._run(*arrays, *flat, *gradients, True)
        return gradients

    def _run(self, *arguments: Any) -> None:
        module, name = self._kernel
        getattr(step_kernels(module), name)(*arguments)


# The arguments' shapes for the kernel; and for each result its shape, its shape for the kernel, and its type.
_Layout = tuple[list[Shape], list[tuple[Shape, Shape, type]]]


@functools.lru_cache(512)
def _layout(inputs: tuple[str, ...], outputs: tuple[str, ...], kinds: tuple[Any, ...]) -> _Layout | None:
    """None unless the arguments fit. A kind is a tensor's shape and type, or else whether the argument is None."""
    sizes: dict[str, Any] = {}
    shapes: list[Shape] = []
    for axes, kind in zip(inputs, kinds, strict=True):
        if isinstance(kind, bool) or axes == "-":
            if axes != "-" or kind is True or (kind and len(kind[0])):
                return None
            shapes.append(())
            continue
        names, (shape, dtype) = axes.strip(".?*").split(), kind
        split = len(shape) - len(names)
        if split < 0 or 0 in shape or dtype != (torch.bool if "?" in axes else torch.float32):
            return None
        for name, size in zip(["first", *names], [shape[:split], *shape[split:]], strict=True):
            if size != (int(name) if name.isdigit() else sizes.setdefault(name, size)):
                return None
        shapes.append((math.prod(shape[:split]), *shape[split:]))
    first, results = () if "*" in inputs else sizes["first"], []
    for axes in outputs:
        names = axes.strip(".?").split()
        own = [sum(int(part) if part.isdigit() else sizes[part] for part in name.split("+")) for name in names]
        results.append(((*first, *own), (math.prod(first), *own), np.bool_ if "?" in axes else np.float32))
    return shapes, results


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: _Operator, layout: _Layout, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in arguments))
        ctx.operator, ctx.layout, ctx.arrays = operator, layout, operator.arrays(layout, arguments)
        return operator.forward(layout, ctx.arrays)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        operator, saved = ctx.operator, ctx.saved_tensors  # which raises if one has been changed in place since
        wanted = [index for index in range(operator.gradients) if ctx.needs_input_grad[2 + index]]
        if torch.is_grad_enabled():  # a gradient that is to be differentiated again
            arguments = [number if x is None else x.view_as(x) for x, number in zip(saved, ctx.arrays, strict=True)]
            inputs = [arguments[index] for index in wanted]
            found = torch.autograd.grad(operator.plain(*arguments), inputs, upstream, create_graph=True)
        else:
            arrays = operator.backward(ctx.layout, ctx.arrays, upstream)
            found = tuple(torch.from_numpy(arrays[index].reshape(saved[index].shape)) for index in wanted)
        gradients: list[Tensor | None] = [None] * (2 + len(saved))
        for index, gradient in zip(wanted, found, strict=True):
            gradients[2 + index] = gradient
        return tuple(gradients)
