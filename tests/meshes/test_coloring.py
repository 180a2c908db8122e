from dataclasses import replace

import numpy as np
import pytest
import trimesh
from scipy import ndimage

from tests.surface import painted_room as room
from tests.surface.papered_room import BALL, BALL_RADIUS
from toolkit.meshes.coloring import Painter, color_vertices
from toolkit.meshes.coloring.filling import filled
from toolkit.meshes.painting import look_up
from toolkit.meshes.raster import interpolate, rasterize
from toolkit.scenes.frames import Maps


def painted(frames, align=False):
    mesh = room.mesh()
    color_vertices(mesh, painter := Painter(mesh, frames, room.CELL, align))
    return mesh.vertices, mesh.visual.vertex_colors[:, :3].astype(float), painter


def floor_error(vertices, colors, *_):
    return np.abs(colors - room.true_colors(vertices))[room.on_open_floor(vertices)].mean()


def test_a_look_up_is_scipys_bilinear_one():
    rng = np.random.default_rng(0)
    image, positions = rng.random((5, 7, 1), np.float32), rng.uniform(-0.1, 1.1, (200, 2))
    expected = ndimage.map_coordinates(image[..., 0], (positions * [7, 5] - 0.5).T[::-1], order=1, mode="nearest")
    np.testing.assert_allclose(look_up(image, positions)[:, 0], expected, atol=3e-4)


def test_interpolation_follows_the_perspective():
    corners, faces = np.array([[-50, 1, -50], [50, 1, -50], [0, 1, 500.0]]), np.array([[0, 1, 2]])
    projected = corners @ np.array([[20.0, 0, 16], [0, 20, 12], [0, 0, 1]]).T
    depth, nearest = rasterize(projected, faces, 24, 32, True)
    np.testing.assert_allclose(interpolate(projected, faces, nearest, corners)[:, 2], depth[nearest >= 0], rtol=1e-4)


def test_vertices_get_their_true_colours_and_the_ball_is_not_painted_on_the_floor():
    vertices, colors, _ = painted(room.frames())
    assert floor_error(vertices, colors) < 2.5
    errors = np.abs(colors - room.true_colors(vertices)).max(1)
    around_the_ball = (vertices[:, 2] < -0.49) & (np.linalg.norm(vertices[:, :2] - BALL[:2], axis=1) < 0.4)
    assert np.quantile(errors[around_the_ball], 0.9) < 12
    on_top = (np.linalg.norm(vertices - BALL, axis=1) < BALL_RADIUS + 0.01) & (vertices[:, 2] > BALL[2])
    assert np.median(errors[on_top]) < 8


def test_what_no_photo_saw_takes_the_colour_around_it():
    mesh = room.mesh()
    color_vertices(mesh, Painter(mesh, room.frames(lambda _, rgb: Maps(0 * rgb + [120, 100, 90])), room.CELL, False))
    assert np.abs(mesh.visual.vertex_colors[mesh.vertices[:, 2] > 0.49, :3] - [120, 100, 90]).max() <= 1


def test_a_fill_follows_the_surface_and_not_the_air():
    inner, outer = (trimesh.creation.icosphere(4, radius) for radius in (1, 1.01))
    mesh, on_outer = inner + outer, np.repeat([False, True], len(inner.vertices))
    seen = ~on_outer | (mesh.vertices[:, 2] > 0.9)
    true = np.where(on_outer[:, None], [200.0, 0, 0], [0, 0, 200])
    np.testing.assert_allclose(filled(mesh, true * seen[:, None], seen, 0.07), true, atol=0.01)


def test_a_small_side_that_is_only_grazed_is_filled_and_an_open_floor_is_not():
    """The photos lack the block, so they show the floor in its place. Only its top faces them."""
    block = trimesh.creation.box([0.1, 0.1, 0.3]).subdivide_to_size(room.CELL).apply_translation([0.3, -0.3, -0.3])
    pose = np.array([[-1, 0, 0, 0.3], [0, 1, 0, -0.48], [0, 0, -1, 0.4], [0, 0, 0, 1.0]])
    painter = Painter(room.mesh() + block, [replace(room.frames()[0], camera_to_world=pose)], room.CELL, False)
    points, normals = np.array([[0.3, -0.3, -0.15], [0.3, -0.35, -0.2]]), np.array([[0, 0, 1], [0, -1, 0]])
    colors, trust = painter.paint(points, normals, room.CELL, 1)
    assert colors.all() and trust == pytest.approx([1, 0], abs=0.01)

    floor = trimesh.creation.box([20, 20, 1]).apply_translation([0, 0, -0.5])
    pose = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 1], [0, 0, 0, 1.0]])
    sharp = replace(
        room.frames()[0], camera_to_world=pose, intrinsics=np.array([[300.0, 0, 48], [0, 300, -30], [0, 0, 1]])
    )
    assert Painter(floor, [sharp], room.CELL, False).paint(np.array([[0, 5, 0]]), normals[:1], room.CELL, 1)[1] == 1


def test_exposure_and_white_balance_are_evened_out():
    rng = np.random.default_rng(0)
    log_gains = rng.normal(0, 0.2, (24, 1)) + rng.normal(0, 0.05, (24, 3))
    log_gains -= log_gains.mean(0)
    vertices, colors, painter = painted(room.frames(lambda index, rgb: Maps(rgb * np.exp(log_gains[index]))))
    found = np.array([photo.log_gains.mean((0, 1)) for photo in painter.photos])
    assert np.abs(found + log_gains).mean() < 0.03 and floor_error(vertices, colors) < 3.5


def test_a_blown_out_white_gets_no_tint():
    def tinted_and_blown_out(index, rgb):
        return Maps(np.where(rgb[..., :1] == 200, 255, rgb * [(0.7, 1, 1.3), (1.3, 1, 0.7)][index > 11]))

    vertices, colors, _ = painted(room.frames(tinted_and_blown_out))
    on_top = (np.linalg.norm(vertices - BALL, axis=1) < BALL_RADIUS + 0.01) & (vertices[:, 2] > BALL[2])
    assert np.median(colors[on_top].min(1)) > 240


@pytest.mark.parametrize("kind", ["pixel_mask", "object_mask"])
def test_masked_pixels_colour_nothing(kind):
    def with_a_thumb(_, rgb):
        rgb[30:, :40], mask = (0, 255, 0), np.ones(rgb.shape[:2], bool if kind == "pixel_mask" else np.float32)
        mask[30:, :40] = 0
        return Maps(rgb, **{kind: mask})

    assert floor_error(*painted(room.frames(with_a_thumb))) < 3
    assert floor_error(*painted(room.frames(lambda *photo: Maps(with_a_thumb(*photo).rgb)))) > 8


def test_photos_with_wrong_poses_are_aligned():
    frames = room.frames(degrees=1.5)
    aligned, as_given = (floor_error(*painted(frames, align)) for align in (True, False))
    assert aligned < 0.7 * as_given


def test_blurred_photos_count_less():
    frames = room.frames(lambda index, rgb: Maps(ndimage.gaussian_filter(rgb, (3, 3, 0)) if index % 2 else rgb))
    vertices, colors, painter = painted(frames)
    sharpness = np.array([photo.sharpness for photo in painter.photos])
    assert sharpness[1::2].max() < 0.5 * sharpness[::2].min() and floor_error(vertices, colors) < 3.5


def test_close_points_are_painted_from_the_full_size_photo():
    def full_size(downscale):
        return np.full((288, 384, 3), 200, np.uint8)

    small = room.frames(lambda _, rgb: Maps(0 * rgb + 50))
    painter = Painter(room.mesh(), [replace(f, downscale=4, load_photo=full_size) for f in small], room.CELL, False)
    point, up = np.array([[0.3, -0.3, -0.5]]), np.array([[0, 0, 1]])
    assert [painter.paint(point, up, spacing, 1)[0][0, 0].round() for spacing in (0.003, 0.03)] == [200, 50]
