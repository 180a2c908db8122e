"""The hash grid's fused kernels as PyTorch operators: Numba on a CPU, Triton on a GPU.

Features and their Jacobian are both linear in the table. Returning them together means that a loss on the
SDF's gradient needs one scatter into the table, and no double backward through the grid.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from toolkit.surface.kernels.fusing import needs_gradient
from toolkit.surface.kernels.grid.layout import FEATURES_PER_LEVEL, make_layout


def encode(points: Tensor, table: Tensor, active: int, shape: list[int], jacobian: bool, in_place: bool) -> Tensor:
    """Like `plain.encode`, but with no gradient for the points. `shape` holds `make_layout`'s arguments.

    With `in_place`, the backward pass may add straight to an existing `table.grad`, and so pass over no other row.
    """
    if torch.compiler.is_compiling() or type(points) is not Tensor or points.is_meta:  # tensors without values
        return _features_operator(points, table, active, shape, jacobian)
    if not needs_gradient(table):
        return _features(points, table, active, shape, jacobian)
    return _Encode.apply(points, table, active, shape, jacobian, in_place)


@functools.cache
def _kernels(device: torch.device) -> ModuleType:
    return importlib.import_module(f"{__package__}.{'gpu' if device.type == 'cuda' else 'cpu'}")


def _features(points: Tensor, table: Tensor, active: int, shape: list[int], jacobian: bool) -> Tensor:
    layout = make_layout(*shape)
    out = table.new_empty(4 if jacobian else 1, layout.levels * FEATURES_PER_LEVEL, points.shape[0])
    if active < layout.levels:
        out[:, active * FEATURES_PER_LEVEL :] = 0
    _kernels(table.device).gather(points.contiguous(), table.contiguous(), layout, active, out)
    return out


def _add_gradient(points: Tensor, upstream: Tensor, active: int, shape: list[int], gradient: Tensor) -> Tensor:
    scatter = _kernels(gradient.device).scatter
    scatter(points.contiguous(), upstream.contiguous(), make_layout(*shape), active, gradient)
    return gradient


def _gradient(points: Tensor, upstream: Tensor, active: int, shape: list[int]) -> Tensor:
    gradient = upstream.new_zeros(int(make_layout(*shape).offsets[-1]), FEATURES_PER_LEVEL)
    return _add_gradient(points, upstream, active, shape, gradient)


class _Encode(torch.autograd.Function):
    """The eager path. An operator costs more per call, and may not write to `table.grad`."""

    @staticmethod
    def forward(
        ctx: Any, points: Tensor, table: Tensor, active: int, shape: list[int], jacobian: bool, in_place: bool
    ) -> Tensor:
        ctx.save_for_backward(points)
        ctx.active, ctx.shape, ctx.accumulator = active, shape, table if in_place else None
        return _features(points, table, active, shape, jacobian)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (points,), active = ctx.saved_tensors, ctx.active
        if ctx.accumulator is None or ctx.accumulator.grad is None:
            return None, _gradient(points, upstream, active, ctx.shape), None, None, None, None
        _add_gradient(points, upstream, active, ctx.shape, ctx.accumulator.grad)
        return (None,) * 6


_features_operator = torch.library.custom_op("plainloop::grid_features", _features, mutates_args=())
_gradient_operator = torch.library.custom_op("plainloop::grid_gradient", _gradient, mutates_args=())


@_features_operator.register_fake
def _fake_features(points: Tensor, table: Tensor, active: int, shape: list[int], jacobian: bool) -> Tensor:
    return table.new_empty(4 if jacobian else 1, shape[0] * FEATURES_PER_LEVEL, points.shape[0])


@_gradient_operator.register_fake
def _fake_gradient(points: Tensor, upstream: Tensor, active: int, shape: list[int]) -> Tensor:
    return upstream.new_empty(int(make_layout(*shape).offsets[-1]), FEATURES_PER_LEVEL)


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    points, _, ctx.active, ctx.shape, _ = inputs
    ctx.save_for_backward(points)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return None, _gradient_operator(*ctx.saved_tensors, upstream, ctx.active, ctx.shape), None, None, None


_features_operator.register_autograd(_backward, setup_context=_remember)
