"""AdamW for the rows of a hash table that have a gradient."""

import math
from typing import Any

import numpy as np
from numba import float32, uint32
from torch import Tensor

from toolkit.common.numba_cache import cached_njit, helper
from toolkit.common.numba_parallel import in_parallel
from toolkit.common.numba_threads import match_torch_threads

_CHUNK = 4096  # rows


def update_rows(
    table: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> None:
    """All are (rows, 2). The gradient is zero afterwards."""
    match_torch_threads()
    root = math.sqrt(1 - beta2**step)
    factors = np.array([1 - beta1, 1 - beta2, 1 - lr * decay, lr * root / (1 - beta1**step), eps * root], np.float32)
    _update(-(-len(table) // _CHUNK), *(tensor.view(-1).numpy() for tensor in (table, gradient, mean, square)), factors)


@cached_njit(nogil=True)
def _update(tasks: int, *arguments: Any) -> None:
    in_parallel(_update_chunk, tasks, arguments)


@helper()
def _update_chunk(
    chunk: int,
    _: int,
    table: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    factors: np.ndarray,
) -> None:
    pairs, used, count = gradient.view(np.uint64), np.empty(_CHUNK, np.uint32), 0
    for row in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(pairs))):
        used[count] = row  # without a branch, which would be mispredicted half of the time
        count += pairs[row] & np.uint64(0x7FFFFFFF7FFFFFFF) != 0  # the mask drops the signs of zeros
    pull1, pull2, shrink, rate, eps = factors[0], factors[1], factors[2], factors[3], factors[4]
    for row in used[:count]:
        for n in (uint32(2 * row), uint32(2 * row + 1)):
            g = gradient[n]
            m, v = mean[n] + pull1 * (g - mean[n]), square[n] + pull2 * (g * g - square[n])
            table[n] = table[n] * shrink - rate * m / (np.sqrt(v) + eps)
            mean[n], square[n], gradient[n] = m, v, float32(0)
