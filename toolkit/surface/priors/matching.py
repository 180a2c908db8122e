"""Corners, and where other images show them, by normalised cross-correlation (NCC) of small patches.

The cameras are roughly known, so no descriptor is needed: a patch is warped into the other image and searched for
nearby. That also works on blurred and faint texture, where SIFT finds little. I images, N corners, M matches.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from toolkit.images.threads import read_ahead
from toolkit.surface.cameras.thumbnails import Thumbnails, at
from toolkit.surface.kernels.caching import cached_njit

_HALF = 5  # of a patch's side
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
    grey = views.rgb @ np.array([0.299, 0.587, 0.114], np.float32)
    return ndimage.gaussian_filter(grey, (0, blur, blur))


def find_corners(views: Thumbnails, grey: np.ndarray, most: int | None = None) -> Corners:
    """The strongest Shi-Tomasi corner in each cell of a grid over the image, the strongest first."""

    def find(image: int) -> np.ndarray:
        down, right = np.gradient(grey[image])
        a, b, c = (ndimage.gaussian_filter(product, 2) for product in (right * right, right * down, down * down))
        clear = ndimage.minimum_filter(views.usable[image], 2 * _HALF + 3, mode="constant")
        strength = ((a + c) / 2 - np.hypot((a - c) / 2, b)) * (clear & (views.weights[image] > 0))
        side = max(max(strength.shape) // _CORNERS_ACROSS, 4)
        peaks = (strength == ndimage.maximum_filter(strength, 3)) & (strength > _MIN_CORNER_SLOPE**2)
        found = np.argwhere(peaks)[np.argsort(-strength[peaks], kind="stable")]
        firsts = np.unique(found // side @ [strength.shape[1], 1], return_index=True)[1]
        return found[np.sort(firsts)[:most], ::-1] + 0.5

    pixels = list(read_ahead(find, range(len(views))))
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

    found, depths = map(np.concatenate, zip(*read_ahead(sweep, images), strict=True))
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

    matches = Matches(*map(np.concatenate, zip(*read_ahead(match, range(len(views))), strict=True)))
    usable = at(views.usable, matches.images, matches.pixels)
    return Matches(*(values[usable] for values in matches))


@cached_njit(nogil=True, fastmath=True, inline="always")
def _project(matrix: np.ndarray, x: float, y: float, z: float) -> tuple[float, float, float]:
    depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3]
    inverse = 1 / max(depth, 1e-9)
    column = (matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3]) * inverse
    return column, (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]) * inverse, depth


@cached_njit(nogil=True, fastmath=True)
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
            i, j = int(v), int(u)
            top = image[i, j] + (u - j) * (image[i, j + 1] - image[i, j])
            bottom = image[i + 1, j] + (u - j) * (image[i + 1, j + 1] - image[i + 1, j])
            patch[row, column] = value = top + (v - i) * (bottom - top)
            total, squares = total + value, squares + value * value
    mean = total / side**2
    factor = 1 / np.sqrt(max(squares - total * mean, 1e-3))
    for row in range(side):
        for column in range(side):
            patch[row, column] = (patch[row, column] - mean) * factor


@cached_njit(nogil=True, fastmath=True)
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


@cached_njit(nogil=True, fastmath=True)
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
    found, side, span = np.zeros((len(pixels), len(others), 2)), 2 * _HALF + 1, 2 * radius + 1
    patch, scores = np.empty((side, side), np.float32), np.empty((span, span), np.float32)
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
            x, y = pixels[corner]  # the patch as the other image would show it, by the inverse of that affine map
            _cut_patch(grey[image], x, y, (d / area, -c / area), (-b / area, a / area), patch)
            top, left = int(v) - radius - _HALF, int(u) - radius - _HALF
            _correlate(patch, grey[other], sizes[other], top, left, scores)
            row, column = divmod(scores.argmax(), span)
            best = scores[row, column]
            if best < _MIN_NCC or not (0 < row < span - 1 and 0 < column < span - 1):
                continue
            around = scores[row - 1 : row + 2, column - 1 : column + 2]
            dx, dy = (around[1, 2] - around[1, 0]) / 2, (around[2, 1] - around[0, 1]) / 2
            xx, yy = 2 * best - around[1, 0] - around[1, 2], 2 * best - around[0, 1] - around[2, 1]
            xy = (around[0, 2] + around[2, 0] - around[0, 0] - around[2, 2]) / 4
            cut_off, determinant = around.min() <= -1, xx * yy - xy * xy
            scores[max(row - 2, 0) : row + 3, max(column - 2, 0) : column + 3] = -1
            if cut_off or scores.max() > best - _MIN_LEAD or determinant < 1e-6:
                continue
            dx, dy = (yy * dx - xy * dy) / determinant, (xx * dy - xy * dx) / determinant  # a quadratic's peak
            if max(abs(dx), abs(dy)) < 1:
                found[corner, index, 0] = left + _HALF + column + 0.5 + dx
                found[corner, index, 1] = top + _HALF + row + 0.5 + dy
    return found


@cached_njit(nogil=True, fastmath=True)
def _correlate(patch: np.ndarray, image: np.ndarray, size: np.ndarray, top: int, left: int, scores: np.ndarray) -> None:
    """Fill `scores` with the NCC of each window from (top, left) on, and with -1 where that leaves the image."""
    side = 2 * _HALF + 1
    scores[:] = -1
    for y in range(max(top, 0), min(top + len(scores), size[0] - side + 1)):
        for x in range(max(left, 0), min(left + len(scores), size[1] - side + 1)):
            level, product, total, squares = image[y, x], np.float32(0), np.float32(0), np.float32(0)
            for row in range(side):
                line, own = image[y + row, x : x + side], patch[row]
                for column in range(side):
                    value = line[column] - level
                    product, total, squares = product + own[column] * value, total + value, squares + value * value
            scores[y - top, x - left] = product / np.sqrt(np.maximum(squares - total * total / side**2, 1e-3))
