"""An export without the frozen weights, which `build_model` must then supply. Their digests show whether it did."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from toolkit.training.checkpoints.digests import digest, digests

LeftOut = Mapping[str, Mapping[str, str]]
"""The `dtype` and the `digest` of each tensor, by name."""

# A notebook may enter its run again, with a module that has trained since.
_as_built: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()


def remember_as_built(export: nn.Module) -> None:
    """Call it before anything is loaded into the module: `build_model` would not bring that back."""
    if export not in _as_built:
        _as_built[export] = digests(export.state_dict())


def split_frozen(export: nn.Module, model: nn.Module) -> tuple[dict[str, Tensor], LeftOut]:
    """The tensors that are trainable or have changed since they were built, and a record of the others."""
    tensors, built = export.state_dict(), _as_built[export]
    # No weight of an EMA requires a gradient, so its source is asked too.
    named = (pair for module in (export, model) for pair in module.named_parameters(remove_duplicate=False))
    trainable = {name for name, parameter in named if parameter.requires_grad}
    now = digests({name: tensor for name, tensor in tensors.items() if name not in trainable})
    left_out = {
        name: {"dtype": str(tensors[name].dtype).removeprefix("torch."), "digest": found}
        for name, found in now.items()
        if found == built.get(name)
    }
    return {name: tensor for name, tensor in tensors.items() if name not in left_out}, left_out


def is_rebuilt(tensor: Tensor, record: Mapping[str, str]) -> bool:
    """A recipe may cast its model after `build_model`, as an EMA does, so the comparison is in the saved type."""
    dtype = getattr(torch, record["dtype"], None)
    return isinstance(dtype, torch.dtype) and digest(tensor.to(dtype)) == record["digest"]
