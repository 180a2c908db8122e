"""The depth and normal networks here are tiny and untrained. They test the loading, not the priors' quality."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import trimesh
from PIL import Image, ImageCms
from scipy import ndimage

from tests import tiny
from tests.surface import ball
from tests.surface.scenes_on_disk import all_rays, write_rgbd
from toolkit import InputError
from toolkit.images.video import write_video
from toolkit.scenes import PrepareSettings, SceneSettings, load_scene, preparing
from toolkit.scenes.depth_maps import back_project, find_anchors
from toolkit.scenes.files.predictions import depth_from_disparity
from toolkit.scenes.preparing import prepare_scene
from toolkit.scenes.preparing.networks import Network
from toolkit.scenes.preparing.selection import choose_frames, write_frames
from toolkit.training.config.layers import load_config

CPU = torch.device("cpu")
BACKBONE = {
    "hidden_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "out_indices": [1, 2, 3, 4],
    "reshape_hidden_states": False,
}
NECK = {"neck_hidden_sizes": [4, 4, 4, 4], "fusion_hidden_size": 8}


def tiny_depth_model(folder, kind="relative"):
    backbone = transformers.Dinov2Config(patch_size=14, **BACKBONE)
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, head_hidden_size=4, depth_estimation_type=kind, **NECK
    )
    model = transformers.DepthAnythingForDepthEstimation(config)
    model.head.conv3.bias.data.fill_(1)
    model.save_pretrained(folder)
    transformers.DPTImageProcessor(
        size={"height": 70, "width": 70}, keep_aspect_ratio=True, ensure_multiple_of=14
    ).save_pretrained(folder)
    return folder


def tiny_normal_model(folder):
    config = transformers.Tipsv2DptConfig(backbone_config=transformers.Tipsv2VisionConfig(**BACKBONE), **NECK)
    transformers.Tipsv2DptForNormalEstimation(config).save_pretrained(folder)
    transformers.Tipsv2DptImageProcessor(size={"height": 56, "width": 56}).save_pretrained(folder)
    return folder


def prepare(source, out="out", **settings):
    return prepare_scene(
        SceneSettings(path=source), Path(out).absolute(), PrepareSettings(**{"depth_model": None} | settings), CPU
    )


def test_real_model_classes_load_from_a_folder_and_give_a_posed_scene_priors():
    scene = prepare(
        ball.write_colmap("scene"), depth_model=tiny_depth_model("depth"), normal_model=tiny_normal_model("normal")
    )
    rays = all_rays(scene)
    assert rays.prior_depth.isfinite().all() and rays.prior_normal.isfinite().all() and rays.prior_mask.any()
    assert Network("depth", "depth", CPU).gives_disparity
    assert not Network("depth", tiny_depth_model("metric", "metric"), CPU).gives_disparity


def test_disparity_becomes_true_depth_despite_hidden_and_stray_points():
    rng = np.random.default_rng(0)
    depth = 1 + 5 * ndimage.zoom(rng.random((3, 4)), 16, order=1)
    points = rng.permutation(back_project(depth, ball.INTRINSICS))[:300]
    points[:90] *= rng.uniform(0.3, 3, (90, 1))
    points = np.concatenate([points, 1.5 * points[90:], -points])
    converted, anchored = depth_from_disparity(7 / depth + 3, find_anchors(points, ball.INTRINSICS, ball.SIZE))
    assert anchored
    np.testing.assert_allclose(converted, depth, rtol=1e-3)
    guessed, anchored = depth_from_disparity(7 / depth + 3, find_anchors(points[:5], ball.INTRINSICS, ball.SIZE))
    assert not anchored and np.corrcoef(guessed.ravel(), depth.ravel())[0, 1] > 0.9
    assert not depth_from_disparity(depth, find_anchors(points, ball.INTRINSICS, ball.SIZE))[1]


class Oracle:
    """Stands in for a network that is always right about the ball, in a network's own units and axes."""

    gives_disparity, needs_prompt, calls, fail_at = True, False, 0, None

    def __init__(self, task, name, device):
        traced = [ball.trace(pose, ball.pixel_rays()) for pose in ball.poses()]
        disparities = [np.divide(5, depth, where=depth > 0, out=0 * depth) - 1 for _, depth, _ in traced]
        answers = disparities if task == "depth" else [normals * [1, -1, -1] for _, _, normals in traced]
        self.answers = {rgba[..., :3].tobytes(): answer for (rgba, _, _), answer in zip(traced, answers, strict=True)}

    def __call__(self, rgb, size):
        type(self).calls += 1
        if self.calls == self.fail_at:
            raise KeyboardInterrupt
        return self.answers[rgb.tobytes()]


@pytest.fixture
def oracle(monkeypatch):
    fresh = type("Fresh", (Oracle,), {})
    monkeypatch.setattr(preparing, "Network", fresh)
    return fresh


@pytest.mark.parametrize("normal_model", [None, "oracle"])
def test_priors_from_a_right_network_are_right(oracle, normal_model, capsys):
    scene = prepare(ball.write_colmap("scene"), depth_model="oracle", normal_model=normal_model)
    assert not scene.warnings and "warning" not in capsys.readouterr().out
    for frame, pose in zip(scene.frames, ball.poses(), strict=True):
        (_, depth, normals), maps = ball.trace(pose, ball.pixel_rays()), frame.load()
        mask = maps.prior_mask & (depth > 0)
        assert mask.sum() > 0.5 * (depth > 0).sum()
        assert (maps.prior_depth[maps.prior_mask & (depth == 0)] > 10 * maps.prior_depth[mask].mean()).all()
        ratios = maps.prior_depth[mask] / depth[mask]
        assert ratios.std() < 0.02 * ratios.mean() and np.median((maps.prior_normal * normals).sum(-1)[mask]) > 0.99


def test_the_default_network_is_optional_and_its_absence_loses_no_priors(oracle, monkeypatch, capsys):
    def absent(*_):
        raise InputError("Cannot load it.")

    def run(network, out="out", mode="room"):
        monkeypatch.setattr(preparing, "Network", network)
        return prepare_scene(SceneSettings(path=folder, mode=mode), Path(out).absolute(), PrepareSettings(), CPU)

    folder = ball.write_colmap("scene")
    assert not run(lambda *_: pytest.fail("an object needs no network"), "object", "object").maps
    assert not run(absent).maps and "note: Cannot load it." in capsys.readouterr().out
    with pytest.raises(InputError, match="Cannot load it"):
        prepare(folder, "named", depth_model="mine")
    oracle.fail_at = 10
    with pytest.raises(KeyboardInterrupt):
        run(oracle)
    assert not run(absent).maps and len(list(Path("out/priors").iterdir())) == 2 * 3
    priors = all_rays(run(oracle)).prior_depth
    torch.testing.assert_close(all_rays(run(absent)).prior_depth, priors)
    folder = Path("out")  # now a posed scene with priors of its own
    torch.testing.assert_close(all_rays(run(absent, "copy")).prior_depth, priors)
    assert "prior_depth" in run(oracle, "copy").maps


def test_a_folder_with_numbered_files_continues_with_them(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(preparing, "file_stems", lambda names: [f"{n:06d}" for n, _ in enumerate(names)])
        prepare(folder := ball.write_colmap("scene"))
    record = json.loads(Path("out/prepare.json").read_text())
    Path("out/prepare.json").write_text(json.dumps({key: record[key] for key in ("inputs", "cameras", "networks")}))
    Path("out/rgb/000003.png").unlink()
    assert prepare(folder).frames[3].name == "000003" and len(list(Path("out/rgb").iterdir())) == 16


def test_it_continues_where_it_stopped_and_redoes_only_the_priors_for_another_model(oracle):
    folder, oracle.fail_at = ball.write_colmap("scene"), 12
    with pytest.raises(KeyboardInterrupt):
        prepare(folder, depth_model="oracle")
    with pytest.raises(InputError, match="not fully prepared"):
        load_scene("out")
    resumed = all_rays(prepare(folder, depth_model="oracle"))
    assert oracle.calls == 17 + 2 * 6, "six frames tell depth from disparity, in each command"
    torch.testing.assert_close(resumed, all_rays(prepare(folder, "straight", depth_model="oracle")), rtol=0, atol=0)
    written = Path("out/rgb/0.png").stat().st_mtime_ns
    assert not prepare(folder).maps and Path("out/rgb/0.png").stat().st_mtime_ns == written


@pytest.mark.parametrize("write", [ball.write_colmap, ball.write_idr, ball.write_sdfstudio])
def test_without_a_model_a_posed_scene_keeps_its_rays_and_maps(write):
    before, after = load_scene(write("scene")), prepare("scene")
    torch.testing.assert_close(all_rays(after), all_rays(before), atol=2e-3, rtol=0)
    np.testing.assert_allclose(after.to_world, before.to_world, atol=1e-9)
    assert (before.points is None) == (after.points is None)


def test_sensor_depth_stays_in_its_units_and_its_holes_do_not_mask_new_priors():
    before, after = load_scene(write_rgbd("scene")), prepare("scene")
    np.testing.assert_allclose(*(all_rays(s).sensor_distance * s.scale for s in (after, before)), atol=1e-5)
    assert after.normals_from_sensor
    rays = all_rays(prepare("scene", depth_model=tiny_depth_model("depth", "metric")))
    assert rays.prior_mask[rays.sensor_distance == 0].float().mean() > 0.5


def test_a_folders_photos_keep_their_alpha_and_leave_out_an_earlier_result():
    folder = ball.write_transforms("scene", alpha=True) / "images"
    prepare("scene", folder / "earlier")
    with pytest.raises(InputError, match="could not relate the 16 pictures"):
        prepare(folder)
    assert Image.open("out/colmap/images/camera-0/0.png").mode == "RGBA"


def test_the_sharp_frames_of_the_moving_part_are_chosen():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).random((64, 400)), 1) + np.sin(np.arange(400) / 9)
    offsets = [0] * 100 + list(range(0, 300, 3))
    pictures = [ndimage.gaussian_filter(texture[:, x : x + 96], 2 * bool(i % 3)) for i, x in enumerate(offsets)]
    chosen = choose_frames((np.uint8(100 + 70 * picture) for picture in pictures), 12)
    assert len(chosen) == 12 and sum(index % 3 == 0 for index in chosen) == 12
    assert sum(index < 100 for index in chosen) <= 3 and np.diff([offsets[index] for index in chosen]).max() < 70


def test_an_iphones_heic_photos_are_read_upright_and_in_srgb():
    # Display P3's primaries, as the ICC gives them under D50, take the place of sRGB's.
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        start = int.from_bytes(profile[profile.index(tag) + 4 :][:4]) + 8
        profile[start : start + 12] = np.rint(np.array(xyz) * 65536).astype(">i4").tobytes()
    exif = Image.Exif()
    exif[0x0112] = 6
    Path("photos").mkdir()
    for index in range(3):
        picture = Image.new("RGB", (96, 64), (234, 51, 35))  # sRGB's pure red, in Display P3
        picture.save(f"photos/IMG_{index}.HEIC", quality=95, exif=exif.tobytes(), icc_profile=bytes(profile))
    with pytest.raises(InputError, match="could not relate the 3 pictures"):
        prepare("photos")
    frame = np.array(Image.open("out/colmap/images/camera-0/IMG_0.jpg"), int)
    assert frame.shape == (96, 64, 3) and np.abs(frame - [255, 0, 0]).max() < 16


def test_photos_that_changed_in_place_and_edited_priors_are_refused():
    Path("photos").mkdir()
    for shade, message in ((0, "could not relate"), (255, "other inputs: the pictures in")):
        for index in range(3):
            Image.new("L", (64, 64), shade).save(f"photos/{index}.bmp")
        with pytest.raises(InputError, match=message):
            prepare("photos", "first")
    prepare(folder := ball.write_colmap("scene"), depth_model=tiny_depth_model("depth"))
    np.save("out/priors/3_depth.npy", np.ones((4, 4)))
    with pytest.raises(InputError, match=r"3_depth\.npy has been changed"):
        prepare(folder)
    assert Path("out/meta_data.json").exists() and np.load("out/priors/3_depth.npy").shape == (4, 4)


def test_photos_are_turned_shrunk_and_sorted_by_camera():
    exif = Image.Exif()
    exif[0x0112], exif[0x8769] = 6, {0xA405: 26}
    for name in "abc":
        Image.new("RGB", (200, 100)).save(f"{name}.jpg", exif=exif if name == "b" else Image.Exif())
    write_frames([Path(f"{name}.jpg") for name in "abc"], Path("images"), 10, 100)
    turned = Image.open("images/camera-1/b.jpg")
    assert (
        turned.size == (50, 100) and 0x0112 not in turned.getexif() and turned.getexif().get_ifd(0x8769)[0xA405] == 26
    )
    assert len(list(Path("images/camera-0").iterdir())) == 2


def around_a_textured_ball(count):
    texture = np.random.default_rng(0).random((40, 40, 40))
    in_camera = ball.pixel_rays(np.array([[420.0, 0, 160], [0, 420, 120], [0, 0, 1]]), (240, 320))
    poses, pictures = [], []
    for turn in np.linspace(0, 1.2, count):
        pose = trimesh.transformations.rotation_matrix(turn, [0.3 * np.sin(5 * turn), 1, 0], [0, 0, 2])
        pose[:3, 3] += ball.CENTRE - [0, 0, 2]
        _, depth, normals = ball.trace(pose, in_camera)
        grey = ndimage.map_coordinates(texture, np.moveaxis(20 + 19 * normals @ pose[:3, :3].T, 2, 0), order=1)
        pictures.append(np.uint8(255 * grey * (depth > 0))[..., None].repeat(3, 2))
        poses.append(pose)
    return np.array(poses), pictures


def test_photos_that_the_first_features_leave_out_get_their_true_poses(request, monkeypatch, capsys):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    monkeypatch.setitem(preparing.poses._FEATURES, "peak_threshold", 0.02)
    poses, pictures = around_a_textured_ball(7)
    Path("photos").mkdir()
    for index, picture in enumerate(pictures):
        Image.fromarray(picture // (3 if index == 3 else 1)).save(f"photos/é #{index}.png")
    scene = prepare("photos")
    assert "more features are tried" in capsys.readouterr().out
    assert [frame.name for frame in scene.frames] == [f"é #{index}" for index in range(7)]
    _, aligned, _ = trimesh.registration.procrustes(scene.camera_centres, poses[:, :3, 3], reflection=False)
    assert np.linalg.norm(aligned - poses[:, :3, 3], axis=1).max() < 0.03


def test_a_video_gets_its_true_poses(request, capsys):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    poses, pictures = around_a_textured_ball(24)
    write_video(Path("clip: 1.mp4"), pictures)
    words = (
        "data.path=clip: 1.mp4",
        "out=out",
        "prepare.frames=8",
        "run.threads=1",  # with more, COLMAP's result varies, and now and then lacks frames
        f"prepare.depth_model={tiny_depth_model('depth')}",
    )
    recipe = tiny.recipe("ndsdf")
    recipe.prepare(load_config(recipe.Config, words))
    output = capsys.readouterr().out
    assert "8 of 8 frames have a pose" in output and "depth priors, normals" in output
    true = np.array([poses[int(path.stem)][:3, 3] for path in sorted(Path("out/colmap/images/camera-0").iterdir())])
    _, aligned, _ = trimesh.registration.procrustes(load_scene("out").camera_centres, true, reflection=False)
    assert np.linalg.norm(aligned - true, axis=1).max() < 0.03

    # A frame that the user deletes must not move the later photos onto other poses.
    photos = [frame.load().rgb for frame in load_scene("out").frames]
    sorted(Path("out/colmap/images/camera-0").iterdir())[2].unlink()
    scene = prepare("clip: 1.mp4", frames=8)
    np.testing.assert_array_equal([frame.load().rgb for frame in scene.frames], photos[:2] + photos[3:])


def test_refusals_leave_everything_as_it_was(monkeypatch):
    folder = ball.write_colmap("scene")
    Path("empty").mkdir()
    Path("text.mp4").write_text("text")
    for source, out, settings, message in [
        (folder, "scene", {}, "prepare did not make it"),
        (folder, "out", {"depth_model": "empty"}, "Cannot load prepare.depth_model=empty"),
        (folder, "out", {"normal_model": "empty"}, "needs prepare.depth_model"),
        ("empty", "out", {}, "holds no JPEG"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(source, out, **settings)
    assert not Path("out").exists()
    with pytest.raises(InputError, match="Cannot read the video"):
        prepare("text.mp4", "video")
    prepare(folder)
    description = Path("out/meta_data.json").read_text()
    with pytest.raises(InputError, match=r"other inputs: the content of data\.path"):
        prepare(ball.write_idr("other"))
    assert json.loads(description) == json.loads(Path("out/meta_data.json").read_text())
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    with pytest.raises(InputError, match=r"needs pycolmap.*\[capture\]"):
        prepare(folder / "images", "new")


def test_the_scenes_points_tell_depth_from_disparity_whatever_the_config_says(oracle):
    answer = oracle.__call__
    oracle.__call__ = lambda self, rgb, size: np.float32(5 / np.maximum(answer(self, rgb, size) + 1, 0.5))
    depth = ball.trace(ball.poses()[0], ball.pixel_rays())[1]
    maps = prepare(ball.write_colmap("scene"), depth_model="oracle").frames[0].load()
    ratios = maps.prior_depth[maps.prior_mask & (depth > 0)] / depth[maps.prior_mask & (depth > 0)]
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_scan_that_lies_on_its_side_reaches_the_networks_upright(oracle, turns):
    """The oracle knows each picture only one way up, so the photos are stored turned."""
    roll = np.linalg.matrix_power(np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]), turns)
    pose, (fx, _, cx), (_, fy, cy) = ball.poses()[0], *ball.INTRINSICS[:2]
    (rgba, depth, normals), (height, width) = ball.trace(pose, ball.pixel_rays()), ball.SIZE
    for _ in range(turns):
        fx, fy, cx, cy, height, width = fy, fx, cy, width - cx, width, height
    Image.fromarray(np.rot90(rgba[..., :3], turns)).save("0.png")
    frame = {"rgb_path": "0.png", "camtoworld": (pose @ roll).tolist()}
    frame["intrinsics"] = [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]
    content = {"mode": "object", "up": (-pose[:3, 1]).tolist(), "frames": [frame], "scene_box": {"radius": 9}}
    Path("meta_data.json").write_text(json.dumps(content))
    maps = prepare("meta_data.json", depth_model="oracle", normal_model="oracle").frames[0].load()
    in_world = np.rot90(maps.prior_normal, -turns) @ (pose @ roll)[:3, :3].T
    np.testing.assert_allclose(in_world[depth > 0], normals[depth > 0] @ pose[:3, :3].T, atol=2e-3)


def test_dinov2s_dpt_heads_predict_depth_and_are_not_padded():
    config = transformers.DPTConfig(backbone_config=transformers.Dinov2Config(patch_size=14, **BACKBONE), **NECK)
    transformers.DPTForDepthEstimation(config).save_pretrained("nyu")
    transformers.DPTImageProcessor(do_resize=False, do_pad=True, size_divisor=14).save_pretrained("nyu")
    network, seen = Network("depth", "nyu", CPU), []
    network._model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
    assert not network.gives_disparity and network(np.full((48, 64, 3), 255, np.uint8), (48, 64)).shape == (48, 64)
    assert (seen[0]["pixel_values"] == 1).all()


def test_prompt_depth_anything_gets_the_sensors_depth():
    backbone = transformers.Dinov2Config(patch_size=14, **BACKBONE)
    model = transformers.PromptDepthAnythingForDepthEstimation(
        transformers.PromptDepthAnythingConfig(
            backbone_config=backbone, reassemble_hidden_size=16, head_hidden_size=4, **NECK
        )
    )
    model.head.conv3.weight.data.zero_()  # so that it predicts the prompt's least value everywhere
    model.save_pretrained("prompted")
    transformers.PromptDepthAnythingImageProcessor(size={"height": 56, "width": 56}).save_pretrained("prompted")
    sensor = prepare(write_rgbd("scene"), depth_model="prompted").frames[0].load().sensor_depth
    np.testing.assert_allclose(np.load("out/priors/frame-00_depth.npy"), sensor[sensor > 0].min(), rtol=1e-4)
    with pytest.raises(InputError, match="refines a sensor's depth"):
        prepare(ball.write_colmap("photos"), "other", depth_model="prompted")
