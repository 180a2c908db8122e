"""Scanning apps' exports and RGB-D data sets, as folders and as zips."""

import functools
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial import KDTree

from tests.surface import ball, recordings
from toolkit import InputError
from toolkit.data.cache import user_cache
from toolkit.images.video import read_video
from toolkit.scenes import PrepareSettings, SceneSettings, load_scene
from toolkit.scenes.depth_maps import back_project
from toolkit.scenes.preparing import prepare_scene
from toolkit.scenes.readers import read_capture
from toolkit.scenes.readers.recordings import streams

Y, Z = [0, 1, 0], [0, 0, 1]
# The frames with a photo, the direction against gravity, and whether there are confidence maps
EXPECTED = {
    "scanner_app": (8, Y, True),
    "r3d": (8, Y, True),
    "record3d_exr": (8, Y, False),
    "polycam": (8, Y, True),
    "stray": (8, Y, True),
    "early_stray": (8, Y, True),
    "arkitscenes": (8, Z, True),
    "scannetpp": (8, Z, False),
    "scannetpp_deflated": (8, Z, False),
    "scannetpp_with_colmap": (4, Z, False),
    "tum": (4, None, False),
    "replica": (8, None, False),
    "redwood": (8, None, False),
}


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Each recording is traced once, and a test gets its own copy."""
    written = functools.cache(lambda name: recordings.record(name, tmp_path_factory.mktemp(name) / "capture"))
    return lambda name, folder="capture": Path(shutil.copytree(written(name), folder))


def load(path, **settings):
    return load_scene(SceneSettings(path=path, held_out=0, **settings))


def measured_points(scene, frame):
    in_camera = back_project(frame.load().sensor_depth, frame.intrinsics)
    return trimesh.transform_points(in_camera, scene.to_world @ frame.camera_to_world)


def assert_shows_the_ball(scene):
    """Each pixel's colour is what its own ray meets, and its depth lies on the ball."""
    for frame in scene.frames:
        pose = scene.to_world @ frame.camera_to_world / [*[scene.scale] * 3, 1]
        rgba, _, _ = ball.trace(pose, ball.pixel_rays(frame.intrinsics, frame.size))
        assert np.median(np.abs(frame.load().rgb - rgba[..., :3].astype(int))[rgba[..., 3] > 0]) <= 1
    for frame in (*scene.frames, *scene.depth_frames):
        errors = ball.radial_errors(measured_points(scene, frame))
        assert len(errors) > 500 and np.median(errors) < 0.008 and errors.max() < 0.04


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("name", recordings.WRITERS)
def test_the_ball_comes_back_from_a_folder_and_from_a_zip(record, name):
    folder = record(name, "own/capture")
    packed = Path(
        shutil.make_archive("own/packed", "zip", *(("own/capture",) if name == "r3d" else ("own", "capture")))
    )
    packed = packed.rename(packed.with_suffix(".r3d")) if name == "r3d" else packed
    before, (count, up, confident) = files_in("own"), EXPECTED[name]
    scene = load(folder)
    assert_shows_the_ball(scene)
    assert len(scene.frames) == count and not scene.warnings and ("depth_confidence" in scene.maps) == confident
    assert scene.up is None if up is None else np.allclose(scene.to_world[:3, :3] @ scene.up / scene.scale, up)
    if confident:
        assert np.unique(scene.frames[0].load().depth_confidence).tolist() == pytest.approx([0, 0.1, 1])
    assert (
        load(packed).with_fingerprints().fingerprints == scene.with_fingerprints().fingerprints
        and files_in("own") == before
    )


def test_depth_without_a_photo_is_kept(record):
    assert len(load(record("scanner_app")).depth_frames) == 8
    (record("r3d", "other") / "rgbd/3.jpg").unlink()
    assert_shows_the_ball(scene := load("other"))
    assert [frame.name for frame in scene.depth_frames] == ["3"] and "1 with no image" in scene.warnings[0]


def test_a_long_stream_is_thinned_and_only_those_frames_are_decoded(record, monkeypatch):
    monkeypatch.setattr(streams, "_MOST_FRAMES", 3)
    assert_shows_the_ball(scene := load(record("stray")))
    assert [frame.name for frame in scene.frames] == ["000000", "000003", "000006"]
    (frames,) = user_cache().glob("decoded/*/*/files")
    assert len(files_in(frames)) == 3 and (cached := files_in(user_cache() / "decoded"))
    assert (
        load("capture").with_fingerprints().fingerprints == scene.with_fingerprints().fingerprints
        and files_in(user_cache() / "decoded") == cached
    )
    assert len(load("capture", every=1).frames) == 8


def test_a_frame_that_a_player_skips_still_counts(record):
    assert len(list(read_video(record("stray") / "rgb.mp4"))) == 7 and len(load("capture").frames) == 8


def test_scannetpp_is_also_read_as_its_toolkit_extracts_it(record):
    folder = record("scannetpp") / "iphone"
    for name in ("rgb.mkv", "rgb_mask.mkv", "depth.bin"):
        (folder / name).unlink()
    for index, pose in enumerate(recordings.POSES):
        photo, depth = recordings.view(pose, recordings.camera(index))
        recordings.save(folder / f"rgb/frame_{index:06d}.jpg", photo)
        recordings.save(folder / f"depth/frame_{index:06d}.png", depth, 0.001)
        recordings.save(folder / f"rgb_masks/frame_{index:06d}.png", np.uint8(255 * (depth > 0)))
    assert_shows_the_ball(scene := load(folder))
    assert len(scene.frames) == 8 and "pixel_mask" in scene.maps and not user_cache().exists()


def test_what_a_producer_blanked_is_masked(record):
    mask = load(record("scannetpp")).frames[5].load().pixel_mask
    assert not mask[:16].any() and mask[16:].all()
    mask = load(record("polycam", "other")).frames[5].load().pixel_mask
    assert not mask[:, -2:].any() and mask[2:-2, 2:-2].all()


def test_what_is_guessed_or_lost_is_said(record):
    shutil.rmtree(record("polycam", "a") / "keyframes/corrected_cameras")
    assert "may drift" in load("a").warnings[0]
    file = record("tum", "b") / "groundtruth.txt"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))
    assert "skipped 1 of 4 frames" in load("b").warnings[0]
    replace_text("b/rgb.txt", "freiburg1", "home")
    assert "usual intrinsics" in load("b").warnings[0]
    np.savetxt("b/camera-intrinsics.txt", [[500, 0, 319.5], [0, 501, 239.5], [0, 0, 1]])
    assert load("b").frames[0].intrinsics[:2].tolist() == [[500, 0, 320], [0, 501, 240]]
    recordings.save_video(record("stray", "c") / "rgb.mp4", [np.zeros((96, 128, 3), np.uint8)] * 6)
    Path("c/depth/000002.png").unlink()
    scene = load("c")
    assert len(scene.frames) == 6 and "has 6 frames, but odometry.csv has 8" in scene.warnings[0]
    assert "1 of 6 frames have no depth" in scene.warnings[1]


def test_a_colmap_project_in_a_recordings_folder_is_read_with_a_warning(record):
    ball.write_colmap(record("scanner_app"))
    assert "also holds an RGB-D recording" in load("capture").warnings[0]
    assert "3D Scanner App" in load("capture/frame_00000.json").notes[0]


def prepare(path):
    settings = PrepareSettings(depth_model=None)
    return prepare_scene(SceneSettings(path=path), Path("out").absolute(), settings, torch.device("cpu"))


@pytest.mark.parametrize("name", ["scanner_app", "scannetpp", "tum"])
def test_prepare_keeps_depth_scale_confidence_and_gravity(record, name):
    before, after = load(record(name)), prepare(shutil.make_archive("packed", "zip", "capture"))
    assert_shows_the_ball(after)
    assert after.maps == before.maps and not after.warnings
    assert after.up is None if before.up is None else np.allclose(after.up, before.up)
    for old, new in zip((*before.frames, *before.depth_frames), (*after.frames, *after.depth_frames), strict=True):
        np.testing.assert_allclose(new.load().sensor_depth * after.scale, old.load().sensor_depth * before.scale, 1e-5)
        np.testing.assert_array_equal(new.load().depth_confidence, old.load().depth_confidence)
    assert np.load(f"out/sensor_depth/{Path(before.frames[0].name).name}.npy").shape == {"scanner_app": (48, 64)}.get(
        name, after.frames[0].size
    )


def test_prepare_takes_no_depth_images_for_photos(record, capsys):
    (record("redwood") / "ball.log").unlink()
    with pytest.raises(InputError, match="holds 8 depth images"):
        prepare("capture")
    assert not Path("out").exists()
    recordings.save_video(video := record("stray", "other") / "rgb.mp4", [np.zeros((96, 128, 3), np.uint8)] * 2)
    with pytest.raises(InputError, match="at least 3 pictures"):
        prepare(video)
    assert "is a part of the capture" in capsys.readouterr().out


def replace_text(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("name", "file", "damage", "message"),
    [
        ("scanner_app", "frame_00003.json", ("cameraPose", "pose"), "cameraPoseARFrame: Field required"),
        ("r3d", "rgbd/0.depth", cut, "not one of Record3D's packed maps"),
        ("r3d", "metadata", ('"w"', '"dh": 24, "dw": 32, "w"'), "not one of Record3D's packed maps"),
        ("r3d", "metadata", Path.unlink, "Cannot read .*metadata"),
        ("record3d_exr", "depth/0.exr", lambda path: path.write_text("text"), "Cannot read the depth map"),
        ("record3d_exr", "depth/0.exr", cut, "Cannot read the depth map"),
        ("polycam", "keyframes/corrected_cameras/99990.json", ("t_23", "t"), "t_23: Field required"),
        ("stray", "odometry.csv", ("116.0", "116;0"), "line 2: could not convert"),
        ("stray", "odometry.csv", ("qx, ", ""), "no header such as x, y, z, qx"),
        ("stray", "odometry.csv", ("z, qx", "qx, z"), "quaternion of length"),
        ("stray", "odometry.csv", Path.unlink, "Cannot read .*odometry"),
        ("stray", "rgb.mp4", lambda path: path.write_text("text"), "Cannot read the video"),
        ("arkitscenes", "41048190_frames/lowres_wide.traj", ("\n", " 1\n"), "row 1 has 8 numbers"),
        ("arkitscenes", "41048190_frames/vga_wide_intrinsics", shutil.rmtree, "has no intrinsics"),
        ("scannetpp", "iphone/depth.bin", cut, r"depth\.bin"),
        ("scannetpp_with_colmap", "iphone/depth.bin", lambda path: path.write_bytes(b""), "ends before frame 0"),
        ("tum", "groundtruth.txt", Path.unlink, "has no poses"),
        ("tum", "groundtruth.txt", lambda path: path.write_text("1 0 0 0 0 0 0 1"), "no pose at the time"),
        ("tum", "rgb.txt", ("1305031102.175304 ", ""), "a timestamp and a file's name"),
        ("replica", "ball0/traj.txt", Path.unlink, "Cannot read .*traj"),
        (
            "replica",
            "ball0",
            lambda path: shutil.copytree(path, path.with_name("ball1")),
            r"2 captures(.|\n)*ball0\n.*ball1",
        ),
        ("redwood", "depth/7.png", Path.unlink, "8 poses, for 8 photos and 7 depth images"),
        ("redwood", "ball.log", ("1\t1\t2\n", ""), "pose 2 is not a line of three"),
        ("redwood", "intrinsic.json", lambda path: path.write_text(""), "not valid JSON"),
        ("redwood", "other.log", Path.touch, "Name one of them"),
    ],
)
def test_damage_is_named(record, name, file, damage, message):
    path = record(name) / file
    replace_text(path, *damage) if isinstance(damage, tuple) else damage(path)
    with pytest.raises(InputError, match=message):
        load("capture")


def test_any_scene_may_be_zipped_on_any_system():
    with zipfile.ZipFile("scene.ZIP", "w") as archive:
        for path in ball.write_transforms("scene").rglob("*.*"):
            archive.writestr(str(path).replace("/", "\\"), path.read_bytes())
            archive.writestr(f"__MACOSX/{path}", "")
    assert load("scene.ZIP").with_fingerprints().fingerprints == load("scene").with_fingerprints().fingerprints


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../outside": b""}, "lies outside it"),
        ({"a\\..\\..\\outside": b""}, "lies outside it"),
        ({"C:/outside": b""}, "lies outside it"),
        ({"a": b"", "a/b": b""}, "as a file and as a folder"),
        ({}, "holds no files"),
        ({"zeros": bytes(2**20)}, "over the limit"),
    ],
)
def test_a_bad_zip_is_refused_and_leaves_nothing(members, message, monkeypatch):
    monkeypatch.setattr("toolkit.scenes.files.archives._ALWAYS_ALLOWED_BYTES", 1000)
    with zipfile.ZipFile("bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with pytest.raises(InputError, match=message):
        load("bad.zip")
    left = (path for path in files_in(".") if path.name != ".lock" and path.parent.name != ".used")  # the cache's own
    assert [path for path in left if path.is_file()] == [Path("bad.zip")]


def test_a_cut_zip_and_another_archive_get_a_message(record):
    cut(Path(shutil.make_archive("cut", "zip", record("redwood"))))
    with pytest.raises(InputError, match="Cannot unpack"):
        load("cut.zip")
    with pytest.raises(InputError, match="no zip"):
        load(shutil.make_archive("other", "gztar", "capture"))


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "frames", "other", "metres"),
    [
        ("scenes/chair", 24, 1, 0.02),
        ("scenes/corridor", 146, 2, 0.02),
        ("formats/open3d", 5, 4, 0.005),
        ("formats/replica", 2, 1, 0.003),
    ],
)
def test_two_views_of_a_real_capture_measure_the_same_surface(real_data, name, frames, other, metres):
    scene = load(real_data / name, downscale={"scenes/chair": 6}.get(name))
    first, second = (measured_points(scene, scene.frames[index]) for index in (0, other))
    assert len(scene.frames) == frames and np.median(KDTree(first).query(second[::50])[0]) < metres
    if scene.up is not None:  # the floor is the largest level surface
        heights = np.concatenate([measured_points(scene, frame)[::50, 1] for frame in scene.frames[::4]])
        counts, edges = np.histogram(heights, np.arange(-3, 3, 0.1))
        assert (
            counts.max() > 0.1 * len(heights)
            and edges[counts.argmax()] < read_capture(real_data / name).shots[0].camera_to_world[1, 3] - 0.5
        )


@pytest.mark.real_data
def test_record3ds_real_cameras_are_upright(real_data):
    file = real_data / "formats/record3d/metadata.json"
    capture, last = read_capture(file), json.loads(file.read_text())["perFrameIntrinsicCoeffs"][-1]
    assert all(shot.camera_to_world[:3, 1] @ capture.up < -0.3 for shot in capture.shots)
    np.testing.assert_allclose(capture.shots[-1].intrinsics((1920, 1440)), recordings.matrix(*last))
