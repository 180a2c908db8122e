"""How badly other views agree with a photo, at each of several guesses of its depth.

A guess is a whole map of inverse depths. Warping the other views by it slants each window as the surface is slanted,
and box sums then give the normalised cross-correlation (NCC). V other views, L guesses.
"""

import numpy as np

from toolkit.common.numba_cache import cached_njit, helper

RADIUS = 2  # of the square window
NO_MATCH = 0.8  # the cost where a view shows something else, or nothing
_SIDE = 2 * RADIUS + 1
# The middle pixel adds its own change of grey, as a window alone would fatten whatever stands in front.
_PER_LEVEL, _MAX_CHANGE = 0.015, 12
_LEVELS = 256  # per grey level, in the 16 bits of a packed pixel
_NOISE = 0.5  # ε: the variance of grey levels that counts as no texture


def packed(grey: np.ndarray) -> np.ndarray:
    """Each pixel of (..., H, W) with the three to its right and below, so that a bilinear look-up is one load."""
    padded = np.pad((grey * _LEVELS).astype(np.uint16), [(0, 0)] * (grey.ndim - 2) + [(0, 1), (0, 1)], "edge")
    corners = padded[..., :-1, :-1], padded[..., :-1, 1:], padded[..., 1:, :-1], padded[..., 1:, 1:]
    return np.stack(corners, -1).view(np.uint64)[..., 0]


@cached_njit(nogil=True, fastmath=True, error_model="numpy")
def matching_costs(
    grey: np.ndarray,
    photos: np.ndarray,
    sizes: np.ndarray,
    others: np.ndarray,
    transfers: np.ndarray,
    guesses: np.ndarray,
) -> np.ndarray:
    """(H, L, W) for `guesses` (L, H, W). A view's cost is 1 − (2 σ₁₂ + ε) / (σ₁² + σ₂² + 2ε), at most `NO_MATCH`.

    That is about 1 − NCC, but two bare windows match better than a bare and a textured one. The result lies halfway
    between the mean of the best two views, which occlusion spares, and that of all, which has less noise.

    All `photos` (I, H', W') are `packed`, and padded beyond their `sizes` (I, 2). `transfers` (V, 3, 4) take
    (x, y, 1, inverse depth) to homogeneous pixels of the `others` (V,). Rows stream through rings of one window's
    height, and every loop runs along a row, so that it vectorises.
    """
    (height, width), views = grey.shape, len(others)
    costs = np.empty((height, len(guesses), width), np.float32)
    means, variances = np.empty((height, width), np.float32), np.empty((height, width), np.float32)
    own, warped = np.empty((_SIDE, width), np.float32), np.empty((views, _SIDE, width), np.float32)
    in_view = np.empty((views, _SIDE, width), np.float32)
    columns, sums = np.empty((3, width + 2 * RADIUS), np.float32), np.empty((3, width), np.float32)
    best, second = np.empty(width, np.float32), np.empty(width, np.float32)
    total, count = np.empty(width, np.float32), np.empty(width, np.float32)
    places, pixels, shares = np.empty(width, np.uint32), np.empty(width, np.uint64), np.empty((2, width), np.float32)
    area, noise, worst = np.float32(1 / _SIDE**2), np.float32(_NOISE), np.float32(NO_MATCH)
    for label in range(-1, len(guesses)):  # the first pass finds the photo's own means and variances
        for row in range(-2 * RADIUS, height):
            entering, slot = min(max(row + RADIUS, 0), height - 1), (row + 2 * RADIUS) % _SIDE
            for x in range(width):
                own[slot, x] = grey[entering, x] - np.float32(128)  # smaller values round less
            for view in range(views if label >= 0 else 0):
                guess, other, inside = guesses[label, entering], others[view], in_view[view, slot]
                _project_row(transfers[view], entering, guess, sizes[other], photos.shape[2], places, shares, inside)
                _look_up(photos[other].reshape(-1), places, shares, pixels, warped[view, slot])
            if row < 0:
                continue
            mean, variance = means[row], variances[row]
            if label < 0:
                _window_sums(own, own, columns, sums)
                for x in range(width):
                    mean[x] = sums[0, x] * area
                    variance[x] = sums[1, x] * area - mean[x] * mean[x] + noise + noise
                continue
            for x in range(width):
                best[x], second[x], total[x], count[x] = worst, worst, worst, 1
            for view in range(views):
                _window_sums(own, warped[view], columns, sums)
                centre, own_centre = warped[view, (row + RADIUS) % _SIDE], own[(row + RADIUS) % _SIDE]
                inside, result = in_view[view, (row + RADIUS) % _SIDE], sums[0]
                for x in range(width):
                    theirs = result[x] * area
                    covariance, both = sums[2, x] * area - theirs * mean[x], sums[1, x] * area - theirs * theirs
                    likeness = (covariance + covariance + noise) / (both + variance[x])
                    change = abs(centre[x] - theirs - own_centre[x] + mean[x])
                    likeness -= np.float32(_PER_LEVEL) * min(change, np.float32(_MAX_CHANGE))
                    result[x] = min(np.float32(1) - likeness * inside[x], worst)
                for x in range(width):
                    best[x], second[x] = min(best[x], result[x]), min(second[x], max(best[x], result[x]))
                for x in range(width):
                    total[x], count[x] = total[x] + inside[x] * result[x], count[x] + inside[x]
            result = costs[row, label]
            for x in range(width):
                result[x] = np.float32(0.25) * (best[x] + second[x]) + np.float32(0.5) * total[x] / count[x]
    return costs


@helper(fastmath=True)
def _project_row(
    transfer: np.ndarray,
    row: int,
    guess: np.ndarray,
    size: np.ndarray,
    stride: int,
    places: np.ndarray,
    shares: np.ndarray,
    inside: np.ndarray,
) -> None:
    """Fill the last three: flat indices (W,), the bilinear shares (2, W), and 1 where the view has the pixel."""
    y, zero, half = np.float32(row + 0.5), np.float32(0), np.float32(0.5)
    u0, ux, ud = transfer[0, 1] * y + transfer[0, 2], transfer[0, 0], transfer[0, 3]
    v0, vx, vd = transfer[1, 1] * y + transfer[1, 2], transfer[1, 0], transfer[1, 3]
    w0, wx, wd = transfer[2, 1] * y + transfer[2, 2], transfer[2, 0], transfer[2, 3]
    bottom, right, step = np.float32(size[0] - 1), np.float32(size[1] - 1), np.int32(stride)
    for column in range(len(guess)):
        x = np.float32(np.int32(column)) + half
        inverse = np.float32(1) / max(w0 + wx * x + wd * guess[column], np.float32(1e-6))
        u, v = (u0 + ux * x + ud * guess[column]) * inverse - half, (v0 + vx * x + vd * guess[column]) * inverse - half
        a, b = min(max(u, zero), right), min(max(v, zero), bottom)
        i, j = np.int32(b), np.int32(a)
        places[column] = np.int32(i * step + j)
        shares[0, column], shares[1, column] = a - np.float32(j), b - np.float32(i)
        inside[column] = zero if abs(a - u) + abs(b - v) > half else np.float32(1)


@helper(fastmath=True)
def _look_up(image: np.ndarray, places: np.ndarray, shares: np.ndarray, pixels: np.ndarray, row: np.ndarray) -> None:
    for x in range(len(row)):
        pixels[x] = image[places[x]]
    corners = pixels.view(np.uint16)
    for x in range(len(row)):
        a, b = np.float32(corners[4 * x]), np.float32(corners[4 * x + 1])
        c, d = np.float32(corners[4 * x + 2]), np.float32(corners[4 * x + 3])
        top, bottom = a + shares[0, x] * (b - a), c + shares[0, x] * (d - c)
        row[x] = (top + shares[1, x] * (bottom - top)) * np.float32(1 / _LEVELS) - np.float32(128)


@helper(fastmath=True)
def _window_sums(own: np.ndarray, theirs: np.ndarray, columns: np.ndarray, sums: np.ndarray) -> None:
    """Fill `sums` (3, W) with Σ t, Σ t² and Σ t·o over each window of two rings."""
    width, totals, squares, products = own.shape[1], columns[0], columns[1], columns[2]
    for x in range(width):
        total = square = product = np.float32(0)
        for row in range(_SIDE):
            value = theirs[row, x]
            total, square, product = total + value, square + value * value, product + value * own[row, x]
        totals[x + RADIUS], squares[x + RADIUS], products[x + RADIUS] = total, square, product
    for kind in range(3):
        line, result = columns[kind], sums[kind]
        for x in range(RADIUS):
            line[x], line[width + RADIUS + x] = line[RADIUS], line[width + RADIUS - 1]
        for x in range(width):
            total = np.float32(0)
            for column in range(_SIDE):
                total += line[x + column]
            result[x] = total
