"""The kernel of `DistanceLattice`. N points.

Most of its time would be spent waiting for memory. So a run of points goes through each stage together: the loads
then overlap, and the arithmetic vectorises.
"""

from typing import Any

import numpy as np
from numba import float32, int32, uint32
from numpy import ndarray

from toolkit.common.numba_cache import cached_njit, helper
from toolkit.common.numba_parallel import in_parallel
from toolkit.common.numba_threads import match_torch_threads
from toolkit.surface.kernels.step.scalars import from_half, inlined

_RUN = 256


def look_up(
    points: ndarray, values: ndarray, firsts: ndarray, frame: ndarray, side: int, distances: ndarray, gradients: ndarray
) -> None:
    """`frame` (3, 3) is the origin, the blocks along each axis and the cell. A block has `side` cells along each axis.

    `points` are (3, N), and `gradients` (N, 3) may be empty.
    """
    match_torch_threads()
    _look_up(-(-len(distances) // _RUN), values, firsts, frame, side, points, distances, gradients)


@cached_njit(nogil=True)
def _look_up(tasks: int, *arguments: Any) -> None:
    in_parallel(_look_up_run, tasks, arguments)


@inlined
def _lerp(low: float, high: float, share: float) -> float:
    return low + share * (high - low)


@helper()
def _look_up_run(
    run: int, _: int, values: ndarray, firsts: ndarray, frame: ndarray, side: int, *of_all_runs: ndarray
) -> None:
    own = slice(run * _RUN, (run + 1) * _RUN)
    points, distances, gradients = of_all_runs[0][:, own], of_all_runs[1][own], of_all_runs[2][own]
    count, cell = len(distances), frame[2, 0]
    shares, zoom = np.empty((3, count), np.float32), np.empty(count, np.float32)
    index, starts, corners = np.zeros(count, np.int32), np.empty(count, np.int32), np.empty((8, count), np.uint16)
    for axis in range(3):
        origin, size, end, share = (
            frame[0, axis],
            float32(side * cell),
            float32(frame[1, axis] * float32(1 - 1e-6)),
            shares[axis],
        )
        corners_along = int32(frame[1, axis] + 1)
        for n in range(count):
            share[n] = points[axis, n]
        for n in range(count):
            place = ((share[n] if share[n] == share[n] else float32(0)) - origin) / size
            place = float32(0) if place < 0 else end if place > end else place
            index[n], share[n] = index[n] * corners_along + int32(place), place - np.floor(place)
    for n in range(count):
        starts[n] = firsts[uint32(index[n])]
        zoom[n] = side if starts[n] > 0 else 1
    for axis in range(3):
        stride, share = int32((side + 1) ** (2 - axis)), shares[axis]
        for n in range(count):
            place = share[n] * zoom[n]
            starts[n], share[n] = starts[n] + int32(place) * stride, place - np.floor(place)

    coarse_down = uint32(frame[1, 2] + 1)
    coarse_across = coarse_down * uint32(frame[1, 1] + 1)
    for n in range(count):
        fine = zoom[n] > 1
        first, down = uint32(starts[n] if fine else index[n]), uint32(side + 1 if fine else coarse_down)
        across = uint32((side + 1) * (side + 1) if fine else coarse_across)
        for corner in range(8):
            corners[corner, n] = values[
                uint32(first + (corner >> 2) * across + (corner >> 1 & 1) * down + (corner & 1))
            ]

    c, slopes = np.empty((8, count), np.float32), np.empty(count, np.float32)
    for corner in range(8):
        for n in range(count):
            c[corner, n] = from_half(corners[corner, n])
    for n in range(count):
        u, v, w = shares[0, n], shares[1, n], shares[2, n]
        low = _lerp(_lerp(c[0, n], c[1, n], w), _lerp(c[2, n], c[3, n], w), v)
        distances[n] = cell * _lerp(low, _lerp(_lerp(c[4, n], c[5, n], w), _lerp(c[6, n], c[7, n], w), v), u)
    for axis in range(3 if len(gradients) else 0):
        up, p, q = uint32(4 >> axis), uint32(4 >> (axis + 1) % 3), uint32(4 >> (axis + 2) % 3)  # the axes' bits
        by_p, by_q = shares[(axis + 1) % 3], shares[(axis + 2) % 3]
        for n in range(count):
            low = _lerp(c[up, n] - c[0, n], c[q + up, n] - c[q, n], by_q[n])
            high = _lerp(c[p + up, n] - c[p, n], c[7, n] - c[p + q, n], by_q[n])
            slopes[n] = _lerp(low, high, by_p[n]) * zoom[n] * float32(1 / side)
        for n in range(count):
            gradients[n, axis] = slopes[n]
