"""Semi-global matching (Hirschmüller 2008): each pixel's label, by its own costs and those along paths to it."""

import numpy as np

from toolkit.common.numba_cache import cached_njit

_EDGE = 10.0  # the change of grey level at which a jump costs half as much


def best_labels(costs: np.ndarray, grey: np.ndarray, step: float, jump: float) -> tuple[np.ndarray, ...]:
    """For `costs` (H, L, W), each (H, W): the labels, shifts of up to ½ to a parabola's lowest point, and the costs.

    From pixel to pixel, a change by one label costs `step`, and any other `jump`.
    """
    penalties = np.float32(step), np.float32(jump)
    across = _path_costs(_transposed(costs), np.ascontiguousarray(grey.T), *penalties)
    return _lowest(costs, _path_costs(costs, grey, *penalties), _transposed(across))


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _path_costs(costs: np.ndarray, grey: np.ndarray, step: float, jump: float) -> np.ndarray:
    """The sum of the paths down and up the columns. Those run side by side, which vectorises."""
    height, labels, width = costs.shape
    totals, paths = np.zeros(costs.shape, np.float32), np.empty((2, labels, width), np.float32)
    lowest, jumps = np.empty((2, width), np.float32), np.empty(width, np.float32)
    for direction in (1, -1):
        paths[:], lowest[:] = 0, 0
        for index in range(height):
            row = index if direction > 0 else height - 1 - index
            here, last = grey[row], grey[min(max(row - direction, 0), height - 1)]
            before, now, least, new_least = (
                paths[index % 2],
                paths[1 - index % 2],
                lowest[index % 2],
                lowest[1 - index % 2],
            )
            for x in range(width):
                jumps[x] = max(jump * np.float32(_EDGE) / (np.float32(_EDGE) + abs(here[x] - last[x])), step)
                new_least[x] = 1e9
            for label in range(labels):
                same, below, above = before[label], before[max(label - 1, 0)], before[min(label + 1, labels - 1)]
                cost, path, total = costs[row, label], now[label], totals[row, label]
                for x in range(width):
                    path[x] = cost[x] + min(min(same[x], min(below[x], above[x]) + step) - least[x], jumps[x])
                for x in range(width):
                    total[x] += path[x]
                    new_least[x] = min(new_least[x], path[x])
    return totals


@cached_njit(nogil=True)
def _transposed(values: np.ndarray) -> np.ndarray:
    """(H, L, W) to (W, L, H), in strips that stay in the cache."""
    height, labels, width = values.shape
    result = np.empty((width, labels, height), np.float32)
    for label in range(labels):
        for first in range(0, height, 16):
            for x in range(width):
                for row in range(first, min(first + 16, height)):
                    result[x, label, np.uint32(row)] = values[np.uint32(row), label, x]
    return result


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _lowest(costs: np.ndarray, totals: np.ndarray, further: np.ndarray) -> tuple[np.ndarray, ...]:
    height, labels, width = totals.shape
    chosen, shifts = np.zeros((height, width), np.int32), np.zeros((height, width), np.float32)
    least, own = np.empty(width, np.float32), np.empty((height, width), np.float32)
    for row in range(height):
        least[:], best = 1e9, chosen[row]
        for label in range(labels):
            total, more = totals[row, label], further[row, label]
            for x in range(width):
                total[x] += more[x]
                best[x], least[x] = np.int32(label) if total[x] < least[x] else best[x], min(total[x], least[x])
        for x in range(width):
            own[row, x] = costs[row, best[x], x]
            if 0 < best[x] < labels - 1:
                below, above = totals[row, best[x] - 1, x] - least[x], totals[row, best[x] + 1, x] - least[x]
                shifts[row, x] = (below - above) / (2 * (below + above) + 1e-9)
    return chosen, shifts, own
