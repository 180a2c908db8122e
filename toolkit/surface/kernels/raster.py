"""A z-buffer, so that culling and pictures of a mesh need no OpenGL. trimesh's ray casting is far too slow."""

import numpy as np
from numba import njit

from toolkit.surface.kernels.caching import cached_njit

NEAR = 1e-4


@cached_njit(nogil=True, error_model="numpy")
def rasterize(
    projected: np.ndarray, faces: np.ndarray, height: int, width: int, back_faces: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Depth (inf where empty) and face index (-1) at each pixel centre.

    `projected` is (V, 3): K times each vertex in camera axes. The edge tests work on these homogeneous
    coordinates, so a triangle that reaches behind the camera needs no clipping.
    """
    depth = np.full((height, width), np.inf, dtype=np.float32)
    nearest = np.full((height, width), -1, dtype=np.int32)
    for face in range(len(faces)):
        a, b, c = (
            _vertex(projected, faces[face, 0]),
            _vertex(projected, faces[face, 1]),
            _vertex(projected, faces[face, 2]),
        )
        if max(a[2], b[2], c[2]) < NEAR:
            continue
        left, right = _pixel_range(a, b, c, 0, width)
        top, bottom = _pixel_range(a, b, c, 1, height)
        if left >= right or top >= bottom:
            continue
        bc, ca, ab = _cross(b, c), _cross(c, a), _cross(a, b)
        volume = a[0] * bc[0] + a[1] * bc[1] + a[2] * bc[2]  # negative if the face turns to the camera
        if volume == 0 or (volume > 0 and not back_faces):
            continue
        for row in range(top, bottom):
            for column in range(left, right):
                u, v = column + 0.5, row + 0.5
                share_a = (bc[0] * u + bc[1] * v + bc[2]) / volume
                share_b = (ca[0] * u + ca[1] * v + ca[2]) / volume
                share_c = (ab[0] * u + ab[1] * v + ab[2]) / volume
                if min(share_a, share_b, share_c) >= 0:
                    z = 1 / (share_a + share_b + share_c)
                    if NEAR < z < depth[row, column]:
                        depth[row, column], nearest[row, column] = z, face
    return depth, nearest


@cached_njit(nogil=True, error_model="numpy")
def interpolate(projected: np.ndarray, faces: np.ndarray, nearest: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The vertices' `values` (V, C) at the M pixels that have a `nearest` face, row by row: (M, C) float32.

    A pixel that lies beside its face gets a value from the face's edge.
    """
    found, count = np.empty(((nearest >= 0).sum(), values.shape[1]), np.float32), 0
    for row in range(nearest.shape[0]):
        for column in range(nearest.shape[1]):
            face = nearest[row, column]
            if face < 0:
                continue
            i, j, k = faces[face, 0], faces[face, 1], faces[face, 2]
            share_a, share_b, share_c = _shares(projected, i, j, k, column + 0.5, row + 0.5)
            for channel in range(values.shape[1]):
                mixed = share_a * values[i, channel] + share_b * values[j, channel] + share_c * values[k, channel]
                found[count, channel] = mixed / (share_a + share_b + share_c)
            count += 1
    return found


Vector = tuple[float, float, float]


@njit
def _shares(projected: np.ndarray, i: int, j: int, k: int, u: float, v: float) -> Vector:
    """Barycentric coordinates, up to a factor."""
    a, b, c = _vertex(projected, i), _vertex(projected, j), _vertex(projected, k)
    bc, ca, ab = _cross(b, c), _cross(c, a), _cross(a, b)
    side = np.sign(a[0] * bc[0] + a[1] * bc[1] + a[2] * bc[2])
    return (
        max(side * (bc[0] * u + bc[1] * v + bc[2]), 1e-30),
        max(side * (ca[0] * u + ca[1] * v + ca[2]), 1e-30),
        max(side * (ab[0] * u + ab[1] * v + ab[2]), 1e-30),
    )


@njit(inline="always")
def _vertex(projected: np.ndarray, index: int) -> Vector:
    return projected[index, 0], projected[index, 1], projected[index, 2]


@njit(inline="always")
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@njit(inline="always")
def _pixel_range(a: Vector, b: Vector, c: Vector, axis: int, size: int) -> tuple[int, int]:
    """The pixels along one image axis whose centres the triangle may cover."""
    if (
        max(a[axis], b[axis], c[axis]) < 0
        or min(a[axis] - size * a[2], b[axis] - size * b[2], c[axis] - size * c[2]) > 0
    ):
        return 0, 0
    if min(a[2], b[2], c[2]) < NEAR:
        return 0, size
    ends = (a[axis] / a[2], b[axis] / b[2], c[axis] / c[2])
    return int(np.ceil(max(min(ends) - 0.5, 0))), int(np.floor(min(max(ends) + 0.5, size)))
