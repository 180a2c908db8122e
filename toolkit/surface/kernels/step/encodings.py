"""The kernels of `fields/encodings.py`."""

import math

import numpy as np
from numpy import ndarray

from toolkit.surface.kernels.step.scalars import get, kernel

# The norms √(k / π) of the spherical harmonics' polynomials.
_NORMS = np.sqrt(np.array([8, 24, 24, 24, 120, 120, 10, 120, 30, 35, 840, 21, 14, 21, 210, 35]) / (32 * math.pi))


@kernel
def cubic_harmonics(directions: ndarray, out: ndarray) -> None:
    for n in range(len(directions)):
        x, y, z = get(directions, n)
        xx, yy, zz = x * x, y * y, z * z
        lower = 1.0, -y, z, -x, x * y, -y * z, 3 * zz - 1, -x * z, xx - yy
        cubic = y * (yy - 3 * xx), x * y * z, y * (1 - 5 * zz), z * (5 * zz - 3)
        for index, value in enumerate(lower + cubic + (x * (1 - 5 * zz), z * (xx - yy), x * (3 * yy - xx))):
            out[n, index] = _NORMS[index] * value


@kernel
def with_four_octaves(directions: ndarray, out: ndarray) -> None:
    for n in range(len(directions)):
        for axis in range(3):
            out[n, axis] = x = directions[n, axis]
            sin, cos = np.sin(x + 0.0), np.cos(x + 0.0)
            for first in range(3, 27, 6):
                out[n, first + axis], out[n, first + 3 + axis] = sin, cos
                sin, cos = 2 * sin * cos, cos * cos - sin * sin
