"""Small networks run on tiles of points whose activations stay in the first cache. BLAS does their products.

Numba's cache does not watch this file: after a change here, delete the package's `__pycache__`.
"""

import numpy as np
from numba import float32, njit
from numpy import ndarray

from toolkit.surface.kernels.step.scalars import inlined

TILE = 64  # points
# A part of the points sums its own weight gradients. Their count is fixed, so that the threads' count changes no bit.
PARTS = 16


@njit
def scratch(rows: int, columns: int) -> ndarray:
    """Zeros that start on a cache line, where BLAS is twice as fast."""
    memory = np.zeros(rows * columns + 16, np.float32)
    first = (64 - np.int64(memory.ctypes.data) % 64) % 64 // 4
    return memory[first : first + rows * columns].reshape(rows, columns)


@inlined
def share_of(total: int, part: int) -> tuple[int, int]:
    """Where a part starts and stops. All but the last have whole tiles."""
    tiles = (total + TILE - 1) // TILE
    return tiles * part // PARTS * TILE, min(tiles * (part + 1) // PARTS * TILE, total)


@inlined
def rectify(hidden: ndarray, leak: float) -> None:
    """A leaky ReLU, in place."""
    for row in range(len(hidden)):
        for column in range(hidden.shape[1]):
            value = hidden[row, column]
            hidden[row, column] = value * float32(leak) if value < 0 else value


@inlined
def through_rectifier(gradient: ndarray, hidden: ndarray, leak: float) -> None:
    for row in range(len(hidden)):
        for column in range(hidden.shape[1]):
            gradient[row, column] *= float32(1) if hidden[row, column] > 0 else float32(leak)


@njit
def add_product(a: ndarray, b: ndarray, product: ndarray, total: ndarray) -> None:
    np.dot(a, b, product)
    for row in range(len(total)):
        for column in range(total.shape[1]):
            total[row, column] += product[row, column]
