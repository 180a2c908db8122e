"""Faults are put into captures of box-shaped rooms that are traced exactly, and into real ones."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.surface import ball
from toolkit.common.errors import InputError
from toolkit.scenes import SceneSettings
from toolkit.scenes.capture import Capture, MapSource, Shot, SparsePoints
from toolkit.scenes.frames import examine
from toolkit.scenes.normalise import make_scene
from toolkit.scenes.readers import read_capture

ROOM = np.array([[-2.5, -2, 0], [2.5, 2, 2.6]])  # metres, z up
CORRIDOR = np.array([[0, -0.9, 0], [39, 0.9, 2.6]])
RAYS, NOISE = ball.pixel_rays(), np.random.default_rng(0).normal(1, 0.005, ball.SIZE)
ALARMS = "left out|disagree in scale|never move|stray"


def pose_at(centre, heading, pitch=0.0):
    pose = np.eye(4)
    pose[:3] = np.column_stack([Rotation.from_euler("ZX", [heading, pitch - np.pi / 2]).as_matrix(), centre])
    return pose


def depth_in(room, pose):
    directions = RAYS @ pose[:3, :3].T
    with np.errstate(divide="ignore"):
        return ((room[:, None, None] - pose[:3, 3]) / directions).max(0).min(-1).astype(np.float32)


def shot(name, room, pose):
    depth = depth_in(room, pose)
    depth *= NOISE
    photo, maps = np.zeros((*ball.SIZE, 3), np.uint8), {"sensor_depth": MapSource(name, lambda: depth)}
    return Shot(name, photo, pose, lambda size: ball.INTRINSICS, maps=maps)


def tour(room=ROOM, count=40, radius=0.9, prefix="f"):
    """Once around the room's middle, looking outwards, up and down."""
    turns = np.linspace(0, 2 * np.pi, count, endpoint=False)
    centres = room.mean(0) + radius * np.column_stack([np.cos(turns), np.sin(turns), 0.2 * np.sin(3 * turns)])
    poses = [pose_at(centre, turn, 0.4 * np.sin(5 * turn)) for centre, turn in zip(centres, turns, strict=True)]
    return [shot(f"{prefix}{index}", room, pose) for index, pose in enumerate(poses)]


def walk(count):
    places = np.linspace(0.5, 37, count)
    return [shot(f"{x:.2f}", CORRIDOR, pose_at([x, 0.1, 1.4], -np.pi / 2 + 0.3 * np.sin(x), -0.1)) for x in places]


def points_of(shots):
    found = []
    for each in shots:
        in_camera = (RAYS * each.maps["sensor_depth"].read()[..., None])[::8, ::8].reshape(-1, 3)
        found.append(in_camera @ each.camera_to_world[:3, :3].T + each.camera_to_world[:3, 3])
    positions = np.concatenate(found)
    return SparsePoints(positions, np.ones(len(positions)))


def moved(shots, indices, by=(30, 0, 0)):
    shift = np.eye(4)
    shift[:3, 3] = by
    return [replace(s, camera_to_world=shift @ s.camera_to_world) if i in indices else s for i, s in enumerate(shots)]


def with_depth(shots, change, indices=None):
    def changed(each):
        source = each.maps["sensor_depth"]
        return replace(each, maps={**each.maps, "sensor_depth": source._replace(read=lambda: change(source.read()))})

    return [changed(each) if indices is None or index in indices else each for index, each in enumerate(shots)]


def window(depth):
    depth = depth.copy()
    height, width = depth.shape
    depth[height // 4 : height // 2, width // 3 : 2 * width // 3] = 40
    return depth


def load(shots, capture=None, **settings):
    return make_scene(Capture("a test", Path(), shots, **(capture or {})), SceneSettings(**settings))


def sides(scene):
    return np.sort(np.ptp(scene.box, axis=0)) * scene.scale


def alarms(scene):
    return [text for text in scene.warnings if re.search(ALARMS, text)]


def names(frames):
    return [frame.name for frame in frames]


def stated_excess(scene):
    (text,) = (text for text in scene.warnings if "disagree in scale" in text)
    verb, amount = re.search(r"depth (divided|multiplied) by ([\d.e+]+)\. ", text).groups()
    return float(amount) ** (1 if verb == "divided" else -1)


@pytest.mark.parametrize("strays", [[0], [17], [5, 6, 7, 8]])
@pytest.mark.parametrize("source", ["depth", "points", "bounds", "cameras"])
def test_stray_poses_are_named_and_leave_the_scene_as_if_they_were_absent(source, strays):
    shots = tour()
    capture = {"points": {"points": points_of(shots)}, "bounds": {"bounds": ROOM}}.get(source)
    ignore = () if source == "depth" else ("sensor_depth",)
    scene = load(moved(shots, strays), capture, ignore=ignore)
    expected = load([each for index, each in enumerate(shots) if index not in strays], capture, ignore=ignore)
    assert scene.facts == expected.facts and names(scene.training_frames) == names(expected.training_frames)
    (text,) = alarms(scene)
    named = re.findall(r"f(\d+) \(([\d.]+) input units away", text)
    assert [int(index) for index, _ in named] == strays and all(28 < float(gap) < 32 for _, gap in named)


def test_bounds_that_were_fitted_to_a_stray_pose_are_set_aside():
    bounds = ROOM + np.array([[0, 0, 0], [30, 0, 0]])
    scene = load(moved(tour(), [3]), {"bounds": bounds}, ignore=("sensor_depth",))
    assert len(scene.frames) == 39 and sides(scene).max() < 8 and "declared bounds" in alarms(scene)[1]


def test_depth_without_a_photo_is_checked_too():
    extra = moved(with_depth(tour(count=9, prefix="d"), window), [4])
    scene = load(tour(), {"depth_shots": extra})
    assert len(scene.depth_frames) == 8 and "d4 (" in alarms(scene)[0]
    assert max(frame.load().sensor_depth.max() for frame in scene.depth_frames) * scene.scale < 6


def test_a_distant_view_of_an_object_is_kept():
    poses = ball.poses().copy()
    poses[5, :3, 3] -= 30 * poses[5, :3, 2]
    photo = np.zeros((*ball.SIZE, 3), np.uint8)
    shots = [Shot(str(index), photo, pose, lambda size: ball.INTRINSICS) for index, pose in enumerate(poses)]
    assert len(load(shots).frames) == 16


@pytest.mark.parametrize("indices", [[9], [9, 10, 11, 30], range(40)])
def test_depth_through_a_window_is_named_and_no_other_is_lost(indices):
    shots = tour()
    scene = load(with_depth(shots, window, indices))
    np.testing.assert_allclose(sides(scene), sides(load(shots)), rtol=0.04)
    (text,) = alarms(scene)
    assert "at about 40" in text and re.findall(r"f(\d+)", text) == [str(index) for index in indices][:20]
    for index, (frame, each) in enumerate(zip(scene.frames, shots, strict=True)):
        true = each.maps["sensor_depth"].read()
        expected = true * (window(true) < 40) if index in indices else true
        np.testing.assert_allclose(frame.load().sensor_depth * scene.scale, expected, rtol=1e-5)


def test_far_depth_is_cut_in_frames_that_were_not_surveyed():
    scene = load(with_depth(tour(count=150), window, [1]))
    assert scene.frames[1].load().sensor_depth.max() * scene.scale < 6 and "Any depth beyond" in scene.describe()


def test_sparse_points_through_a_window_are_left_out():
    shots = tour()
    points = points_of(with_depth(shots, window, range(10)))
    scene, clean = (load(shots, {"points": each}, ignore=("sensor_depth",)) for each in (points, points_of(shots)))
    np.testing.assert_allclose(sides(scene), sides(clean), rtol=0.04)
    assert f"left out {(np.linalg.norm(points.positions, axis=1) > 20).sum()} of" in alarms(scene)[0]


@pytest.mark.parametrize("unit", [1, 100])
def test_max_depth_is_in_the_units_of_the_input(unit):
    shots = tour()
    scene = load(shots, {"to_world": np.diag([unit, unit, unit, 1.0])}, max_depth=2.5 * unit, drop_outliers=False)
    true = np.stack([each.maps["sensor_depth"].read() for each in shots])
    kept = np.stack([frame.load().sensor_depth for frame in scene.frames]) > 0
    assert (kept == (true <= 2.5)).all() and f"{1 - kept.mean():.1%}" in scene.describe()


def test_max_depth_may_keep_far_depth_but_must_leave_some():
    scene = load(with_depth(tour(), window), max_depth=50)
    assert sides(scene).max() > 40 and not alarms(scene)
    with pytest.raises(InputError, match=r"data.max_depth=0.01 leaves no sensor depth"):
        load(tour(), max_depth=0.01)


def test_nothing_is_left_out_if_that_is_switched_off():
    scene = load(moved(with_depth(tour(), window), [3]), drop_outliers=False)
    assert len(scene.frames) == 40 and scene.frames[0].load().sensor_depth.max() * scene.scale == pytest.approx(40)


@pytest.mark.parametrize(
    ("factor", "cause"), [(5, "TUM"), (100, "centimetres"), (3.2808, "feet"), (0.3048, "feet"), (0.001, "millimetres")]
)
def test_depth_in_another_unit_is_found_with_its_factor(factor, cause):
    scene = load(with_depth(tour(), lambda depth: depth * factor))
    assert stated_excess(scene) == pytest.approx(factor, rel=0.03) and cause in alarms(scene)[0]
    assert len(scene.frames) == 40


@pytest.mark.parametrize("radius", [0, 0.003])
def test_cameras_that_never_move_draw_a_warning(radius):
    (text,) = alarms(load(tour(radius=radius)))
    assert "never move" in text


CLEAN = {
    "room": tour,
    "few frames": lambda: tour(count=5),
    "a turn on the spot": lambda: tour(radius=0.2),
    "corridor": lambda: walk(120),
    "corridor in long strides": lambda: walk(12),
    "corridor after a long wait": lambda: tour(np.array([[0, -0.9, 0], [2, 0.9, 2.6]]), 60, 0.1) + walk(12),
    "two rooms": lambda: tour() + tour(ROOM + np.array([5.2, 0, 0]), prefix="g"),
    "a glance into a second room": lambda: tour() + tour(ROOM + np.array([5.2, 0, 0]), 4, prefix="g"),
    "two rooms far apart": lambda: tour() + tour(ROOM + np.array([30, 0, 0]), 20, prefix="g"),
    "a closet and a hall": lambda: tour(ROOM * 0.4, radius=0.3) + tour(ROOM * 4 + np.array([11, 0, 0]), 14, 3, "g"),
}


@pytest.mark.parametrize("source", ["depth", "points", "cameras"])
@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_capture_loses_nothing(name, source):
    shots = CLEAN[name]()
    capture = {"points": points_of(shots)} if source == "points" else None
    assert_unchanged(
        Capture("a test", Path(), shots, **(capture or {})), () if source == "depth" else ("sensor_depth",)
    )


def assert_unchanged(capture, ignore=()):
    scene, whole = (make_scene(capture, SceneSettings(ignore=ignore, drop_outliers=on)) for on in (True, False))
    assert not alarms(scene) and scene.facts == whole.facts and len(scene.depth_frames) == len(whole.depth_frames)
    if "sensor_depth" in scene.maps:
        for frame, other in list(zip(scene.frames, whole.frames, strict=True))[::7]:
            np.testing.assert_array_equal(frame.load().sensor_depth, other.load().sensor_depth)


def test_with_gravity_the_box_is_level_and_follows_the_walls():
    world = np.eye(4)
    world[:3, :3] = Rotation.from_rotvec([0.4, -0.7, 0.2]).as_matrix()
    shots = [replace(each, camera_to_world=world @ each.camera_to_world) for each in tour()[3:]]
    scene = load(shots, {"up": world[:3, 2]})
    assert np.abs(scene.up).max() == pytest.approx(1)
    assert np.abs(world[:3, :3].T @ scene.to_world[:3, :3] / scene.scale).max(0).min() > 0.999


@functools.cache
def real_capture(path):
    """Its maps are read once. No check here looks at a photo, so small blank ones stand in for those."""
    capture = read_capture(path)

    def in_memory(each):
        maps = {kind: source._replace(read=functools.cache(source.read)) for kind, source in each.maps.items()}
        size = each.size or examine(each, capture.ignores_exif).size
        blank = np.zeros([round(side * 256 / max(size)) for side in size] + [3], np.uint8)
        return replace(each, photo=blank, size=size, maps=maps)

    shots = [in_memory(each) for each in capture.shots if each.photo.is_file()]
    return replace(capture, shots=shots, depth_shots=list(map(in_memory, capture.depth_shots)))


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["kitchen", "chair", "corridor", "desk", "fox", "tabletop"])
def test_a_real_capture_loses_nothing_but_a_stray_pose(name, real_data):
    capture = real_capture(real_data / "scenes" / name)
    assert_unchanged(capture)
    path = np.ptp([each.camera_to_world[:3, 3] for each in capture.shots], axis=0).max()
    by = 30 if name in ("kitchen", "chair", "desk") else 10 * path  # the others are not in metres, or are long
    scene = make_scene(replace(capture, shots=moved(capture.shots, [2], [0, by, 0])), SceneSettings())
    assert f"1 of {len(scene.frames) + len(scene.depth_frames) + 1} frames" in alarms(scene)[0]
    assert capture.shots[2].name in alarms(scene)[0]


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["kitchen", "chair", "corridor"])
def test_faults_in_real_depth_are_found(name, real_data):
    # The chair's factor moves by several percent with the pixels that are sampled, so it keeps its own size.
    capture = (read_capture if name == "chair" else real_capture)(real_data / "scenes" / name)

    def load_with(change, indices=None):
        return make_scene(replace(capture, shots=with_depth(capture.shots, change, indices)), SceneSettings())

    for factor in () if name == "corridor" else (5, 100, 3.2808):  # its walls fit a step of any length
        assert stated_excess(load_with(lambda depth, by=factor: depth * by)) == pytest.approx(factor, rel=0.05)
    scene = load_with(window, [2, 4, 6])
    np.testing.assert_allclose(sides(scene), sides(load_with(np.copy)), rtol=0.15)  # an open-air scan's box may turn
    assert capture.shots[4].name in alarms(scene)[0]
