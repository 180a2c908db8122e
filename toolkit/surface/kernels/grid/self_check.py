"""The Triton kernels are trusted on a GPU only after they have matched the plain version there."""

import functools
import importlib
import warnings
from types import ModuleType

import torch

from toolkit.surface.kernels.grid import plain
from toolkit.surface.kernels.grid.layout import FEATURES_PER_LEVEL, GridLayout, make_layout


@functools.cache
def triton_works(device: torch.device, smoothstep: bool, deterministic: bool) -> bool:
    """Whether the Triton kernels compile here and match the plain version. Warns if not.

    `deterministic` says which scatter PyTorch's current mode selects, so that each is checked.
    """
    try:
        kernels = importlib.import_module(f"{__package__}.gpu")
        _compare_with_plain(kernels, make_layout(4, 4, 96, 10, smoothstep), device)
    except Exception as error:  # a compiler can fail in any way
        reason = f"{type(error).__name__}: {error}".strip()
        warnings.warn(f"The hash grid uses plain PyTorch, as its Triton kernels failed. {reason}", stacklevel=2)
        return False
    return True


def _compare_with_plain(kernels: ModuleType, layout: GridLayout, device: torch.device, count: int = 333) -> None:
    """Raise an AssertionError unless `kernels` give the plain version's features, Jacobian and table gradient."""
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        points = (torch.rand(count, 3, generator=generator) * 2.2 - 1.1).to(device)
        table = torch.randn(int(layout.offsets[-1]), FEATURES_PER_LEVEL, generator=generator).to(device)
        for jacobian in (False, True):
            expected = plain.encode(points, table.requires_grad_(), layout, layout.levels, jacobian)
            upstream = torch.randn(expected.shape, generator=generator).to(device)
            (expected_gradient,) = torch.autograd.grad(expected, table, upstream)
            out, gradient = torch.zeros_like(upstream), torch.zeros_like(table)
            kernels.gather(points, table.detach(), layout, layout.levels, out)
            kernels.scatter(points, upstream, layout, layout.levels, gradient)
            for ours, theirs in (*zip(out, expected.detach(), strict=True), (gradient, expected_gradient)):
                torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * float(theirs.abs().max()))
