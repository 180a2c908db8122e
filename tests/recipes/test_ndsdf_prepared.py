"""The prepared scene, its further maps, and a copy of the recipe that uses them."""

import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image

from recipes import ndsdf
from tests import tiny
from tests.helpers import ROOT, assert_identical, weights
from tests.surface import ball, papered_room
from tests.surface.scenes_on_disk import write_rgbd
from toolkit import InputError, load_config, scenes, surface
from toolkit.scenes import loading, prepared
from toolkit.scenes.depth_maps import clay, normals_from_depth
from toolkit.scenes.fusion.whole_scene import fuse_scene

SMALL = f"{tiny.WORDS['ndsdf']} steps=2 preview_downscale=8 data.fusion.cell_size=0.2"
LENS = {"model": "OPENCV", "parameters": (58, 60, 31, 25, -0.3, 0.05, 0.01, 0.01)}


def forbid_preparing(monkeypatch):
    for module, name in ((loading, "read_capture"), (prepared, "fuse_scene")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("the capture was read again"))


def test_a_prepared_scene_holds_what_was_read_and_fused():
    data = scenes.SceneSettings(path=write_rgbd("data"), downscale=2, fusion={"cell_size": 0.2})
    prepared.make_prepared(scenes.load_scene(data), data, Path("made"))
    made, expected = scenes.load_scene("made"), fuse_scene(scenes.load_scene(data), data)
    np.testing.assert_equal(made.start[1:], expected.start[1:])
    assert made.facts == expected.facts and made.describe() == expected.describe()
    photo = expected.frames[3].load_photo()
    for name in ("training_frames", "held_out_frames"):
        for stored, frame in zip(getattr(made, name), getattr(expected, name), strict=True):
            ours, theirs = stored.load(), frame.load()
            np.testing.assert_equal((ours.rgb, ours.sensor_depth), (theirs.rgb, theirs.sensor_depth))
            np.testing.assert_allclose(ours.prior_normal, theirs.prior_normal, atol=1e-3)
            np.testing.assert_equal(stored.camera_to_world, frame.camera_to_world)
    shutil.rmtree("data")
    assert photo.shape == (48, 64, 3) and (made.frames[3].load_photo() == photo).all()


def test_runs_share_what_prepare_wrote_and_no_resume_or_verb_prepares(monkeypatch):
    write_rgbd("data")
    ndsdf.prepare(load_config(ndsdf.Config, f"{SMALL} prepare.depth_model=null out=scene".split()))
    with monkeypatch.context() as patch:
        forbid_preparing(patch)
        tiny.call("ndsdf", "train", f"{SMALL} data.path=scene run.dir=a")
        tiny.call("ndsdf", "train", f"{SMALL} data.path=a/prepared run.dir=b run.stop_at_step=1")
        with pytest.raises(InputError, match=r"prepared with data\.held_out=2"):
            tiny.call("ndsdf", "train", f"{SMALL} data.path=a/prepared data.held_out=1")
    (shared,) = Path("scene/prepared").iterdir()
    assert Path("b/prepared/arrays.safetensors").samefile(shared / "arrays.safetensors")
    tiny.call("ndsdf", "train", f"{SMALL} data.path=scene data.held_out=1 run.dir=c run.stop_at_step=1")
    assert len(list(Path("scene/prepared").iterdir())) == 2

    for folder in ("data", "scene", "a/prepared"):
        shutil.rmtree(folder)
    forbid_preparing(monkeypatch)
    tiny.call("ndsdf", "train", "run.resume=b")
    tiny.call("ndsdf", "mesh", "run.dir=b out=again.ply")
    assert_identical(weights("a"), weights("b"))
    assert Path("again.ply").read_bytes() == Path("a/mesh.ply").read_bytes()


def test_a_shared_scene_follows_its_files_and_a_lost_one_is_made_again():
    write_rgbd("data")
    ndsdf.prepare(load_config(ndsdf.Config, f"{SMALL} prepare.depth_model=null out=scene".split()))
    Image.new("RGB", (64, 48), "blue").save("scene/rgb/frame-00.png")
    for words in ("run.dir=a", "run.dir=b run.stop_at_step=1"):
        tiny.call("ndsdf", "train", f"{SMALL} data.path=scene {words}")
    assert scenes.load_scene("a/prepared").frames[0].load().rgb[0, 0].tolist() == [0, 0, 255]
    Path("b/prepared/frames/000003.safetensors").unlink()
    tiny.call("ndsdf", "train", "run.resume=b")
    torch.testing.assert_close(weights("b"), weights("a"))


def test_a_folder_named_prepared_is_not_replaced():
    write_rgbd("data")
    Path("mine/prepared").mkdir(parents=True)
    Path("mine/prepared/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="no prepared scene"):
        tiny.call("ndsdf", "train", f"{SMALL} run.dir=mine")
    assert Path("mine/prepared/notes.txt").read_text() == "mine"


def test_a_refused_command_leaves_a_runs_scene_as_it_was():
    write_rgbd("data")
    tiny.call("ndsdf", "train", f"{SMALL} run.dir=a")
    before = Path("a/prepared/plainloop-scene.json").read_bytes()
    with pytest.raises(InputError, match="trained otherwise"):
        tiny.call("ndsdf", "train", "run.resume=a data.held_out=1")
    with pytest.raises(InputError, match="keeps the scene"):
        tiny.call("ndsdf", "train", "run.resume=a data.held_out=1 run.allow_changes=true")
    tiny.call("ndsdf", "train", "run.resume=a run.dir=b data.max_depth=9 steps=3 run.allow_changes=true")
    assert Path("b/prepared/plainloop-scene.json").read_bytes() != before
    shutil.rmtree("a/checkpoints")
    with pytest.raises(InputError, match="no checkpoint"):
        tiny.call("ndsdf", "train", f"{SMALL} data.held_out=1 run.dir=a")
    assert Path("a/prepared/plainloop-scene.json").read_bytes() == before


def test_prepare_notices_edited_photos_and_a_cut_shared_file_is_made_again():
    write_rgbd("data")
    cfg = load_config(ndsdf.Config, f"{SMALL} prepare.depth_model=null out=scene".split())
    ndsdf.prepare(cfg)
    (frame,) = Path("scene/prepared").glob("*/frames/000002.safetensors")
    whole = frame.read_bytes()
    frame.write_bytes(whole[:100])
    Path("scene/a/.preparing-killed").mkdir(parents=True)
    tiny.call("ndsdf", "train", f"{SMALL} data.path=scene run.dir=scene/a run.stop_at_step=1")
    assert frame.read_bytes() == whole and not Path("scene/a/.preparing-killed").exists()
    assert prepared.shared_place(scenes.SceneSettings(path="scene", fusion={"cell_size": 0.2})).samefile(
        frame.parents[1]
    )
    Image.new("RGB", (64, 48), "blue").save("data/frame-00.color.jpg")
    with pytest.raises(InputError, match=r"other inputs: the files in data\.path"):
        ndsdf.prepare(cfg)


def classes_at(points):
    """The ball's two halves."""
    return 1 + (points[..., 0] > ball.CENTRE[0])


def write_labelled_ball():
    """Through a distorting lens. All but the first photo have labels, which are 0 beside the ball."""
    ball.write_colmap("data", **LENS)
    camera = pycolmap.Camera(model=LENS["model"], width=ball.SIZE[1], height=ball.SIZE[0], params=LENS["parameters"])
    on_plane = camera.cam_from_img(ball.pixel_rays(np.eye(3))[..., :2].reshape(-1, 2))
    in_camera = np.column_stack([on_plane, np.ones(len(on_plane))]).reshape(*ball.SIZE, 3)
    for name in ("labels", "bearings"):
        Path("data", name).mkdir()
    for index, pose in list(enumerate(ball.poses()))[1:]:
        depth = ball.trace(pose, in_camera)[1]
        points = pose[:3, 3] + depth[..., None] * in_camera @ pose[:3, :3].T
        Image.fromarray(np.uint8(classes_at(points) * (depth > 0))).save(f"data/labels/{index}.png")
        np.save(f"data/bearings/{index}.npy", in_camera[..., :2])


def test_further_maps_are_undistorted_resized_and_drawn_with_the_rays():
    write_labelled_ball()
    data = scenes.SceneSettings(path="data", maps=("labels", "bearings"), downscale=2, held_out=0)
    prepared.make_prepared(scenes.load_scene(data), data, Path("made"))
    scene = scenes.load_scene("made")
    views, images = surface.Views(scene, scene.frames, torch.device("cpu")), torch.arange(len(scene.frames))
    rays = views.rays(images, views.first_pixels[:, None] + torch.arange(views.fewest_pixels))
    first = [Path(frame.name).stem for frame in scene.frames].index("0")
    assert (rays.maps["labels"][first] == -1).all() and rays.maps["bearings"][first].isnan().all()
    others = rays.take(images[images != first])
    in_camera = others.directions @ others.rotations
    assert (others.maps["bearings"] - in_camera[..., :2] / in_camera[..., 2:]).abs().median() < 1e-3
    assert set(others.maps["labels"].unique().tolist()) == {0, 1, 2}
    with pytest.raises(InputError, match="no folder labels"):  # those above a scene are not its own
        scenes.load_scene(scenes.SceneSettings(path=write_rgbd("data/other"), maps="labels"))


def test_the_semantic_example_learns_labels_through_a_distorting_lens():
    write_labelled_ball()
    shutil.copy(ROOT / "recipes/ndsdf.py", "ndsdf.py")
    subprocess.run(["git", "apply", ROOT / "examples/semantic_head.patch"], check=True)
    recipe = runpy.run_path("ndsdf.py")
    words = f"{tiny.WORDS['ndsdf']} steps=150 rays_per_image=32 classes=3 run.dir=a"
    words += " grid.log2_rows=12 sampler.cached.resolution=16"
    model = recipe["train"](load_config(recipe["Config"], words.split()))
    scene = scenes.load_scene("a/prepared")
    views = surface.Views(scene, scene.frames, torch.device("cpu"))
    rays = views.rays(torch.arange(16), views.first_pixels[:, None] + torch.arange(0, views.fewest_pixels, 7))
    with torch.no_grad():
        render = recipe["new_view_renderer"](model, recipe["build_sampler"](model))(rays._replace(images=None))
    on_the_ball = rays.maps["labels"] > 0
    assert (render.logits.argmax(-1) == rays.maps["labels"])[on_the_ball].float().mean() > 0.9
    assert rays.maps["labels"][on_the_ball].bincount()[1:].min() > 0.2 * on_the_ball.sum()


def test_a_picture_of_the_start_precedes_the_first_step_and_shows_the_rooms_shape(monkeypatch):
    def stop(*_):
        raise SystemExit(Path("a/report.html").read_text())

    monkeypatch.setattr(surface.CachedSampler, "refresh", stop)
    words = f"data.path={papered_room.write('scene', 1)}", "data.fusion.cell_size=0.04", "data.held_out=0", "run.dir=a"
    with pytest.raises(SystemExit, match=r"start\.png"):
        ndsdf.train(load_config(ndsdf.Config, [*SMALL.split(), *words]))
    depth = papered_room.trace(next(papered_room.poses()), False)[1]
    expected = clay(normals_from_depth(depth, papered_room.INTRINSICS, 0.5)[0], papered_room.INTRINSICS)
    drawn = np.array(Image.open("a/prepared/start.png"))[-3 * 72 :: 3, : 3 * 96 : 3] / 255
    assert np.median(np.abs(drawn - expected)) < 0.02 < expected.std()
    Path("a/prepared/start.png").unlink()
    assert prepared.is_usable(Path("a/prepared"))
