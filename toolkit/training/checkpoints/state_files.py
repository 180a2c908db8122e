"""Nested state as safetensors plus JSON, so that loading it cannot run code."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from toolkit.training.checkpoints.tensor_index import read_part


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # safetensors refuses tensors that share storage, such as tied weights, so each gets its own copy.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    path.touch()
    usual_mode = path.stat().st_mode
    safetensors.torch.save_file(copies, path, metadata)
    path.chmod(usual_mode)  # safetensors makes its files private, whatever the umask


def encode_state(state: Mapping[str, Any]) -> tuple[str, dict[str, Tensor]]:
    """JSON that refers to the tensors by name, and those tensors."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            while name in tensors:  # the keys 1 and "1" spell the same path, and so do "a/b" and "b" within "a"
                name += "'"
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, Mapping):  # as pairs, because JSON would turn integer keys into text
            pairs = [[_plain(key), encode(item, f"{name}/{key}")] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [encode(item, f"{name}/{index}") for index, item in enumerate(value)]}
        if isinstance(value, bool | int | float | str | np.number | np.bool_ | None):
            return _plain(value)
        raise TypeError(f"{name} is a {type(value).__name__}; state holds tensors, numbers, text and containers")

    return json.dumps(encode(state, "state")), tensors


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def save_state(folder: Path, state: Mapping[str, Any]) -> None:
    text, tensors = encode_state(state)
    (folder / "state.json").write_text(text)
    save_tensors(folder / "state.safetensors", tensors)


def load_state(folder: Path) -> dict[str, Any]:
    tensors = read_part(folder, "state")

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensors[name]
            case {"dict": pairs}:
                return {key: decode(item) for key, item in pairs}
            case {"counter": pairs}:
                return Counter({key: decode(item) for key, item in pairs})
            case {"list": items}:
                return list(map(decode, items))
            case {"tuple": items}:
                return tuple(map(decode, items))
        return value

    return decode(json.loads((folder / "state.json").read_text()))
