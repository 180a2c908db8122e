"""Where each level of a hash grid lies in its table. The conventions are tiny-cuda-nn's."""

import functools
import math
from dataclasses import dataclass

import numpy as np

FEATURES_PER_LEVEL = 2
HASH_Y, HASH_Z = 2654435761, 805459861


@dataclass(frozen=True, eq=False)
class GridLayout:
    scales: np.ndarray  # (L,) float32: cells across the cube
    sides: np.ndarray  # (L,) vertices per axis, or 0 where the level does not fit its rows and is hashed
    offsets: np.ndarray  # (L + 1,) each level's first table row, then the table's length
    smoothstep: bool

    @property
    def levels(self) -> int:
        return len(self.scales)


def level_growth(levels: int, coarsest: int, finest: int) -> float:
    return (finest / coarsest) ** (1 / max(levels - 1, 1))


@functools.cache
def make_layout(levels: int, coarsest: int, finest: int, log2_rows: int, smoothstep: int) -> GridLayout:
    growth = level_growth(levels, coarsest, finest)
    scales = [round(coarsest * growth**level - 1, 6) for level in range(levels)]  # 2047.0000001 is 2047
    sides = [math.ceil(scale) + 1 for scale in scales]
    rows = [min(-(-(side**3) // 8) * 8, 2**log2_rows) for side in sides]
    return GridLayout(
        np.array(scales, dtype=np.float32),
        np.array([side if side**3 <= 2**log2_rows else 0 for side in sides], dtype=np.int64),
        np.cumsum([0, *rows], dtype=np.int64),
        bool(smoothstep),
    )
