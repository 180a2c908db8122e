"""Surfaces where a sensor gave nothing, against the analytic room."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.scenes.fusion.test_fusion import CELL, LATTICE, NOISE, distances
from tests.surface import papered_room as room
from toolkit import scenes
from toolkit.meshes.extraction import extract_surface
from toolkit.meshes.guesses import is_guessed, supported_faces
from toolkit.scenes.fusion.tsdf import DepthMaps
from toolkit.scenes.fusion.volume import build_volume
from toolkit.scenes.stereo.gaps import with_gaps_filled
from toolkit.scenes.stereo.sharing import Workers

CORNER = np.array([0.9, 0.2, -0.5])  # where the floor meets a wall


def pixel_points(views):
    images, pixels = views.lattice(96)
    points = views.centres[images] + views.depth.reshape(-1, 1) * views.directions(images, pixels)
    return points.reshape(*views.depth.shape, 3)


def blind_around(centre, radius):
    views = room.views()
    known = np.linalg.norm(pixel_points(views) - centre, axis=-1) > radius
    return replace(views, depth=views.depth * known, weights=views.weights * known), ~known


def surface_of(views, planes=True):
    start = distances(build_volume(DepthMaps(views, LATTICE, NOISE), planes))
    return extract_surface(lambda points: start(points)[0], room.BOX, 99, torch.device("cpu")), start


@functools.cache
def blind_corner():
    return surface_of(blind_around(CORNER, 0.3)[0])


def test_a_floor_and_a_wall_go_on_to_meet_in_their_edge():
    def worst(mesh):
        return np.abs(room.distance(mesh.vertices[np.linalg.norm(mesh.vertices - CORNER, axis=1) < 0.3])).max()

    assert worst(blind_corner()[0]) < CELL < worst(surface_of(blind_around(CORNER, 0.3)[0], planes=False)[0])


def test_the_mesh_keeps_what_planes_support_as_a_guess_and_drops_the_ceiling_that_no_view_saw():
    mesh, start = blind_corner()
    kept = supported_faces(mesh, start, room.views().centres, lambda part: np.ones(len(part.faces), bool))
    centres = mesh.triangles_center
    inside = np.linalg.norm(centres - CORNER, axis=1) < 0.2
    assert inside.sum() > 100 and kept[inside].all() and is_guessed(centres[inside], start).all()
    assert not kept[(centres[:, 2] > 0.4) & (np.abs(centres[:, :2]) < 0.7).all(1)].any()
    assert is_guessed(centres[np.linalg.norm(centres - [-0.3, -0.3, -0.5], axis=1) < 0.15], start).mean() < 0.05


def test_only_the_floor_goes_on_where_no_camera_looks():
    def hidden(up):
        points = build_volume(DepthMaps(blind_around(CORNER, 0.3)[0], LATTICE, NOISE), up=up).hidden
        return points[np.linalg.norm(points - CORNER, axis=1) < 0.3]

    assert len(hidden(None)) > 10 and np.abs(hidden(None)[:, 2] + 0.5).max() < CELL
    assert not len(hidden(np.array([0, 0, -1.0])))


def test_planes_flatten_noise_and_leave_the_ball_round():
    views = room.views().take(slice(0, None, 3))
    noisy = replace(views, depth=views.depth * np.random.default_rng(0).normal(1, NOISE, views.depth.shape).astype("f"))

    def errors(planes):
        points = surface_of(noisy, planes)[0].vertices
        floor = (np.abs(points[:, :2] - [0.3, -0.3]) < 0.25).all(1) & (points[:, 2] < -0.4)
        ball = (np.linalg.norm(points - room.BALL, axis=1) < 0.2) & (points[:, 2] > -0.3)
        return [np.abs(room.distance(points[part])).mean() for part in (floor, ball)]

    (floor, ball), (rough_floor, plain_ball) = errors(True), errors(False)
    assert floor < 0.75 * rough_floor and ball < 1.1 * plain_ball


def filled(views, **settings):
    return with_gaps_filled(views, len(views), scenes.SceneSettings(**settings), Workers())


def test_stereo_finds_a_ball_that_the_sensor_missed_and_changes_no_measurement():
    blind, gaps = blind_around(room.BALL, 0.18)
    found, truth = filled(blind), room.views().depth
    assert np.array_equal(found.depth[~gaps], truth[~gaps]) and found.weights[gaps].max() < 0.5
    assert (np.abs(found.depth - truth)[gaps] < 0.02).mean() > 0.6
    assert not filled(blind, stereo={"gaps": False}).depth[gaps].any()


@pytest.mark.parametrize(("grey", "bridged"), [(10, True), (250, False)])
def test_a_narrow_gap_is_bridged_if_it_is_black_and_no_window(grey, bridged):
    blind, gaps = blind_around(np.array([0.3, -0.3, -0.5]), 0.03)
    blind = replace(blind, rgb=np.where(gaps[..., None], np.uint8(grey), blind.rgb))
    right = np.abs(filled(blind, stereo={"enabled": False}).depth - room.views().depth)[gaps] < 1e-3
    assert right.mean() > 0.8 if bridged else not right.any()
