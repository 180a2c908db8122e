"""Random numbers as functions of (seed, step, sample), so that there is no generator state to save."""

import hashlib
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from toolkit.common.private_names import constant_when_compiled

# SplitMix64's constants, as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


@constant_when_compiled
def derive_seed(*parts: int | str) -> int:
    """A 63-bit hash. Adding the parts would make seed 0 at epoch 1 repeat seed 1 at epoch 0."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seed_host_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_step(seed: int, step: int, rank: int, device: torch.device) -> None:
    """Dropout and the like then depend on the step, not on what ran before it."""
    seed_host_generators(derived := derive_seed(seed, "step", step, rank))
    if device.type == "cuda":
        torch.cuda.manual_seed(derived)


@contextmanager
def host_generators_preserved() -> Iterator[None]:
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@dataclass(frozen=True)
class Noise:
    """Random numbers with one row per sample, whichever process or microbatch holds the sample.

    A `torch.Generator` yields one stream, so it would take a Python loop per sample or a draw for the whole
    global batch. This hashes (key, name, position) on the keys' device. A name always gives the same numbers.
    """

    keys: Tensor  # (B,), int64

    def __getitem__(self, rows: slice) -> "Noise":
        return Noise(self.keys[rows])

    def rand(self, name: str, *shape: int) -> Tensor:
        """Uniform on (0, 1), of shape (B, *shape)."""
        positions = torch.arange(1, math.prod(shape) + 1, device=self.keys.device)
        # Without the ^ 0, torch.compile folds the product into an index expression, which does not wrap around.
        bits = (self.keys ^ derive_seed(name))[:, None] + (positions ^ 0) * _INCREMENT
        for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
            bits ^= (bits >> shift) & ((1 << (64 - shift)) - 1)  # the mask undoes the sign extension
            bits *= multiplier
        # 23 bits and a half step are exact in float32, and keep clear of both 0 and 1.
        return ((bits >> 41).float() + (2**22 + 0.5)).mul_(2**-23).view(len(self.keys), *shape)

    def randn(self, name: str, *shape: int) -> Tensor:
        """Standard normal, of shape (B, *shape)."""
        return math.sqrt(2) * torch.erfinv(2 * self.rand(name, *shape) - 1)
