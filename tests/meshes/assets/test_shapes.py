from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trimesh

from tests.surface import painted_room as room
from tests.surface.papered_room import BALL, BALL_RADIUS, distance
from toolkit import InputError
from toolkit.meshes.assets.atlas import unwrap
from toolkit.meshes.assets.decimation import decimate
from toolkit.meshes.assets.selection import box_planes, cut, looked_at_object, without_crumbs
from toolkit.meshes.assets.solid import solid_mesh
from toolkit.meshes.assets.texture import textured
from toolkit.meshes.coloring import Painter
from toolkit.meshes.extraction import extract_surface, keep_faces
from toolkit.meshes.raster import rasterize

CUBE, CPU = np.array([[-1.0] * 3, [1.0] * 3]), torch.device("cpu")


def field(function):
    return SimpleNamespace(distance=function, device=CPU, start=None)


def floor_and_rod(points):
    rod = torch.maximum((points[:, :2] - 0.03).norm(dim=-1) - 0.025, points[:, 2] - 0.5)
    return torch.minimum(points[:, 2] + 0.503 + 0.1 * points[:, 0], rod)


def test_decimation_keeps_a_floor_flat_and_whole_and_a_rod_standing():
    dense = extract_surface(floor_and_rod, CUBE, 128, CPU)
    few = decimate(dense, 600, 2 / 128)
    points = trimesh.sample.sample_surface(few, 20_000, seed=0)[0]
    assert len(few.faces) <= 600 < len(dense.faces) / 50 and few.area == pytest.approx(dense.area, rel=0.01)
    assert floor_and_rod(torch.tensor(points)).abs().quantile(0.99) < 0.004
    assert few.body_count == 1 and few.bounds[1, 2] == pytest.approx(0.5, abs=0.02)


def test_crumbs_go_by_size_and_a_thin_long_part_stays():
    parts = [trimesh.creation.box(sides) for sides in ([3, 3, 0.1], [0.01, 0.01, 1], [0.2, 0.2, 0.2])]
    mesh = trimesh.util.concatenate(parts)
    assert [len(without_crumbs(mesh, size).faces) for size in (0, 0.5, 2, 99)] == [36, 24, 12, 12]


def test_a_crop_has_straight_edges_in_the_upright_frame():
    from_cube = trimesh.transformations.rotation_matrix(0.4, [0, 0, 1]) @ np.diag([2.0, 2, 2, 1])
    cropped = cut(room.mesh(), box_planes([0.3, -1, -2, 1.2, 0.5, -0.95], from_cube)).apply_transform(from_cube)
    np.testing.assert_allclose(cropped.bounds[:, :2], [[0.3, -1], [1.2, 0.5]], atol=1e-9)
    assert cropped.area == pytest.approx(0.9 * 1.5, rel=0.005)


def test_the_object_is_what_the_cameras_look_at_and_not_the_largest_part():
    mesh, planes, height = looked_at_object(room.mesh(), room.frames(), room.CELL / 2)
    assert np.abs(np.linalg.norm(mesh.vertices - BALL, axis=1) - BALL_RADIUS).max() < 0.01
    assert mesh.area == pytest.approx(4 * np.pi * BALL_RADIUS**2, rel=0.05)
    np.testing.assert_allclose(planes, [[0, 0, 1, 0.5 - room.CELL]], atol=0.005)
    assert height == pytest.approx(room.CELL)


def box(points, centre, half_sides):
    beyond = (points - torch.tensor(centre)).abs() - torch.tensor(half_sides)
    return beyond.clamp(min=0).norm(dim=-1) + beyond.amax(-1).clamp(max=0)


def ball(points):
    return points.norm(dim=-1) - 0.5


def test_half_a_seen_ball_prints_full_with_a_flat_base_whatever_the_sdf_guesses_within():
    tunnelled = field(lambda points: torch.maximum(ball(points), -box(points, [0.0, 0, 0], [0.15, 0.15, 0.2])))
    plane = np.array([[0, 0, 1.0, 0]])
    body = solid_mesh(cut(extract_surface(ball, CUBE, 40, CPU), plane), tunnelled, plane, 0.05, faces=5000)
    assert body.is_volume and body.body_count == 1 and 2500 < len(body.faces) <= 5000
    assert body.bounds[0, 2] == pytest.approx(0, abs=1e-3)
    assert body.volume == pytest.approx(2 / 3 * np.pi * 0.5**3, rel=0.02)


def test_a_ball_whose_back_no_camera_saw_is_full_up_to_the_rim():
    seen = extract_surface(ball, CUBE, 80, CPU)
    body = solid_mesh(keep_faces(seen, seen.triangles_center[:, 0] < 0.3), field(ball), np.empty((0, 4)), 0.025)
    cap = np.pi * 0.2**2 * (0.5 - 0.2 / 3)
    assert (
        body.is_volume
        and body.volume == pytest.approx(4 / 3 * np.pi * 0.5**3 - cap, rel=0.03)
        and body.bounds[1, 0] < 0.36
    )
    assert ball(torch.tensor(body.vertices[body.vertices[:, 0] < 0.25])).abs().max() < 0.002


def test_a_stool_seen_from_above_gets_a_thin_seat_and_legs_that_reach_the_ground():
    def stool(points):
        legs = box(torch.column_stack([points[:, :2].abs(), points[:, 2]]), [0.44, 0.44, -0.3], [0.04, 0.04, 0.7])
        return torch.minimum(legs, box(points, [0, 0, 0.4], [0.5, 0.5, 0.02]))

    with_a_block = field(lambda points: torch.minimum(stool(points), box(points, [0, 0, 0.1], [0.35, 0.35, 0.3])))
    plane, whole = np.array([[0, 0, 1.0, 0.45]]), extract_surface(stool, CUBE, 90, CPU)
    seen = cut(keep_faces(whole, whole.face_normals[:, 2] > -0.5), plane)
    body = solid_mesh(seen, with_a_block, plane, 2 / 90, sunk=0.05)
    assert body.is_volume and body.body_count == 1
    assert body.vertices[np.abs(body.vertices[:, :2]).max(1) < 0.38, 2].min() > 0.32
    feet = body.vertices[body.vertices[:, 2] < -0.495]
    assert len(np.unique(np.sign(feet[:, :2]), axis=0)) == 4 and feet[:, 2].min() == pytest.approx(-0.5, abs=1e-3)
    assert np.abs(np.abs(feet[:, :2]) - 0.44).max() < 0.045
    assert decimate(body, 1000, 2 / 90).is_watertight


def test_a_room_prints_as_walls_around_its_space():
    inside = field(lambda points: torch.tensor(distance(points.numpy())).float())
    body = solid_mesh(room.mesh(), inside, np.empty((0, 4)), room.CELL, wall=0.08, faces=30_000)
    assert body.is_volume and 0.5 < body.volume < 1.5


def test_charts_do_not_overlap_and_follow_the_wanted_density():
    mesh = decimate(room.mesh(), 4000, room.CELL)
    near = mesh.triangles_center[:, 0] > 0
    atlas = unwrap(mesh, np.where(near, 0.005, 0.02), 512)
    assert max(atlas.size) <= 512 and len(atlas.faces) == len(mesh.faces)
    flat = trimesh.Trimesh(
        np.column_stack([atlas.positions, np.ones(len(atlas.positions))]), atlas.faces, process=False
    )
    covered = (rasterize(np.asarray(flat.vertices), atlas.faces, *atlas.size, True)[1] >= 0).sum()
    assert covered == pytest.approx(flat.area, rel=0.02) and covered > 0.3 * np.prod(atlas.size)
    spatial = trimesh.Trimesh(mesh.vertices[atlas.originals], atlas.faces, process=False)
    density, x = flat.area_faces / spatial.area_faces, spatial.triangles_center[:, 0]
    assert spatial.area == pytest.approx(mesh.area) and np.median(density[x > 0.5]) > 3 * np.median(density[x < -0.5])


def test_a_texture_holds_detail_that_its_few_faces_cannot():
    dense = room.mesh()
    asset = textured(decimate(dense, 500, room.CELL), dense, Painter(dense, room.frames(), room.CELL, True), 1024)
    asset.visual.material = asset.visual.material.to_simple()
    points, _, colors = trimesh.sample.sample_surface(asset, 30_000, sample_color=True, seed=0)
    errors = np.abs(colors[:, :3] - room.true_colors(points)).max(1)[room.on_open_floor(points)]
    assert len(errors) > 500 and np.median(errors) < 6 and np.quantile(errors, 0.99) < 15
    ceiling = colors[(points[:, 2] > 0.49) & (np.abs(points[:, :2]).max(1) < 0.7), :3]  # which no photo shows
    assert np.abs(ceiling - 100.0).max() < 10


def test_a_mesh_of_loose_triangles_meets_its_budget():
    mesh = keep_faces(room.mesh(), np.arange(len(room.mesh().faces)) % 7 == 0)
    assert len(decimate(mesh, 200, room.CELL).faces) <= 200


def test_few_faces_do_not_swell_a_solid():
    whole = extract_surface(ball, CUBE, 40, CPU)
    half = keep_faces(whole, whole.triangles_center[:, 0] < 0.3)
    dense, few = (solid_mesh(half, field(ball), np.empty((0, 4)), 0.025, faces=faces) for faces in (50_000, 100))
    assert few.is_volume and len(few.faces) <= 100 and few.extents == pytest.approx(dense.extents, rel=0.1)
    with pytest.raises(InputError, match=r"needs export\.faces=\d+"):
        solid_mesh(half, field(ball), np.empty((0, 4)), 0.025, faces=2)
