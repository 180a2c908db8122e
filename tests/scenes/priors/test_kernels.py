"""The kernels of matching and fitting, against dense NumPy and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.surface import papered_room as room
from toolkit.scenes.priors import bundle_adjustment, gaps, least_squares, matching
from toolkit.scenes.priors.warps import Warps
from toolkit.scenes.thumbnails import at, overlapping_views


@pytest.mark.parametrize(("top", "left"), [(5, 7), (-3, 22), (16, -4)])
def test_the_scores_are_each_windows_correlation_and_minus_1_beyond_the_image(top, left):
    rng, size, span = np.random.default_rng(0), np.array([30, 38]), 9
    image, patch = 255 * rng.random((32, 40), np.float32), rng.random((11, 11), np.float32)
    patch = (patch - patch.mean()) / np.linalg.norm(patch - patch.mean())
    scores, expected = np.empty((span, span), np.float32), np.full((span, span), -1.0)
    matching._correlate(patch, image, size, top, left, scores, np.empty((2, 19 * 19), np.float32), np.empty((2, 19)))
    for y, x in np.ndindex(span, span):
        if 0 <= top + y <= size[0] - 11 and 0 <= left + x <= size[1] - 11:
            expected[y, x] = np.corrcoef(patch.ravel(), image[top + y :, left + x :][:11, :11].ravel())[0, 1]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_gauss_newton_step_solves_the_dense_normal_equations_alike_on_any_threads(monkeypatch):
    monkeypatch.setattr(least_squares, "_ROWS_PER_TASK", 64)
    rng, images, size, rows = np.random.default_rng(0), 4, 10, 300
    pairs = rng.permuted(np.tile(np.arange(images), (rows, 1)), axis=1)[:, :2, None]
    columns = (size * pairs + rng.integers(size, size=(rows, 2, 7))).astype(np.uint32)
    term = least_squares.Term(rng.normal(size=rows), rng.random(rows), rng.random(columns.shape, np.float32), columns)
    parameters, precision = rng.normal(size=(images, size)), np.eye(size) + 0.5
    jacobian, prior = np.zeros((rows, images * size)), np.kron(np.eye(images), precision)
    np.add.at(jacobian, (np.arange(rows)[:, None, None], columns), term.slopes)
    weighted = jacobian.T * term.weights
    expected = -np.linalg.solve(prior + weighted @ jacobian, prior @ parameters.ravel() + weighted @ term.residuals)
    steps = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        steps.append(least_squares.gauss_newton_step(parameters, precision, [term]))
    np.testing.assert_allclose(steps[0].ravel(), expected, atol=1e-3 * np.abs(expected).max())
    assert np.array_equal(*steps)


def test_the_preconditioner_inverts_each_block():
    factors, right_sides = np.random.default_rng(0).normal(size=(3, 9, 20)), np.arange(27.0).reshape(3, 9)
    blocks = factors @ factors.mT
    expected = np.linalg.solve(blocks, right_sides[..., None])[..., 0]
    np.testing.assert_allclose(least_squares.inverted(blocks[0]), np.linalg.inv(blocks[0]))
    least_squares._factorise(blocks)
    np.testing.assert_allclose(least_squares._solve(blocks, right_sides), expected)


def test_true_depth_leaves_no_gaps_and_their_slopes_predict_those_of_a_scaled_view():
    views = room.views()
    warps, neighbours = Warps.of_lines(views, np.tile([0.0, 1.0], (len(views), 1))), overlapping_views(views, 4)
    before = gaps.measure_gaps(views, warps, neighbours)
    assert len(before.sizes) > 1000 and np.median(np.abs(before.sizes)) < 1e-4
    step = np.zeros_like(warps.parameters)
    step[:, 0] = np.random.default_rng(0).normal(0, 1e-9, len(views))  # too small to move a point to another pixel
    after = gaps.measure_gaps(views, warps._replace(parameters=step), neighbours)
    predicted = (before.slopes * step.ravel()[before.columns]).sum((1, 2))
    assert np.quantile(np.abs(after.sizes - before.sizes - predicted), 0.99) < 1e-3 * np.abs(predicted).mean()


def test_a_step_of_the_poses_equals_that_of_the_full_system_by_finite_differences():
    views, rng, count = room.views().take(slice(4)), np.random.default_rng(0), 12
    corners = matching.Corners(np.repeat([0, 1, 3], 4), rng.uniform(10, 40, (count, 2)))
    point, depths = np.repeat(np.arange(count), 2), at(views.depth, *corners).astype(float)
    source = corners.images[point]
    target = (source + np.tile([1, 2], count)) % 4
    poses = np.tile(views.poses[0], (4, 1, 1))  # so that all points are in front of all cameras
    views = replace(views, poses=bundle_adjustment.moved_by(poses, rng.normal(0, 0.05, (4, 6))))

    def projected(change):
        moved = replace(views, poses=bundle_adjustment.moved_by(views.poses, change[:24].reshape(4, 6)))
        points = moved.centres[corners.images] + (depths * np.exp(change[24:]))[:, None] * moved.directions(*corners)
        return moved.project(target, points[point])[0]

    misses, weights, stiffness = rng.normal(size=(2 * count, 2)), rng.random(2 * count), np.full(24, 1e3)
    jacobian = np.column_stack([(projected(h) - projected(-h)).ravel() / 2e-6 for h in 1e-6 * np.eye(24 + count)])
    weighted = jacobian.T * weights.repeat(2)
    matrix, gradient = weighted @ jacobian + np.diag([*stiffness, *np.ones(count)]), weighted @ misses.ravel()
    expected, curvature = -np.linalg.solve(matrix, gradient), matrix.diagonal()[24:].copy()

    rays, pixels = depths[:, None] * views.directions(*corners), projected(np.zeros(24 + count)) - misses
    linearised = bundle_adjustment._reproject(point, source, target, pixels, rays, views.centres, views.projections)
    groups, slots = bundle_adjustment._groups(source, target, 4)
    known = point, source, slots, groups, rays, views.centres, weights
    equations = bundle_adjustment._pose_equations(*known, *linearised[:3])
    by_depths = corners.images, curvature, gradient[24:]
    step, coupled = bundle_adjustment._pose_step(equations, groups, *by_depths, stiffness, np.zeros(24))
    np.testing.assert_allclose([*step.ravel(), *(-(gradient[24:] + coupled) / curvature)], expected, atol=1e-7)
