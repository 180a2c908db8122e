"""Arrays on disk, each named by a fingerprint of all that it was made from."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from toolkit.common.errors import InputError
from toolkit.common.files import sync
from toolkit.images.generated import user_cache
from toolkit.video.settings import DataSettings

_VERSION = 1  # raise it when the same inputs come to give other arrays


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def weights_fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode())
        tensor = tensor + 0  # averaging frozen weights turns -0.0 into 0.0
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:24]


def cache_path(settings: DataSettings, *parts: Any) -> Path:
    name = fingerprint(_VERSION, *parts)
    return (settings.cache_dir or user_cache() / "video") / name[:2] / f"{name}.npy"


def cached_length(path: Path) -> int | None:
    """The array's first dimension, unless the file is absent or cut short."""
    try:
        return len(np.load(path, mmap_mode="r"))
    except (OSError, ValueError, EOFError):
        return None


@contextmanager
def filling(path: Path) -> Iterator[Path]:
    """A temporary path that then replaces `path`. Several processes may fill one entry at once."""
    partial = path.with_name(f".{uuid.uuid4().hex}.npy")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        sync(partial)
        partial.replace(path)
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot write to {path.parents[1]}: {cause}. Set data.cache_dir to another place.") from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()
