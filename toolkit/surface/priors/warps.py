"""The smooth correction of each image's depth prior, fitted to sparse points and to the other images.

    log z = log z₀ + θ₀ + θ₁ log(z₀ / m) + θ₂ (m / z₀ − 1) + grid(x, y)

z₀ is the prior after a scale and a shift, m its median, and the grid is bilinear. I images, N samples.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from toolkit.surface.cameras.thumbnails import Thumbnails, at
from toolkit.surface.priors.bundle_adjustment import Anchors, sparse_rows

_CURVE, _GRID = 3, (10, 12)
PARAMETERS = _CURVE + _GRID[0] * _GRID[1]
_CURVE_SPREADS = 0.3, 0.05, 0.2
_SAMPLES_ACROSS = 24
# A prior's errors are alike at nearby pixels, and each pixel meets many views, so gaps are not independent evidence.
_GAP_SHARE = 0.05
_BEND_LENGTH, _ROUGHNESS = 0.2, 0.3  # as shares of the image's side, and of the bends' size


class Warps(NamedTuple):
    lines: np.ndarray  # (I, 2): z₀ = offset + gain · prior; zeros for an image that has none
    medians: np.ndarray  # (I,) m
    parameters: np.ndarray  # (I, PARAMETERS) θ, then the grid by rows

    @classmethod
    def of_lines(cls, priors: Thumbnails, lines: np.ndarray) -> "Warps":
        known = (
            depth[::4, ::4][weights[::4, ::4] > 0] for depth, weights in zip(priors.depth, priors.weights, strict=True)
        )
        medians = lines[:, 0] + lines[:, 1] * [np.median(values) if len(values) else 0 for values in known]
        return cls(
            lines * (medians > 0)[:, None], np.where(medians > 0, medians, 1), np.zeros((len(lines), PARAMETERS))
        )

    def depth(self, image: int, prior: np.ndarray) -> np.ndarray:
        """The corrected z-depth of a whole prior (H, W) of any size."""
        ratio = self._ratio(image, prior).astype(np.float32)
        theta, grid = self.parameters[image, :_CURVE], self.parameters[image, _CURVE:].reshape(_GRID)
        down, across = (
            (1 - np.abs(((np.arange(size) + 0.5) / size * (nodes - 1))[:, None] - np.arange(nodes))).clip(min=0)
            for size, nodes in zip(prior.shape, _GRID, strict=True)
        )
        change = theta[0] + theta[1] * np.log(ratio) + theta[2] * _bend(ratio) + down @ grid @ across.T
        return (self.medians[image] * ratio * np.exp(change) * self.lines[image].any()).astype(np.float32)

    def applied(self, priors: Thumbnails) -> Thumbnails:
        depth = np.zeros_like(priors.depth)
        for image, (height, width) in enumerate(priors.sizes):
            depth[image, :height, :width] = self.depth(image, priors.depth[image, :height, :width])
        return replace(priors, depth=depth * (priors.weights > 0), weights=priors.weights * (depth > 0))

    def sample(self, priors: Thumbnails, images: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, ...]:
        """Corrected depths (N,), and the values and columns (N, 7) of the log depth's derivative by all parameters."""
        ratio = self._ratio(images, at(priors.depth, images, pixels))
        place = (pixels / priors.sizes[images, ::-1]).clip(0, 1 - 1e-9) * (np.array(_GRID[::-1]) - 1)
        (u, v), node = (place % 1).T, place.astype(int) @ [1, _GRID[1]] + _CURVE
        curve, grid = (
            (np.ones_like(u), np.log(ratio), _bend(ratio)),
            ((1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v),
        )
        columns = np.array([0, 1, 2, 0, 1, _GRID[1], _GRID[1] + 1]) + node[:, None] * (np.arange(7) >= _CURVE)
        values, columns = np.column_stack([*curve, *grid]), columns + PARAMETERS * images[:, None]
        return (
            self.medians[images] * ratio * np.exp((values * self.parameters.ravel()[columns]).sum(1)),
            values,
            columns,
        )

    def _ratio(self, images: np.ndarray | int, prior: np.ndarray) -> np.ndarray:
        return ((self.lines[images, 0] + self.lines[images, 1] * prior) / self.medians[images]).clip(0.05, 50)


def _bend(ratio: np.ndarray) -> np.ndarray:
    return 1 / ratio.clip(min=0.25) - 1


class Gaps(NamedTuple):
    """Point-to-plane distances between the surfaces of two images, as shares of the depth."""

    sizes: np.ndarray  # (N,)
    images: np.ndarray  # (N,) the first of the two
    jacobian: sparse.csr_array


def measure_gaps(priors: Thumbnails, warps: Warps, neighbours: np.ndarray, shift: int = 0) -> Gaps:
    images, pixels = priors.lattice(_SAMPLES_ACROSS)
    pixels = pixels + np.random.default_rng(shift).integers(-3, 4, pixels.shape) * bool(shift)
    steps = max(max(priors.depth.shape[1:]) // 100, 1) * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    samples = [warps.sample(priors, images, pixels + step) for step in steps]
    rays = np.stack(
        [z[:, None] * priors.directions(images, pixels + step) for (z, *_), step in zip(samples, steps, strict=True)]
    )
    normals = np.cross(rays[1] - rays[2], rays[3] - rays[4])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-30)
    facing = np.abs((normals * rays[0]).sum(1)) > 0.2 * np.linalg.norm(rays[0], axis=1)  # and not across an edge
    known = np.all([at(priors.weights, images, pixels + step) > 0 for step in steps], 0)
    own, slot = np.nonzero((facing & known & warps.lines[images].any(1))[:, None] & (neighbours[images] >= 0))

    others, points = neighbours[images[own], slot], priors.centres[images[own]] + rays[0, own]
    there, _, inside = priors.project(others, points)
    same_side = ((points - priors.centres[others]) * normals[own]).sum(1) * (normals * rays[0]).sum(1)[own] > 0
    seen = inside & same_side & (at(priors.weights, others, there) > 0) & warps.lines[others].any(1)
    own, others, points, there = own[seen], others[seen], points[seen], np.floor(there[seen]) + 0.5
    depths, values, columns = (part[own] for part in samples[0])
    their_depths, their_values, their_columns = warps.sample(priors, others, there)
    their_rays, normals = their_depths[:, None] * priors.directions(others, there), normals[own]

    # Dividing by the mean depth, in the derivative too, keeps the fit unbiased: noise would shrink absolute gaps.
    mean = (depths + their_depths) / 2
    sizes = (normals * (points - priors.centres[others] - their_rays)).sum(1) / mean
    by_own = ((normals * rays[0, own]).sum(1) - sizes * depths / 2) / mean
    by_theirs = (-(normals * their_rays).sum(1) - sizes * their_depths / 2) / mean
    slopes = np.hstack([by_own[:, None] * values, by_theirs[:, None] * their_values])
    return Gaps(sizes, images[own], sparse_rows(slopes, np.hstack([columns, their_columns]), warps.parameters.size))


def typical_size(residuals: np.ndarray) -> float:
    """A standard deviation that ignores outliers."""
    return max(1.48 * float(np.median(np.abs(residuals))), 1e-3) if len(residuals) else 0.05


def fit_warps(
    priors: Thumbnails, warps: Warps, anchors: Anchors, neighbours: np.ndarray, freedom: float, steps: int
) -> tuple[Warps, Gaps]:
    """Gauss-Newton with Cauchy losses whose widths follow the residuals. `freedom` is the grids' standard deviation."""
    anchors = Anchors(*(values[warps.lines[anchors.images].any(1)] for values in anchors))
    precision, count = _prior_precision(freedom), len(priors)
    regulariser = sparse.kron(sparse.eye_array(count), precision, format="csr")
    for step in range(steps):
        gaps = measure_gaps(priors, warps, neighbours, step)
        depths, values, columns = warps.sample(priors, anchors.images, anchors.pixels)
        misses = np.log(depths / anchors.depths)
        terms = [
            (gaps.jacobian, gaps.sizes, typical_size(gaps.sizes) ** 2, _GAP_SHARE),
            (
                sparse_rows(values, columns, warps.parameters.size),
                misses,
                typical_size(misses) ** 2 + anchors.spreads**2,
                1,
            ),
        ]
        matrix, gradient = regulariser, regulariser @ warps.parameters.ravel()
        for jacobian, residuals, variance, share in terms:
            weighted = jacobian.T.tocsr() @ sparse.diags_array(
                share / variance / (1 + residuals**2 / (4 * variance)) ** 2
            )
            matrix, gradient = matrix + weighted @ jacobian, gradient + weighted @ residuals
        warps = warps._replace(parameters=warps.parameters - _solve(matrix, gradient).reshape(count, -1))
    return warps, measure_gaps(priors, warps, neighbours)


def _prior_precision(freedom: float) -> np.ndarray:
    """The grid is a Gaussian process: mostly broad bends, and some change from node to node."""
    nodes = np.stack(np.meshgrid(*(np.linspace(0, 1, count) for count in _GRID), indexing="ij"), -1).reshape(-1, 2)
    squares = ((nodes[:, None] - nodes) ** 2).sum(-1)
    covariance = np.zeros((PARAMETERS, PARAMETERS))
    covariance[:_CURVE, :_CURVE] = np.diag(np.square(_CURVE_SPREADS))
    covariance[_CURVE:, _CURVE:] = freedom**2 * (
        np.exp(-squares / (2 * _BEND_LENGTH**2)) + _ROUGHNESS**2 * np.eye(len(nodes))
    )
    return np.linalg.inv(covariance)


def _solve(matrix: sparse.csr_array, right_side: np.ndarray) -> np.ndarray:
    """Conjugate gradients, preconditioned by each image's own block."""
    starts = range(0, len(right_side), PARAMETERS)
    inverses = np.linalg.inv([matrix[i : i + PARAMETERS, i : i + PARAMETERS].toarray() for i in starts])
    blocks = LinearOperator(matrix.shape, lambda x: (inverses @ x.reshape(-1, PARAMETERS, 1)).ravel())
    return cg(matrix, right_side, rtol=1e-4, maxiter=100, M=blocks)[0]
