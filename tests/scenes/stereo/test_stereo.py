from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy import ndimage

from tests.scenes.stereo import yard
from tests.surface import papered_room as room
from toolkit.scenes import SceneSettings, load_scene
from toolkit.scenes.capture import Capture, Shot, SparsePoints
from toolkit.scenes.depth_maps import pixel_directions, rank_correlation
from toolkit.scenes.frames import Frame, Maps
from toolkit.scenes.fusion.carving import within_masks
from toolkit.scenes.fusion.tsdf import Lattice
from toolkit.scenes.fusion.volume import Volume
from toolkit.scenes.layout import Cameras, estimated_layout
from toolkit.scenes.normalise import make_scene
from toolkit.scenes.poses import moved_by, steps_between
from toolkit.scenes.priors.correction import correct_priors
from toolkit.scenes.stereo.costs import matching_costs, packed
from toolkit.scenes.stereo.measuring import measure_depth
from toolkit.scenes.stereo.pairs import choose_neighbours, points_of_depth
from toolkit.scenes.stereo.pyramid import match_views
from toolkit.scenes.stereo.searching import Search
from toolkit.scenes.stereo.semi_global import best_labels
from toolkit.scenes.stereo.sharing import Workers
from toolkit.scenes.stereo.triangulation import triangulate_points
from toolkit.scenes.thumbnails import Thumbnails


def match(views, planes=False, folder=None):
    return match_views(views, points_of_depth(views, views.depth), 4, Workers(folder), planes)


def true_points(views):
    rays = pixel_directions(views.intrinsics[0], tuple(views.sizes[0]))
    return views.centres[:, None, None] + np.einsum("nij,hwj,nhw->nhwi", views.poses[:, :3, :3], rays, views.depth)


def test_the_costs_are_those_of_scipys_warps_and_box_filters():
    rng = np.random.default_rng(0)
    grey = ndimage.gaussian_filter(rng.uniform(0, 255, (30, 40)), 1).astype(np.float32)
    photos = np.stack([grey + rng.normal(0, noise, grey.shape) for noise in (1, 3, 9)], dtype=np.float32)
    transfers = (np.eye(3, 4) + rng.normal(0, 1, (3, 3, 4)) * [[0.01, 0.01, 0.2, 1]] * [[1], [1], [0.01]]).astype("f4")
    guesses = rng.uniform(0, 0.3, (2, 30, 40)).astype(np.float32)
    found = matching_costs(grey, packed(photos), np.tile([30, 40], (3, 1)), np.arange(3), transfers, guesses)

    def mean(values):
        return ndimage.uniform_filter(values.astype(float), 5)

    rows, columns = np.indices(grey.shape) + 0.5
    for label, guess in enumerate(guesses):
        costs = []
        for photo, transfer in zip(photos, transfers, strict=True):
            x, y, z = np.einsum("ab,bhw->ahw", transfer, [columns, rows, np.ones_like(rows), guess])
            warped = ndimage.map_coordinates(photo.astype(float), [y / z - 0.5, x / z - 0.5], order=1)
            covariance = mean(grey * warped) - mean(grey) * mean(warped)
            variances = mean(grey**2) - mean(grey) ** 2 + mean(warped**2) - mean(warped) ** 2
            change = np.abs(warped - mean(warped) - grey + mean(grey)).clip(max=12)
            costs.append((1 - (2 * covariance + 0.5) / (variances + 1) + 0.015 * change).clip(max=0.8))
        expected = np.sort(costs, 0)[:2].mean(0) / 2 + (np.sum(costs, 0) + 0.8) / 4 / 2
        np.testing.assert_allclose(found[5:-5, label, 5:-5], expected[5:-5, 5:-5], atol=2e-3)


def test_semi_global_matching_is_the_recurrence_along_four_paths():
    rng = np.random.default_rng(0)
    costs, grey = rng.random((19, 6, 23), np.float32), rng.uniform(0, 40, (19, 23)).astype(np.float32)
    apart, totals = np.abs(np.arange(6) - np.arange(6)[:, None]), np.zeros((19, 23, 6))
    for turns in range(4):
        own, shades, sums = (np.rot90(values, turns) for values in (costs.transpose(0, 2, 1), grey, totals))
        for column in range(own.shape[1]):
            path = np.zeros(6)
            for row in range(len(own)):
                jump = max(0.9 / (1 + abs(shades[row, column] - shades[row - 1, column]) / 10), 0.2)
                path = own[row, column] + (path + np.select([apart == 0, apart == 1], [0, 0.2], jump)).min(1)
                sums[row, column] += path
    labels, _, chosen = best_labels(costs, grey, 0.2, 0.9)
    assert np.array_equal(labels, totals.argmin(-1)) and (labels != costs.argmin(1)).mean() > 0.1
    assert np.array_equal(chosen, np.take_along_axis(costs, labels[:, None], 1)[:, 0])


def test_depth_is_right_to_a_fraction_of_a_pixel_and_its_spread_tells_where_it_is_not():
    views = yard.views(2)
    depths = match(views)
    known = (depths.inverse > 0) & (views.depth > 0)
    errors = np.abs(depths.inverse[known] - 1 / views.depth[known])
    assert known.sum() > 0.7 * np.count_nonzero(views.depth)
    assert np.median(errors * views.depth[known]) < 0.003 and np.mean(errors < depths.spread[known]) > 0.9
    assert rank_correlation(errors, depths.spread[known]) > 0.15


def test_planes_fill_a_bare_panel_and_not_the_sky():
    views = yard.views()
    panel, sky = yard.on_panel(true_points(views)), ndimage.binary_erosion(views.depth == 0, np.ones((1, 9, 9)))
    plain, filled = match(views), match(views, planes=True)
    right = [np.mean(np.abs(depths.z()[panel] / views.depth[panel] - 1) < 0.02) for depths in (plain, filled)]
    assert right[0] < 0.5 and right[1] > 0.8 and np.mean(filled.inverse[sky] > 0) < 0.01
    assert np.median(filled.spread[panel]) > 2 * np.median(filled.spread[plain.inverse > 0])


def test_photos_may_differ_in_size_and_masked_pixels_get_no_depth():
    small, large = yard.views(), yard.views(2)
    rgb, depth, usable = large.rgb.copy(), large.depth.copy(), large.usable.copy()
    rgb[3], depth[3], usable[3], usable[:, 150:, :50] = 0, 0, False, False
    rgb[3, :90, :120], depth[3, :90, :120], usable[3, :90, :120] = small.rgb[3], small.depth[3], True
    sizes, intrinsics = large.sizes.copy(), large.intrinsics.copy()
    sizes[3], intrinsics[3] = small.sizes[3], small.intrinsics[3]
    found = match(Thumbnails(rgb, usable, depth, depth, sizes, intrinsics, large.poses)).z()
    assert not found[~usable].any()
    for image in (2, 3):
        assert np.mean(np.abs(found[image][depth[image] > 0] / depth[image][depth[image] > 0] - 1) < 0.02) > 0.65


def test_a_videos_neighbours_are_chosen_by_angle_and_not_by_number():
    poses = np.tile(np.eye(4), (200, 1, 1))
    poses[:, 0, 3] = 0.01 * np.arange(200)
    blank = np.zeros((200, 1, 1))
    views = Thumbnails(
        blank, blank, blank, blank, np.tile(yard.SIZE, (200, 1)), np.tile(yard.INTRINSICS, (200, 1, 1)), poses
    )
    wall = np.random.default_rng(0).uniform([-1, -0.8, 2], [1, 0.8, 2], (100, 3))
    offsets = 0.01 * (choose_neighbours(views, list(wall + poses[:, None, :3, 3]), 2, 10)[100] - 100)
    assert (np.abs(np.degrees(np.arctan(np.abs(offsets) / 2)) - 11) < 3).all() and offsets.prod() < 0


def test_a_stop_keeps_the_finished_views_for_the_same_photos_alone(tmp_path, monkeypatch):
    views, searched, search = yard.views(), [], Search.depth_of

    def stopping(self, image):
        if image == stop:
            raise KeyboardInterrupt
        searched.append(image)
        return search(self, image)

    whole, stop = match(views), 5
    monkeypatch.setattr(Search, "depth_of", stopping)
    with pytest.raises(KeyboardInterrupt):
        match(views, folder=tmp_path)
    stop = None
    assert np.array_equal(match(views, folder=tmp_path), whole) and sorted(searched) == list(range(8))
    match(replace(views, rgb=views.rgb // 2), folder=tmp_path)
    assert len(searched) == 16


@pytest.mark.parametrize(("unit", "shift"), [(1e-3, 0), (1e3, 0), (1, 5e6)])
def test_poses_without_points_get_their_box_from_the_photos_in_any_unit_and_place(unit, shift):
    cameras = yard.views().poses.copy()
    cameras[:, :3, 3] = cameras[:, :3, 3] * unit + shift
    scene = load_scene(yard.write("scene", cameras))
    points = (trimesh.transform_points(scene.points.positions, scene.to_world) - shift) / unit
    assert np.median(yard.distance(points)) < 0.02
    corners = trimesh.transform_points(
        np.array([[-1.5, 0, 0], [1.5, 0, yard.ROOF]]) * unit + shift, np.linalg.inv(scene.to_world)
    )
    assert (np.abs(corners) < scene.box[1]).all() and scene.scale < 4.5 * unit


def test_poor_poses_are_adjusted_before_the_photos_are_matched():
    true = yard.views(2).poses
    given = moved_by(true, np.random.default_rng(0).normal(0, [0.006] * 3 + [0] * 3, (8, 6)))
    settings = SceneSettings(path=yard.write("scene", given, 2), held_out=0)
    scene, shares = load_scene(settings), {}
    for adjust in (False, True):
        changed = SceneSettings(priors={"adjust_poses": adjust})
        views = measure_depth(scene, changed, None, Workers()).views
        shares[adjust] = np.mean(np.abs(views.depth * scene.scale - yard.views(2).depth) < 0.01 * yard.views(2).depth)
    turns = [steps_between(poses, true)[:, :3].std(0).sum() for poses in (given, scene.to_world @ views.poses)]
    assert turns[1] < turns[0] / 2 and shares[True] > 1.3 * shares[False]


def test_stereo_removes_a_dent_from_priors_and_they_fill_the_panel_that_it_lacks():
    settings, true = SceneSettings(path=yard.write("scene", zoom=4), held_out=0), yard.views(4)
    scene, points = load_scene(settings), true_points(true)
    dent = np.linalg.norm(points - [0.7, 0, 1.2], axis=-1) < 0.15

    def with_prior(frame, depth, dented):
        maps = frame.load()._replace(
            prior_depth=2 + 0.5 * depth * (1 + np.float32(0.04) * dented), prior_mask=depth > 0
        )
        return replace(frame, load=lambda: maps)

    scene = replace(scene, training_frames=list(map(with_prior, scene.frames, true.depth, dent)))
    correction = correct_priors(Thumbnails.of(scene.training_frames, False), scene.points.positions, False)
    joined = measure_depth(scene, settings, correction, Workers()).views

    def error(views, where):
        return np.median(np.abs(views.depth[where] * scene.scale / true.depth[where] - 1))

    assert error(joined, dent) < 0.005
    assert error(joined, yard.on_panel(points)) < 0.005


def test_an_objects_box_holds_it_though_all_sparse_points_lie_on_the_floor():
    views = room.views()
    shots = [Shot(str(i), rgb, views.poses[i], lambda _: room.INTRINSICS) for i, rgb in enumerate(views.rgb)]
    floor = np.random.default_rng(0).uniform([-0.3, -0.3, -0.5], [0.3, 0.3, -0.5], (500, 3))
    scene = make_scene(Capture("", None, shots, points=SparsePoints(floor, np.ones(500))), SceneSettings())
    top = trimesh.transform_points([room.BALL + np.array([0, 0, room.BALL_RADIUS])], np.linalg.inv(scene.to_world))
    assert scene.mode == "object" and (np.abs(top) < scene.box[1]).all()


def test_photos_from_one_place_do_not_hide_the_others_baselines():
    scene = load_scene(SceneSettings(path=yard.write("scene"), stereo={"enabled": False}))
    points = triangulate_points(3 * scene.frames).positions
    assert np.median(yard.distance(trimesh.transform_points(points, scene.to_world))) < 0.03


def test_shuffled_poses_give_no_depth():
    settings = SceneSettings(path=yard.write("scene", yard.views().poses[[3, 0, 6, 1, 7, 2, 5, 4]]), held_out=0)
    assert measure_depth(load_scene(settings), settings, None, Workers()) is None


def test_a_plain_shaded_ball_is_left_to_training_from_a_sphere():
    frames = []
    for pose in yard.views().poses:
        rays = trimesh.unitize(pixel_directions(yard.INTRINSICS, yard.SIZE).reshape(-1, 3)) @ pose[:3, :3].T
        along = rays @ (offset := [0, 0, 1] - pose[:3, 3])
        square = 1 + along**2 - offset @ offset
        normals = rays * (along - np.sqrt(square.clip(min=0)))[:, None] - offset
        grey = np.where(square > 0, 120 + 90 * normals @ [0.5, -0.5, 0.7], 255).astype(np.uint8)
        maps = Maps(grey.reshape(*yard.SIZE, 1).repeat(3, 2))
        frames.append(Frame("", yard.SIZE, yard.INTRINSICS, pose, lambda maps=maps: maps))
    assert triangulate_points(frames) is None


def test_masks_cut_a_volume_down_to_the_object_even_if_one_is_wrong():
    frames = []
    for pose in room.poses(8):
        rays = trimesh.unitize(pixel_directions(room.INTRINSICS, room.SIZE).reshape(-1, 3)) @ pose[:3, :3].T
        mask = np.linalg.norm(np.cross(rays, room.BALL - pose[:3, 3]), axis=1) < room.BALL_RADIUS
        maps = Maps(None, object_mask=np.roll(mask, 30 * (not frames)).reshape(room.SIZE).astype(np.float32))
        frames.append(Frame("", room.SIZE, room.INTRINSICS, pose, lambda maps=maps: maps))
    lattice = Lattice.over(room.BALL + np.array([[-0.24] * 3, [0.239] * 3]), 0.02)
    blocks, solid = np.argwhere(np.ones(lattice.blocks)), -np.ones((27, 9, 9, 9), np.float32)
    carved = within_masks(Volume(lattice, -np.ones((4, 4, 4), np.float32), blocks, solid, np.zeros((0, 3))), frames)
    points = lattice.origin + 0.02 * (8 * blocks[:, None] + np.argwhere(np.ones((9, 9, 9))))
    radii, values = np.linalg.norm(points - room.BALL, axis=-1), carved.fine.reshape(27, -1)
    assert (values[radii < 0.14] < 0).all() and np.mean(values[radii > 0.22] > 0) > 0.9


def test_each_setting_acts():
    scene = load_scene(SceneSettings(path=yard.write("scene", zoom=3), frames=(2, 3, 4, 5)))

    def depth(**stereo):
        return measure_depth(scene, SceneSettings(stereo=stereo), None, Workers()).views.depth

    plain = depth()
    assert plain.shape[2] == 360 and depth(megapixels=4 * 340 * 255e-6).shape[2] == 340
    assert np.count_nonzero(depth(planes=False)) < 0.95 * np.count_nonzero(plain)
    assert not np.array_equal(depth(neighbours=1), plain)


def test_photos_that_show_nothing_alike_give_no_depth():
    settings = SceneSettings(path=yard.write("scene"), held_out=0)
    scene, rng = load_scene(settings), np.random.default_rng(0)
    noise = [f.load()._replace(rgb=rng.integers(255, size=(*yard.SIZE, 3), dtype=np.uint8)) for f in scene.frames]
    frames = [replace(frame, load=lambda maps=maps: maps) for frame, maps in zip(scene.frames, noise, strict=True)]
    assert measure_depth(replace(scene, training_frames=frames), settings, None, Workers()) is None


@pytest.mark.parametrize(("degrees", "holds_the_table"), [(360, False), (100, True)])
def test_a_walk_around_an_object_spends_the_box_on_it_and_an_arc_keeps_what_is_beside_it(degrees, holds_the_table):
    frames = []
    for turn in np.radians(np.arange(12) * degrees / 12):
        forward = -np.array([np.cos(turn), np.sin(turn), 0.5])
        right = np.cross(forward, [0, 0, 1])
        axes = trimesh.unitize([right, np.cross(forward, right), forward]).T
        pose = np.block([[axes, -2 * forward[:, None]], [0, 0, 0, 1]])
        frames.append(Frame("", yard.SIZE, np.diag([1.5, 1.5, 1]) @ yard.INTRINSICS, pose, None))
    rng = np.random.default_rng(0)
    points = np.vstack([rng.uniform(-0.3, 0.3, (500, 3)), rng.uniform([-1.8, -1.8, -0.3], [1.8, 1.8, -0.3], (2000, 3))])
    layout = estimated_layout(Cameras(frames), points, False, None, 1, stereo=True)
    half_side = np.linalg.norm(layout.from_cube[:3, 0])
    assert layout.mode == "object" and half_side > 0.5 and (half_side > 1.8) == holds_the_table
