"""Telling tensors apart by content. `requires_grad` and version counters miss an EMA and an edit through `.data`."""

import hashlib
from collections.abc import Hashable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")


def digest(tensor: Tensor) -> str:
    """Equal for the same type, shape and bits, on any device."""
    on_host = tensor.detach().cpu().resolve_conj().contiguous()
    hashed = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if on_host.numel():
        hashed.update(on_host.as_strided((on_host.numel(),), (1,)).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:32]


def digests(tensors: Mapping[Key, Tensor]) -> dict[Key, str]:
    """Memory that has several names is read once. The weights of a lazy module that has not run yet are passed over."""
    places = {key: memory_of(tensor) for key, tensor in tensors.items() if not torch.nn.parameter.is_lazy(tensor)}
    distinct = {place: tensors[key] for key, place in places.items()}
    found = {place: digest(tensor) for place, tensor in distinct.items()}
    return {key: found[place] for key, place in places.items()}


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for tied weights, as long as both are alive."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
