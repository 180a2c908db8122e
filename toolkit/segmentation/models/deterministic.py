"""Stand-ins for operators within timm's networks whose backward pass has no deterministic CUDA kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class DeterministicResizing(TorchFunctionMode):
    """Within it, bicubic and antialiased resizes to a given size are matrix products.

    Each family of transformers resizes its position table in a method of its own, and all end in `F.interpolate`.
    """

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.interpolate and kwargs.get("size") is not None:
            size, mode, antialias = kwargs["size"], kwargs["mode"], kwargs["antialias"]
            if mode == "bicubic" or antialias:
                sides = (size, size) if isinstance(size, int) else size
                return _resize(args[0], sides, mode=mode, antialias=antialias, align_corners=kwargs["align_corners"])
        return function(*args, **kwargs)


def _resize(maps: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    """A resize is linear and separable, and resizing the identity's columns gives its matrix along one axis."""

    def matrix(before: int, after: int) -> Tensor:
        return F.interpolate(torch.eye(before, device=maps.device)[None, None], (after, before), **options)[0, 0]

    with torch.autocast("cuda" if maps.is_cuda else "cpu", enabled=False):
        rows, columns = matrix(maps.shape[-2], size[0]), matrix(maps.shape[-1], size[1])
        return (rows @ maps.float() @ columns.T).to(maps.dtype)
