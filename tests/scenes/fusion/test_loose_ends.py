import functools
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from tests.surface import papered_room as room
from toolkit.scenes.fusion.loose_ends import joined_ends
from toolkit.scenes.fusion.thin_parts import find_thin_parts
from toolkit.scenes.fusion.tsdf import DepthMaps, Lattice
from toolkit.scenes.fusion.volume import build_volume

CELL, NOISE = 0.02, 0.007


@functools.cache
def volume():
    return build_volume(DepthMaps(room.views(), Lattice.over(room.BOX, CELL), NOISE))


def axis(low, high):
    return room.FOOT + np.arange(low, high, CELL / 2)[:, None] * [0, 0, 1]


def with_a_pole(low, high, color=lambda view: 25):
    """The photos, with a pole between these heights above the floor, and the pixels that show it."""
    views, ring = room.views(), room.POLE_RADIUS * np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])
    points = (room.FOOT + np.linspace(low, high, 200)[:, None, None] * [0, 0, 1] + 0.7 * ring).reshape(-1, 3)
    rgb, shown = views.rgb.copy(), np.zeros(views.depth.shape, bool)
    for view in range(len(views)):
        pixels, z, inside = views.project(np.full(len(points), view), points)
        columns, rows = pixels[inside].astype(int).T
        in_front = z[inside] < views.depth[view, rows, columns]
        shown[view, rows[in_front], columns[in_front]] = True
        rgb[view, shown[view]] = color(view)
    return replace(views, rgb=rgb), shown


def test_a_pole_is_followed_down_to_the_floor_and_not_past_its_top():
    added = joined_ends(*with_a_pole(0, 0.45), volume(), axis(0.25, 0.45))
    assert KDTree(added).query(axis(0, 0.25))[0].max() < CELL
    assert KDTree(axis(-CELL, 0.27)).query(added)[0].max() < room.POLE_RADIUS + CELL / 2


@pytest.mark.parametrize("height", [0.08, 0.25])
def test_a_cord_that_ends_in_the_air_is_not_extended(height):
    assert not len(joined_ends(*with_a_pole(height, 0.45), volume(), axis(height, 0.45)))


def test_a_floor_of_the_cords_own_colour_does_not_extend_it():
    views, shown = with_a_pole(0.25, 0.45)
    assert not len(joined_ends(replace(views, rgb=0 * views.rgb + 25), shown, volume(), axis(0.25, 0.45)))


def test_a_gap_within_a_part_is_bridged():
    added = joined_ends(*with_a_pole(0.1, 0.5), volume(), np.vstack([axis(0.1, 0.24), axis(0.36, 0.5)]))
    assert KDTree(added).query(axis(0.24, 0.36))[0].max() < CELL


def test_a_pole_whose_colour_changes_with_the_view_is_found_whole():
    views, _ = with_a_pole(0, 0.45, lambda view: [(25, 25, 25), (40, 90, 250)][view % 2])
    points = find_thin_parts(views, CELL, NOISE, volume())
    assert KDTree(points).query(axis(0, 0.42))[0].max() < 1.5 * CELL
    assert np.quantile(KDTree(axis(-CELL, 0.45)).query(points)[0], 0.95) < room.POLE_RADIUS + CELL
