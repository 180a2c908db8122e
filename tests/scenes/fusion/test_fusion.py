import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from tests.surface import papered_room as room
from toolkit import InputError, scenes, surface
from toolkit.scenes.fusion.ray_casting import fused_depths
from toolkit.scenes.fusion.thin_parts import find_thin_parts
from toolkit.scenes.fusion.tsdf import DepthMaps, Lattice
from toolkit.scenes.fusion.volume import Volume, _smoothed, build_volume, with_thin_parts
from toolkit.surface.fields.fused_start import DistanceLattice, FusedField

CELL, NOISE = 0.02, 0.007
LATTICE = Lattice.over(room.BOX, CELL)


def fuse(views):
    return build_volume(DepthMaps(views, LATTICE, NOISE))


@functools.cache
def exact_volume():
    return fuse(room.views())


def distances(volume):
    lattice = DistanceLattice(LATTICE)
    lattice.fill(volume, room.views().poses)
    return lattice


def seen_points(share=1.0):
    """Along the pixels' rays, at a share of the way to the surface."""
    views = room.views()
    images, pixels = views.lattice(24)
    depths = share * views.depth[images, *pixels.astype(int).T[::-1]]
    return views.centres[images] + depths[:, None] * views.directions(images, pixels)


@pytest.mark.parametrize(("share", "tolerance"), [(1.0, 0.2 * CELL), (0.98, 0.3 * CELL), (0.7, 3 * CELL)])
def test_fused_distances_are_the_rooms_at_its_surface_and_far_from_it(share, tolerance):
    points = seen_points(share)
    found = distances(exact_volume())(torch.tensor(points).float())[0].numpy()
    assert np.quantile(np.abs(found - room.distance(points)), 0.9) < tolerance


def test_noise_averages_out_and_depth_without_confidence_is_left_out():
    views, rng = room.views(), np.random.default_rng(0)
    depth, weights = views.depth * rng.normal(1, NOISE, views.depth.shape).astype(np.float32), views.weights.copy()
    depth[::2, :30], weights[::2, :30] = 0.3, 0
    volume = fuse(replace(views, depth=depth, weights=weights))
    assert np.abs(room.distance(volume.surface)).max() < 2 * CELL
    found = distances(volume)(torch.tensor(seen_points()).float())[0]
    assert found.abs().median() < np.median(np.abs(depth - views.depth)[weights > 0]) / 4


def test_depth_that_lies_outside_the_box_gives_no_volume():
    assert fuse(replace(room.views(), depth=50 * room.views().depth)) is None


def test_the_fused_surface_casts_the_true_depth():
    errors = np.abs(fused_depths(exact_volume(), room.views()) - room.views().depth)
    assert np.quantile(errors, 0.9) < 0.4 * CELL


def test_the_photos_show_a_pole_that_the_depth_lacks_and_none_where_there_is_none():
    points = find_thin_parts(room.views(pole=True), CELL, NOISE)
    assert KDTree(points).query(room.POLE_AXIS)[0].max() < 1.5 * CELL
    assert np.quantile(np.linalg.norm(points[:, :2] - room.FOOT[:2], axis=1), 0.95) < room.POLE_RADIUS + CELL
    axis = torch.tensor(room.POLE_AXIS).float()
    before, after = (distances(volume)(axis)[0] for volume in (exact_volume(), with_thin_parts(exact_volume(), points)))
    assert before.min() > 2 * CELL and after.max() < 0
    assert not len(find_thin_parts(room.views(), CELL, NOISE))


def test_changes_of_exposure_are_no_thin_parts():
    views = room.views()
    gains = np.random.default_rng(0).uniform(0.5, 1, (len(views), 1, 1, 3))
    assert not len(find_thin_parts(replace(views, rgb=(views.rgb * gains).astype(np.uint8)), CELL, NOISE))


def field(**options):
    grid = surface.HashGrid(levels=2, coarsest=4, finest=8, log2_rows=8, kernels="plain")
    return FusedField(LATTICE, grid, width=8, depth=1, features=2, octaves=0, **options)


def test_a_field_starts_as_its_fusion_and_its_gradient_is_autograds():
    sdf, points = field(), torch.tensor(seen_points(0.97)).float().requires_grad_()
    sdf.start_from(exact_volume(), room.views().poses)
    assert torch.equal(sdf.distance(points), distances(exact_volume())(points)[0])
    torch.nn.init.normal_(sdf.to_sdf.weight)
    values, gradients, _ = sdf(points)
    torch.testing.assert_close(values, sdf.distance(points))
    torch.testing.assert_close(gradients, torch.autograd.grad(values.sum(), points)[0], atol=1e-3, rtol=1e-3)


def test_a_saved_field_needs_no_fusion():
    saved, loaded, points = field(), field(), torch.rand(100, 3) * 3 - 1.5
    saved.start_from(with_thin_parts(exact_volume(), room.POLE_AXIS), room.views().poses)
    loaded.load_state_dict(saved.state_dict())
    assert loaded.cell == CELL and torch.equal(loaded.distance(points), saved.distance(points))


def test_a_depth_at_the_horizon_is_not_searched_for():
    views = room.views()
    assert not fused_depths(fuse(views), replace(views, depth=views.depth * np.float32(1e15))).any()


def test_the_cell_follows_the_viewing_distance_the_budget_or_the_setting():
    def cell(**fusion):
        scene = scenes.load_scene(scenes.SceneSettings(path="scene", fusion=fusion))
        return scene.cell and scene.cell * scene.scale

    room.write("scene", sensor_factor=1)
    assert cell() == pytest.approx(np.median(room.views().depth) / room.INTRINSICS[0, 0], rel=0.1)
    seen_area = 1.8**2 + 4 * 1.8 * 0.8
    assert cell(max_cells=2000) == pytest.approx(np.sqrt(seen_area / 2000), rel=0.35)
    assert cell(cell_size=0.031) == pytest.approx(0.031) and cell(enabled=False) is None
    with pytest.raises(InputError, match=r"cell_size=0\.0001 would give"):
        cell(cell_size=1e-4)


def test_smoothing_across_blocks_equals_a_binomial_blur_of_the_whole_lattice():
    whole, blocks = np.random.default_rng(0).random((17, 17, 17), np.float32), np.argwhere(np.ones((2, 2, 2)))

    def cut(values):
        return np.stack([values[x : x + 9, y : y + 9, z : z + 9] for x, y, z in 8 * blocks])

    volume = Volume(Lattice(np.zeros(3), 1.0, (2, 2, 2)), np.zeros((3, 3, 3)), blocks, cut(whole), np.zeros((0, 3)))
    for axis in range(3):
        planes = np.moveaxis(whole, axis, 0)
        planes[1:-1] = (planes[:-2] + 2 * planes[1:-1] + planes[2:]) / 4
    np.testing.assert_allclose(_smoothed(volume, np.ones_like(volume.fine)).fine, cut(whole), atol=1e-6)
