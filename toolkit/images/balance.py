"""Telling what balanced sampling does to the classes."""

from collections.abc import Sequence

import numpy as np

_SHOWN_AT_EACH_END = 6


def describe_shares(names: Sequence[str], plain: np.ndarray, weighted: np.ndarray, unit: str) -> str:
    """A table of each class's share of (C,) amounts without and with weights. Of many it shows the two extremes."""
    before, after = plain / plain.sum(), weighted / weighted.sum()
    if np.allclose(before, after, rtol=1e-3, atol=0):
        return f"note: balance leaves each class's share of the {unit} as it is."
    order = [index for index in np.argsort(-before, kind="stable") if before[index]]
    width = max(len("class"), *(len(names[index]) for index in order))
    rows = [f"{names[index]:{width}}{before[index]:10.2%}{after[index]:10.2%}" for index in order]
    if (hidden := len(rows) - 2 * _SHOWN_AT_EACH_END) > 1:
        rows[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [f"({hidden:,} more)"]
    return "\n".join([f"Balanced sampling, in shares of the {unit}:", f"{'class':{width}}   in data     drawn", *rows])
