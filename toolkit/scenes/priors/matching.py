"""Corners, and where other images show them, by normalised cross-correlation (NCC) of small patches.

The cameras are roughly known, so no descriptor is needed: a patch is warped into the other image and searched for
nearby. That also works on blurred and faint texture, where SIFT finds little. I images, N corners, M matches.
"""

from typing import NamedTuple

import numpy as np

from toolkit.common.numba_cache import cached_njit
from toolkit.images.threads import in_threads, read_ahead
from toolkit.scenes.filters import LUMA, blurred, eroded, extreme_nearby
from toolkit.scenes.thumbnails import Thumbnails, at

_HALF = 5  # of a patch's side
_SIDE = 2 * _HALF + 1
_CORNERS_ACROSS = 32
_MIN_CORNER_SLOPE = 0.7  # grey levels per pixel, in the patch's flattest direction
_MIN_NCC, _MIN_LEAD = 0.8, 0.03  # of the best match; and over the next peak
_SWEEP_STEPS, _SWEEP_NEIGHBOURS, _SWEEP_CORNERS = 128, 6, 120


class Corners(NamedTuple):
    images: np.ndarray  # (N,) ascending
    pixels: np.ndarray  # (N, 2) x, y of pixel centres


class Matches(NamedTuple):
    corners: np.ndarray  # (M,)
    images: np.ndarray  # (M,) the other image
    pixels: np.ndarray  # (M, 2) the position there


def grey_images(views: Thumbnails, blur: float) -> np.ndarray:
    def grey(rgb: np.ndarray) -> np.ndarray:
        return blurred(rgb @ LUMA, blur)

    return np.stack(list(read_ahead(grey, views.rgb)))


def find_corners(views: Thumbnails, grey: np.ndarray, most: int | None = None) -> Corners:
    """The strongest Shi-Tomasi corner in each cell of a grid over the image, the strongest first."""

    def find(image: int) -> np.ndarray:
        down, right = np.gradient(grey[image])
        a, b, c = (blurred(product, 2) for product in (right * right, right * down, down * down))
        clear = eroded(views.usable[image], _HALF + 1)
        strength = ((a + c) / 2 - np.sqrt(((a - c) / 2) ** 2 + b**2)) * (clear & (views.weights[image] > 0))
        side = max(max(strength.shape) // _CORNERS_ACROSS, 4)
        peaks = (strength == extreme_nearby(strength, np.maximum)) & (strength > _MIN_CORNER_SLOPE**2)
        found = np.argwhere(peaks)[np.argsort(-strength[peaks], kind="stable")]
        firsts = np.unique(found // side @ [strength.shape[1], 1], return_index=True)[1]
        return found[np.sort(firsts)[:most], ::-1] + 0.5

    pixels = list(in_threads(find, range(len(views)), "finding corners"))
    return Corners(np.repeat(np.arange(len(views)), list(map(len, pixels))), np.concatenate(pixels))


def sweep_depths(views: Thumbnails, corners: Corners, images: np.ndarray) -> tuple[Corners, np.ndarray]:
    """The strongest corners of these images, and the z-depths at which nearby images agree. Many are wrong."""
    grey, centres = grey_images(views, 1.5), views.centres
    poses = np.hstack([centres / max(np.sqrt(centres.var(0).sum()), 1e-6) / 2, views.poses[:, :3, 2]])
    count = min(_SWEEP_NEIGHBOURS, len(views) - 1)
    ranks = np.maximum(np.geomspace(1, max(len(views) / 10, count), count).astype(int), np.arange(1, count + 1))

    def sweep(image: int) -> tuple[np.ndarray, np.ndarray]:
        own = np.flatnonzero(corners.images == image)[:_SWEEP_CORNERS]
        others = np.argsort(np.linalg.norm(poses - poses[image], axis=1), kind="stable")[ranks]
        depths = np.geomspace(0.02, 2.5, _SWEEP_STEPS) * max(float(np.linalg.norm(centres[image])), 1)
        cameras = views.projections, views.unprojections[image], centres[image], views.sizes
        scores = _sweep(grey, image, corners.pixels[own], others, depths, *cameras)
        sure = scores.max(1, initial=0) > 0.3
        return own[sure], depths[scores.argmax(1)][sure]

    found, depths = map(np.concatenate, zip(*in_threads(sweep, images.tolist(), "sweeping depths"), strict=True))
    return Corners(corners.images[found], corners.pixels[found]), depths


def match_corners(
    views: Thumbnails, grey: np.ndarray, corners: Corners, neighbours: np.ndarray, radius: int
) -> Matches:
    """Search within `radius` pixels of where the depth of `views` puts each corner in its image's neighbours."""
    images, pixels = corners
    depths = at(views.depth, images, pixels)
    planes = [depths[:, None] * views.directions(images, pixels)]
    for step in np.eye(2):  # the surface's slope, unless the patch lies across an edge
        before, after = (at(views.depth, images, pixels + side * _HALF * step) for side in (-1, 1))
        smooth = np.abs(before + after - 2 * depths) < 0.02 * depths
        further = depths + smooth * (after - before) / (2 * _HALF)
        planes.append(further[:, None] * views.directions(images, pixels + step))
    triangles = np.stack(planes, 1) + views.centres[images, None]  # (N, 3, 3): the corner, right of it, below it

    def match(image: int) -> Matches:
        own = np.flatnonzero((images == image) & (depths > 0))
        others = neighbours[image][neighbours[image] >= 0]
        found = _search(grey, image, pixels[own], triangles[own], others, views.projections, views.sizes, radius)
        corner, other = np.nonzero(found[..., 0] > 0)
        return Matches(own[corner], others[other], found[corner, other])

    parts = in_threads(match, range(len(views)), "matching corners")
    matches = Matches(*map(np.concatenate, zip(*parts, strict=True)))
    usable = at(views.usable, matches.images, matches.pixels)
    return Matches(*(values[usable] for values in matches))


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _project(matrix: np.ndarray, x: float, y: float, z: float) -> tuple[float, float, float]:
    depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3]
    inverse = 1 / max(depth, 1e-9)
    column = (matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3]) * inverse
    return column, (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]) * inverse, depth


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _cut_patch(
    image: np.ndarray, x: float, y: float, right: tuple[float, float], down: tuple[float, float], patch: np.ndarray
) -> None:
    """Fill `patch` from around (x, y) in steps of `right` and `down`, with zero mean and unit L2 norm."""
    side, total, squares = len(patch), 0.0, 0.0
    for row in range(side):
        for column in range(side):
            across, along = column - side // 2, row - side // 2
            u = min(max(x - 0.5 + across * right[0] + along * down[0], 0.0), image.shape[1] - 1.001)
            v = min(max(y - 0.5 + across * right[1] + along * down[1], 0.0), image.shape[0] - 1.001)
            i, j = np.uint32(v), np.uint32(u)  # unsigned indices skip Numba's test for negative ones
            top = image[i, j] + (u - j) * (image[i, j + 1] - image[i, j])
            bottom = image[i + 1, j] + (u - j) * (image[i + 1, j + 1] - image[i + 1, j])
            patch[row, column] = value = top + (v - i) * (bottom - top)
            total, squares = total + value, squares + value * value
    mean = total / side**2
    factor = 1 / np.sqrt(max(squares - total * mean, 1e-3))
    for row in range(side):
        for column in range(side):
            patch[row, column] = (patch[row, column] - mean) * factor


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _sweep(
    grey: np.ndarray,
    image: int,
    pixels: np.ndarray,
    others: np.ndarray,
    depths: np.ndarray,
    projections: np.ndarray,
    unprojection: np.ndarray,
    centre: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """(N, depths): the mean NCC² of patches that face the camera, with one more view of 0 so that few don't win."""
    scores = np.zeros((len(pixels), len(depths)))
    own, theirs, step = np.empty((5, 5), np.float32), np.empty((5, 5), np.float32), 2.5
    a, b = unprojection[:, 0] * step, unprojection[:, 1] * step
    for corner in range(len(pixels)):
        _cut_patch(grey[image], pixels[corner, 0], pixels[corner, 1], (step, 0.0), (0.0, step), own)
        ray = unprojection[:, 0] * pixels[corner, 0] + unprojection[:, 1] * pixels[corner, 1] + unprojection[:, 2]
        for index, depth in enumerate(depths):
            x, y, z, seen = centre[0] + depth * ray[0], centre[1] + depth * ray[1], centre[2] + depth * ray[2], 1
            for other in others:
                u, v, w = _project(projections[other], x, y, z)
                if w > depth / 2 and _HALF < u < sizes[other, 1] - _HALF and _HALF < v < sizes[other, 0] - _HALF:
                    right = _project(projections[other], x + depth * a[0], y + depth * a[1], z + depth * a[2])
                    down = _project(projections[other], x + depth * b[0], y + depth * b[1], z + depth * b[2])
                    _cut_patch(grey[other], u, v, (right[0] - u, right[1] - v), (down[0] - u, down[1] - v), theirs)
                    ncc = 0.0
                    for row in range(5):
                        for column in range(5):
                            ncc += own[row, column] * theirs[row, column]
                    scores[corner, index] += max(ncc, 0.0) ** 2
                    seen += 1
            scores[corner, index] /= seen
    return scores


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _search(
    grey: np.ndarray,
    image: int,
    pixels: np.ndarray,
    triangles: np.ndarray,
    others: np.ndarray,
    projections: np.ndarray,
    sizes: np.ndarray,
    radius: int,
) -> np.ndarray:
    """(N, others, 2) positions of the best matches, or zeros."""
    found, width = np.zeros((len(pixels), len(others), 2)), 2 * radius + _SIDE
    patch, scores = np.empty((_SIDE, _SIDE), np.float32), np.empty((2 * radius + 1, 2 * radius + 1), np.float32)
    floats, doubles = np.empty((2, width * width), np.float32), np.zeros((2, width))
    for corner in range(len(pixels)):
        here, beside, below = triangles[corner, 0], triangles[corner, 1], triangles[corner, 2]
        for index, other in enumerate(others):
            u, v, w = _project(projections[other], here[0], here[1], here[2])
            if not (w > 0 and _HALF < u < sizes[other, 1] - _HALF and _HALF < v < sizes[other, 0] - _HALF):
                continue
            right = _project(projections[other], beside[0], beside[1], beside[2])
            down = _project(projections[other], below[0], below[1], below[2])
            a, b, c, d = right[0] - u, down[0] - u, right[1] - v, down[1] - v
            area = a * d - b * c
            if not 0.3 < area < 3:
                continue
            # The patch as the other image would show it, by the inverse of that affine map.
            x, y = pixels[corner, 0], pixels[corner, 1]
            _cut_patch(grey[image], x, y, (d / area, -c / area), (-b / area, a / area), patch)
            top, left = int(v) - radius - _HALF, int(u) - radius - _HALF
            _correlate(patch, grey[other], sizes[other], top, left, scores, floats, doubles)
            x, y = _clear_peak(scores)
            if x > 0:
                found[corner, index, 0], found[corner, index, 1] = left + _HALF + 0.5 + x, top + _HALF + 0.5 + y
    return found


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _clear_peak(scores: np.ndarray) -> tuple[float, float]:
    """The column and row of the best score, by a quadratic; or zeros if it is low, cut off or has a rival."""
    span, row, column, best = len(scores), 0, 0, -np.float32(1)
    for y in range(span):
        for x in range(span):
            if scores[y, x] > best:
                row, column, best = y, x, scores[y, x]
    if best < _MIN_NCC or not (0 < row < span - 1 and 0 < column < span - 1):
        return 0.0, 0.0
    for y in range(span):
        for x in range(span):
            away = max(abs(y - row), abs(x - column))
            if (away > 2 and scores[y, x] > best - _MIN_LEAD) or (away <= 1 and scores[y, x] <= -1):
                return 0.0, 0.0
    above, level, below = scores[row - 1], scores[row], scores[row + 1]
    dx, dy = (level[column + 1] - level[column - 1]) / 2, (below[column] - above[column]) / 2
    xx, yy = 2 * best - level[column - 1] - level[column + 1], 2 * best - above[column] - below[column]
    xy = (above[column + 1] + below[column - 1] - above[column - 1] - below[column + 1]) / 4
    determinant = xx * yy - xy * xy
    if determinant < 1e-6:
        return 0.0, 0.0
    dx, dy = (yy * dx - xy * dy) / determinant, (xx * dy - xy * dx) / determinant
    return (column + dx, row + dy) if max(abs(dx), abs(dy)) < 1 else (0.0, 0.0)


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def _correlate(
    patch: np.ndarray,
    image: np.ndarray,
    size: np.ndarray,
    top: int,
    left: int,
    scores: np.ndarray,
    floats: np.ndarray,
    doubles: np.ndarray,
) -> None:
    """Fill `scores` with the NCC of each window from (top, left) on, and with -1 where that leaves the image.

    The region of all windows is copied out flat, so that the sums are long loops over the windows' first pixels, which
    vectorise. Windows that wrap around a row are ignored. `floats` (2, W²) and `doubles` (2, W) are scratch, for
    a region that is W wide.
    """
    span = len(scores)
    width = span + _SIDE - 1
    windows = (span - 1) * width + span
    region, products, totals, squares = floats[0], floats[1], doubles[0], doubles[1]
    level = image[top + width // 2, left + width // 2]  # smaller values round less
    for y in range(width):
        line, copy = image[min(max(top + y, 0), size[0] - 1)], region[y * width :]
        for x in range(width):
            copy[x] = line[np.uint32(min(max(left + x, 0), size[1] - 1))] - level
    for first in range(windows):
        products[first] = 0
    for row in range(_SIDE):
        line = region[row * width :]
        for first in range(windows):
            product = products[first]
            for column in range(_SIDE):
                product += patch[row, column] * line[first + column]
            products[first] = product

    # Sums down each column of a window, as running sums from row to row.
    for x in range(width):
        totals[x] = squares[x] = 0.0
        for row in range(_SIDE):
            value = np.float64(region[row * width + x])
            totals[x], squares[x] = totals[x] + value, squares[x] + value * value
    for y in range(span):
        line, inside = products[y * width :], 0 <= top + y <= size[0] - _SIDE
        for x in range(span):
            total, square = 0.0, 0.0
            for column in range(_SIDE):
                total, square = total + totals[x + column], square + squares[x + column]
            score = line[x] / np.sqrt(np.float32(max(square - total * total / _SIDE**2, 1e-3)))
            scores[y, x] = score if inside and 0 <= left + x <= size[1] - _SIDE else -1
        if y < span - 1:
            leaving, entering = region[y * width :], region[(y + _SIDE) * width :]
            for x in range(width):
                old, new = np.float64(leaving[x]), np.float64(entering[x])
                totals[x], squares[x] = totals[x] + new - old, squares[x] + new * new - old * old
