"""The hash grid's kernels as PyTorch operators: Numba on a CPU, Triton on a GPU.

Features and their Jacobian are both linear in the table. Returning them together means that a loss on the
SDF's gradient needs one scatter into the table, and no double backward through the grid.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from toolkit.surface.kernels.ahead import load_kernels
from toolkit.surface.kernels.dispatch import kernel_can_go_back, needs_gradient, plain_gradients
from toolkit.surface.kernels.grid import plain
from toolkit.surface.kernels.grid.layout import FEATURES_PER_LEVEL, make_layout

_in_place: set[Tensor] = set()


def encode(points: Tensor, table: Tensor, active: int, shape: list[int], jacobian: bool) -> Tensor:
    """`plain.encode`, where `shape` holds `make_layout`'s arguments."""
    if torch.compiler.is_compiling() or type(points) is not Tensor or points.is_meta:  # they have no values
        return _features_operator(points, table, active, shape, jacobian)
    return (_Features.apply if needs_gradient(points, table) else _features)(points, table, active, shape, jacobian)


@contextmanager
def adding_in_place(tables: Iterable[Tensor]) -> Iterator[None]:
    """Within it a backward pass adds straight to these tables' existing `.grad`, unseen by autograd."""
    _in_place.update(tables)
    try:
        yield
    finally:
        _in_place.clear()


def _kernels(device: torch.device) -> ModuleType:
    return load_kernels("grid.gpu" if device.type == "cuda" else "grid.cpu")


def _features(points: Tensor, table: Tensor, active: int, shape: list[int], jacobian: bool) -> Tensor:
    layout = make_layout(*shape)
    out = table.new_empty(4 if jacobian else 1, layout.levels * FEATURES_PER_LEVEL, points.shape[0])
    if active < layout.levels:
        out[:, active * FEATURES_PER_LEVEL :] = 0
    _kernels(table.device).gather(points, table.contiguous(), layout, active, out)
    return out


def _add_gradient(points: Tensor, upstream: Tensor, active: int, shape: list[int], gradient: Tensor) -> Tensor:
    scatter = _kernels(gradient.device).scatter
    scatter(points, upstream.contiguous(), make_layout(*shape), active, gradient)
    return gradient


def _gradient(points: Tensor, upstream: Tensor, active: int, shape: list[int]) -> Tensor:
    gradient = upstream.new_zeros(int(make_layout(*shape).offsets[-1]), FEATURES_PER_LEVEL)
    return _add_gradient(points, upstream, active, shape, gradient)


_features_operator = torch.library.custom_op("plainloop::grid_features", _features, mutates_args=())
_gradient_operator = torch.library.custom_op("plainloop::grid_gradient", _gradient, mutates_args=())


@_features_operator.register_fake
def _fake_features(points: Tensor, table: Tensor, active: int, shape: list[int], jacobian: bool) -> Tensor:
    return table.new_empty(4 if jacobian else 1, shape[0] * FEATURES_PER_LEVEL, points.shape[0])


@_gradient_operator.register_fake
def _fake_gradient(points: Tensor, upstream: Tensor, active: int, shape: list[int]) -> Tensor:
    return upstream.new_empty(int(make_layout(*shape).offsets[-1]), FEATURES_PER_LEVEL)


def _remember(ctx: Any, inputs: tuple, output: Tensor | None = None) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.active, ctx.shape, ctx.jacobian = inputs[2:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    (points, table), active, shape = ctx.saved_tensors, ctx.active, ctx.shape
    body = functools.partial(plain.encode, layout=make_layout(*shape), active_levels=active, jacobian=ctx.jacobian)
    if not kernel_can_go_back([upstream]):
        return *plain_gradients(body, [points, table], [upstream]), None, None, None
    by_points = by_table = None
    if ctx.needs_input_grad[0] and ctx.jacobian:  # no kernel gives the Jacobian's own derivatives
        by_points, _ = plain_gradients(body, [points.detach().requires_grad_(), table.detach()], [upstream])
    elif ctx.needs_input_grad[0]:
        by_points = (_features_operator(points, table, active, shape, True)[1:] * upstream).sum(1).T
    if ctx.needs_input_grad[1] and table in _in_place and table.grad is not None:
        _add_gradient(points, upstream, active, shape, table.grad)
    elif ctx.needs_input_grad[1]:
        by_table = _gradient_operator(points, upstream, active, shape)
    return by_points, by_table, None, None, None


_features_operator.register_autograd(_backward, setup_context=_remember)


class _Features(torch.autograd.Function):
    """`_features_operator` for eager code, where it costs less to call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _remember(ctx, inputs)
        return _features(*inputs)

    backward = staticmethod(_backward)
