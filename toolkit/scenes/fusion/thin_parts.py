"""Legs, poles and rails that the depth misses, found in the photos.

A pixel is unexplained if the other views show another colour at its surface point, so something may stand in front
of that surface. A point on its ray is taken where views from several sides show the pixel's colour, in pixels that
are unexplained too: a visual hull (Laurentini 1994) of what the depth leaves out. I images, N pixels.
"""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from toolkit.common.numba_cache import cached_njit
from toolkit.images.threads import in_threads
from toolkit.scenes.filters import extreme_nearby
from toolkit.scenes.fusion.loose_ends import joined_ends
from toolkit.scenes.fusion.volume import Volume
from toolkit.scenes.thumbnails import Thumbnails, at, overlapping_views

_NEIGHBOURS, _STRIDE = 12, 5  # they are sorted by likeness, so this stride mixes near and far ones
_CONVINCING = 3  # a pixel that so many of them explain in a row is settled
_MIN_CONTRAST = 30.0  # in levels of 255, beyond the range that another view shows around the point
_MAX_RAYS, _MAX_VOTERS = 60_000, 40
_MAX_STEPS = 200
_MIN_LENGTH, _SMOOTHING = 8, 3  # in cells: of a part, and the radius over which its points are evened
_MIN_SHARE = 0.1  # of the rays that find the best point nearby
_TIE = 0.04  # between votes along a ray; a part's middle is that of the stretch that ties with the best
_MIN_VOTES, _MIN_AGREEMENT = 4, 0.8
_MIN_SPREAD = 0.1  # the root mean square angle between the agreeing views and their mean, in radians


def find_thin_parts(views: Thumbnails, cell: float, noise: float, volume: Volume | None = None) -> np.ndarray:
    """(N, 3) points within them, up to the `volume`. `noise` is the depth's standard deviation as a share of it."""
    margin = max(4 * noise, 0.03)
    contrasts = _contrasts(views, margin)
    stride = int(np.ceil(np.sqrt(max((contrasts > _MIN_CONTRAST).sum(), 1) / _MAX_RAYS)))
    # A wrong point fails soonest with views far apart. Unsigned indices spare Numba its test for negative ones.
    voters = np.random.default_rng(0).permutation(len(views)).astype(np.uint32)
    cameras = views.projections, views.centres, views.sizes

    def search(image: int) -> np.ndarray:
        pixels = np.argwhere(contrasts[image, ::stride, ::stride] > _MIN_CONTRAST)[:, ::-1].copy() * stride
        directions = np.ascontiguousarray(views.directions(np.array([image]), pixels + 0.5))
        found = _march(image, pixels, directions, views.rgb, views.depth, contrasts, voters, *cameras, cell, margin)
        return (views.centres[image] + found[:, None] * directions)[found > 0]

    points = _long_parts(np.concatenate(list(in_threads(search, range(len(views)), "finding thin parts"))), cell)
    joints = joined_ends(views, contrasts > _MIN_CONTRAST / 2, volume, points) if volume else points[:0]
    # Each ray places its point with some noise, and gets a sphere around it. Both would fatten a part.
    every = np.vstack([points, joints, volume.thin]) if volume else points
    means = [every[near].mean(0) for near in KDTree(every).query_ball_point(points, _SMOOTHING * cell)]
    return np.vstack([(points + np.reshape(means, (-1, 3))) / 2, joints])


def _contrasts(views: Thumbnails, margin: float) -> np.ndarray:
    """(I, H, W) uint8: by how much a pixel's colour differs from what most views show at its surface point."""
    neighbours = overlapping_views(views, _NEIGHBOURS)
    low, high = np.empty((2, *views.rgb.shape), np.uint8)  # within a pixel, as slack for the poses
    for image, rgb in enumerate(views.rgb):
        low[image], high[image] = extreme_nearby(rgb, np.minimum), extreme_nearby(rgb, np.maximum)

    def compare(image: int) -> np.ndarray:
        others = neighbours[image][neighbours[image] >= 0]
        if len(others) == _NEIGHBOURS:
            others = others[np.arange(_NEIGHBOURS) * _STRIDE % _NEIGHBOURS]
        images, pixels = np.array([image]), np.argwhere(views.weights[image, ::8, ::8] > 0)[:, ::-1] * 8 + 0.5
        points = views.centres[image] + at(views.depth, images, pixels)[:, None] * views.directions(images, pixels)
        gains = np.ones((len(others), 3), np.float32)  # for the cameras' automatic exposure and white balance
        for index, other in enumerate(others):
            there, _, inside = views.project(np.full(len(points), other), points)
            if inside.any():
                ratios = (at(views.rgb, other, there) + 8.0) / (at(views.rgb, images, pixels) + 8.0)
                gains[index] = np.median(ratios[inside], 0)
        cameras = views.unprojections[image], views.centres[image], views.projections, views.sizes
        return (
            _compare(image, others.astype(np.uint32), gains, views.rgb, low, high, views.depth, *cameras, margin)
            * views.usable[image]
        )

    return np.stack(list(in_threads(compare, range(len(views)), "comparing photos")))


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _compare(
    image: int,
    others: np.ndarray,
    gains: np.ndarray,
    rgb: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    depth: np.ndarray,
    unprojection: np.ndarray,
    centre: np.ndarray,
    projections: np.ndarray,
    sizes: np.ndarray,
    margin: float,
) -> np.ndarray:
    contrasts = np.zeros((depth.shape[1], depth.shape[2]), np.uint8)
    ranked, point = np.empty(len(others) + 1), np.empty(3)
    for row in range(sizes[image, 0]):
        for column in range(sizes[image, 1]):
            own = depth[image, row, column]
            if own <= 0:
                continue
            for axis in range(3):
                ray = unprojection[axis, 0] * (column + 0.5) + unprojection[axis, 1] * (row + 0.5)
                point[axis] = centre[axis] + own * (ray + unprojection[axis, 2])
            count = 0
            for index in range(len(others)):
                other = others[index]
                i, j, z = _project(projections, sizes, other, point[0], point[1], point[2])
                if z == 0 or abs(depth[other, i, j] - z) > 2 * margin * z:
                    continue
                difference = 0.0
                for channel in range(3):
                    expected = (rgb[image, row, column, channel] + 8.0) * gains[index, channel] - 8
                    difference = max(difference, low[other, i, j, channel] - min(expected, 255.0))
                    difference = max(difference, min(expected, 255.0) - high[other, i, j, channel])
                for place in range(count):  # an insertion sort
                    ranked[place], difference = min(ranked[place], difference), max(ranked[place], difference)
                ranked[count] = min(difference, 255.0)
                count += 1
                if count == _CONVINCING and ranked[count - 1] < _MIN_CONTRAST / 2:
                    break
            if count:
                contrasts[row, column] = ranked[count // 2]
    return contrasts


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _march(
    image: int,
    pixels: np.ndarray,
    directions: np.ndarray,
    rgb: np.ndarray,
    depth: np.ndarray,
    contrasts: np.ndarray,
    voters: np.ndarray,
    projections: np.ndarray,
    centres: np.ndarray,
    sizes: np.ndarray,
    cell: float,
    margin: float,
) -> np.ndarray:
    """(N,) the z-depth along each pixel's ray that gets the best vote, or 0."""
    found, lines = np.zeros(len(pixels)), np.empty((len(voters), 2, 3))
    seeing, agreed = np.empty(len(voters), np.uint32), np.empty(len(voters), np.uint32)
    for ray in range(len(pixels)):
        column, row = pixels[ray, 0], pixels[ray, 1]
        color = rgb[image, row, column, 0], rgb[image, row, column, 1], rgb[image, row, column, 2]
        direction, surface = directions[ray], depth[image, row, column]
        count = _project_ray(centres[image], direction, surface, voters, projections, sizes, seeing, lines)
        tolerance, step = 0.6 * contrasts[image, row, column], max(cell / 2, surface / _MAX_STEPS)
        best, first, last = 0.0, 0.0, 0.0
        for taken in range(int(np.ceil((surface * (0.9 - margin) - cell) / step))):
            along, agreeing, opposing, unexplained = 0.1 * surface + taken * step, 0, 0, 0
            for index in range(count):
                other, z = seeing[index], lines[index, 0, 2] + along * lines[index, 1, 2]
                u, v = lines[index, 0, 0] + along * lines[index, 1, 0], lines[index, 0, 1] + along * lines[index, 1, 1]
                if not (z > 1e-6 and 0 <= u < (sizes[other, 1] - 1e-3) * z and 0 <= v < (sizes[other, 0] - 1e-3) * z):
                    continue
                i, j = np.uint32(v / z), np.uint32(u / z)
                if z > depth[other, i, j] * (1 - margin):  # hidden, or on a surface that is known
                    continue
                difference = np.int64(0)
                for channel in range(3):
                    difference = max(difference, abs(np.int64(rgb[other, i, j, channel]) - np.int64(color[channel])))
                if difference > tolerance:
                    # In an unexplained pixel, another colour may be the part's other side, or its gloss.
                    opposing += contrasts[other, i, j] <= _MIN_CONTRAST
                    if opposing > 2 + agreeing // 2:
                        break
                    continue
                agreed[agreeing] = other
                agreeing, unexplained = agreeing + 1, unexplained + (contrasts[other, i, j] > _MIN_CONTRAST / 2)
            if unexplained < max(_MIN_VOTES, agreeing / 2) or agreeing < _MIN_AGREEMENT * (agreeing + opposing):
                continue
            sight_x, sight_y, sight_z = 0.0, 0.0, 0.0
            for index in range(agreeing):
                x = centres[image, 0] + along * direction[0] - centres[agreed[index], 0]
                y = centres[image, 1] + along * direction[1] - centres[agreed[index], 1]
                z = centres[image, 2] + along * direction[2] - centres[agreed[index], 2]
                length = np.sqrt(x * x + y * y + z * z)
                sight_x, sight_y, sight_z = sight_x + x / length, sight_y + y / length, sight_z + z / length
            if 1 - (sight_x**2 + sight_y**2 + sight_z**2) / agreeing**2 < _MIN_SPREAD**2:
                continue
            vote = agreeing / (agreeing + 2.0 * opposing + 1)
            if vote > best + _TIE:
                best, first, last = vote, along, along
            elif vote > best - _TIE and along - last < 2.5 * step:
                last = along
        found[ray] = (first + last) / 2
    return found


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _project_ray(
    origin: np.ndarray,
    direction: np.ndarray,
    length: float,
    voters: np.ndarray,
    projections: np.ndarray,
    sizes: np.ndarray,
    seeing: np.ndarray,
    lines: np.ndarray,
) -> int:
    """Fill `seeing` with voters that have a part of the ray in view, and `lines` with its start and slope in them."""
    count = 0
    for other in voters:
        if count == _MAX_VOTERS:
            break
        in_view = False
        for share in (0.3, 0.6, 0.9):
            along = share * length
            x, y, z = (
                origin[0] + along * direction[0],
                origin[1] + along * direction[1],
                origin[2] + along * direction[2],
            )
            in_view = in_view or 0 < _project(projections, sizes, other, x, y, z)[2] < 4 * length
        if in_view:
            for row in range(3):
                lines[count, 0, row], lines[count, 1, row] = projections[other, row, 3], 0.0
                for axis in range(3):
                    lines[count, 0, row] += projections[other, row, axis] * origin[axis]
                    lines[count, 1, row] += projections[other, row, axis] * direction[axis]
            seeing[count] = other
            count += 1
    return count


def _long_parts(points: np.ndarray, cell: float) -> np.ndarray:
    """Chance agreements are scattered, while a real part is found by many rays, all along it."""
    _, inverse, counts = np.unique(np.floor(points / cell), axis=0, return_inverse=True, return_counts=True)
    means = np.column_stack([np.bincount(inverse.ravel(), values) for values in points.T]) / counts[:, None]
    if not len(means := means[counts > 1]):
        return means
    rays = KDTree(points).query_ball_point(means, 1.5 * cell, return_length=True)
    means = means[
        rays > _MIN_SHARE * np.array([rays[near].max() for near in KDTree(means).query_ball_point(means, 4 * cell)])
    ]
    pairs = KDTree(means).query_pairs(2 * cell, output_type="ndarray")
    graph = sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(means),) * 2)
    count, labels = sparse.csgraph.connected_components(graph, directed=False)
    low, high = np.full((count, 3), np.inf), np.full((count, 3), -np.inf)
    np.minimum.at(low, labels, means)
    np.maximum.at(high, labels, means)
    return means[(np.linalg.norm(high - low, axis=1) >= _MIN_LENGTH * cell)[labels]]


@cached_njit(nogil=True, fastmath=True, error_model="numpy", forceinline=True)
def _project(
    matrices: np.ndarray, sizes: np.ndarray, image: int, x: float, y: float, z: float
) -> tuple[np.uint32, np.uint32, float]:
    """The row, the column and the z-depth, which is 0 outside the image."""
    depth = matrices[image, 2, 0] * x + matrices[image, 2, 1] * y + matrices[image, 2, 2] * z + matrices[image, 2, 3]
    u = matrices[image, 0, 0] * x + matrices[image, 0, 1] * y + matrices[image, 0, 2] * z + matrices[image, 0, 3]
    v = matrices[image, 1, 0] * x + matrices[image, 1, 1] * y + matrices[image, 1, 2] * z + matrices[image, 1, 3]
    u, v = u / max(depth, 1e-6), v / max(depth, 1e-6)
    if not (depth > 1e-6 and 0 <= u < sizes[image, 1] and 0 <= v < sizes[image, 0]):
        return np.uint32(0), np.uint32(0), 0.0
    return np.uint32(v), np.uint32(u), depth
