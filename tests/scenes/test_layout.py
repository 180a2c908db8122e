"""Normalisation, and the warnings of inspect."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.surface import ball
from tests.surface.scenes_on_disk import all_rays, edit, write_meta_data, write_rgbd
from toolkit import InputError
from toolkit.scenes import SceneSettings, load_scene
from toolkit.scenes.checking.axes_check import better_convention
from toolkit.scenes.inspection import inspect_scene

NO_STEREO = {"enabled": False}  # whose points follow the world only as closely as their noise allows


def similarity(seed, scale):
    world = np.eye(4)
    world[:3] = scale * np.c_[Rotation.random(rng=seed).as_matrix(), np.random.default_rng(seed).normal(0, 30, 3)]
    return world


@pytest.mark.parametrize("write", [ball.write_transforms, ball.write_colmap])
@pytest.mark.parametrize(("seed", "scale"), [(0, 0.01), (1, 1), (2, 100)])
@pytest.mark.parametrize("mode", ["room", "object"])
def test_a_turned_shifted_and_scaled_world_gives_the_same_scene(write, seed, scale, mode):
    world = similarity(seed, scale)
    plain, moved = (
        load_scene(SceneSettings(path=write(name, world=w), mode=mode, stereo=NO_STEREO))
        for name, w in (("a", None), ("b", world))
    )
    torch.testing.assert_close(all_rays(moved), all_rays(plain), atol=1e-4, rtol=0)
    np.testing.assert_allclose(moved.to_world, world @ plain.to_world, atol=1e-6 * scale)


def test_a_turned_rgbd_scene_is_the_same_too():
    plain, folder = load_scene(write_rgbd("a")), write_rgbd("b")
    for path in folder.glob("*.pose.txt"):
        np.savetxt(path, similarity(3, 1) @ np.loadtxt(path))
    torch.testing.assert_close(all_rays(load_scene(folder)), all_rays(plain), atol=1e-4, rtol=0)


def test_a_box_follows_a_tilted_slab_of_points():
    slab = np.random.default_rng(0).uniform(-1, 1, (3000, 3)) * [1, 0.6, 0.1] @ similarity(5, 1)[:3, :3]
    folder = ball.write_transforms("scene", ply_file_path="points.ply")
    ball_and_strays = ball.CENTRE + np.concatenate([slab, 500 * ball.spread_directions(30)])
    trimesh.PointCloud(ball_and_strays).export(folder / "points.ply")
    scene = load_scene(SceneSettings(path=folder, stereo=NO_STEREO))  # which would find the ball that the slab cuts
    np.testing.assert_allclose(np.sort(scene.box[1]) * scene.scale, [0.3, 0.8, 1.2], atol=0.05)


@pytest.mark.parametrize("scale", [0.01, 100])
def test_poses_that_were_never_normalised_set_aside_the_declared_bounds(scale):
    estimated = load_scene(SceneSettings(path=write_meta_data("a"), ignore=["bounds"], stereo=NO_STEREO))
    folder = write_meta_data("b")
    edit(
        folder,
        lambda c: [
            f.update(camtoworld=(np.array(f["camtoworld"])[:3] * [1, 1, 1, scale]).tolist()) for f in c["frames"]
        ],
    )
    scene = load_scene(SceneSettings(path=folder, stereo=NO_STEREO))
    assert "declared bounds do not fit" in scene.warnings[0]
    torch.testing.assert_close(all_rays(scene), all_rays(estimated), atol=1e-4, rtol=0)


def test_cameras_that_give_no_size_or_no_object_are_refused():
    def place(spacing):
        poses = [np.c_[np.eye(3), [spacing * index, 0, 0]].tolist() for index in range(16)]
        edit(file, lambda c: [f.update(transform_matrix=p) for f, p in zip(c["frames"], poses, strict=True)])

    file = ball.write_transforms("scene") / "transforms.json"
    place(0.1)
    assert "size is a guess" in load_scene(file).warnings[0]
    with pytest.raises(InputError, match="look at one place"):
        load_scene(SceneSettings(path=file, mode="object"))
    place(0)
    with pytest.raises(InputError, match="All cameras are in one place"):
        load_scene(file)


def report(path):
    return inspect_scene(load_scene(path), Path("scene.png"))


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("*_depth.npy", lambda depth: 1 / depth, "looks like disparity"),
        ("*_normal.npy", lambda n: 1 - n, "point away from the camera"),
        ("*_normal.npy", lambda n: np.stack([n[0], 1 - n[1], 1 - n[2]]), "OpenGL axes"),
        ("*_normal.npy", lambda n: np.stack([1 - n[0], n[1], n[2]]), "x looks flipped"),
        ("*_normal.npy", lambda n: np.stack([n[0], 1 - n[1], n[2]]), "y looks flipped"),
    ],
)
def test_wrong_priors_get_a_warning_that_names_the_fault(pattern, change, message):
    for path in ball.write_sdfstudio("scene").glob(pattern):
        np.save(path, change(np.load(path)))
    (warning,) = load_scene("scene").warnings
    assert message in warning


def test_disparity_without_normals_is_told_by_the_sparse_points():
    folder = ball.write_sdfstudio("scene")
    facing = ball.CENTRE + ball.RADIUS * ball.spread_directions(3000)
    trimesh.PointCloud(trimesh.transform_points(facing, np.linalg.inv(ball.TO_WORLD))).export(folder / "points.ply")
    edit(folder, lambda content: content.update(has_mono_normal=False, pts_path="points.ply"))
    (warning,) = load_scene(folder).warnings
    assert "no normal priors" in warning
    for path in folder.glob("*_depth.npy"):
        np.save(path, 1 / np.load(path))
    assert "looks like disparity" in load_scene(folder).warnings[1]


def test_inspect_draws_the_scene_and_finds_nothing_wrong_with_a_right_one():
    for path in (ball.write_colmap("a"), ball.write_sdfstudio("b"), write_rgbd("c"), None):
        assert "warning" not in report(path)
        assert np.asarray(Image.open("scene.png")).std() > 10
    with pytest.raises(InputError, match=r"ends in \.png"):
        inspect_scene(load_scene("a"), Path("scene.txt"))


FAULTS = [
    (np.linalg.inv, "world-to-camera matrices in OpenGL axes"),
    (lambda pose: pose @ ball.OPENGL, "OpenGL and OpenCV"),
    (lambda pose: np.linalg.inv(pose @ ball.OPENGL) @ ball.OPENGL, "world-to-camera"),
]


def assert_wrong_axes_are_named(file):
    """Drawing is slow, so only the last fault goes through the whole of `inspect_scene`."""

    def doubt():
        return better_convention((scene := load_scene(file)).frames, scene.to_world)

    assert doubt() is None
    content = json.loads(file.read_text())
    for change, message in FAULTS:
        poses = (change(np.array(frame["transform_matrix"])).tolist() for frame in content["frames"])
        frames = [frame | {"transform_matrix": pose} for frame, pose in zip(content["frames"], poses, strict=True)]
        file.write_text(json.dumps(content | {"frames": frames}))
        assert message in (report(file) if change is FAULTS[-1][0] else doubt())


def test_inspect_names_wrong_axes():
    Path("scene").mkdir()
    frames = []
    for index, frame in enumerate(load_scene().frames):
        Image.fromarray(frame.load().rgb).save(f"scene/{index}.png")
        frames.append({"file_path": f"{index}.png", "transform_matrix": (frame.camera_to_world @ ball.OPENGL).tolist()})
    file = Path("scene/transforms.json")
    file.write_text('{"fl_x": 89.6}')
    edit(file, lambda content: content.update(frames=frames))
    assert_wrong_axes_are_named(file)


@pytest.mark.real_data
def test_inspect_names_wrong_axes_in_real_photos(real_data):
    Path("images").symlink_to(real_data / "scenes/fox/images")
    file = Path("transforms.json")
    file.write_text((real_data / "scenes/fox/transforms.json").read_text())
    assert_wrong_axes_are_named(file)
