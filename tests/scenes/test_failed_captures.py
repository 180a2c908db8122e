"""Captures that cannot give a true surface stop early, and what preparing finds stays with the scene."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from tests.surface import ball
from tests.surface.scenes_on_disk import colmap_places
from toolkit import InputError
from toolkit.images.video import write_video
from toolkit.scenes import PrepareSettings, SceneSettings, load_scene, preparing
from toolkit.scenes.preparing import prepare_scene
from toolkit.scenes.preparing.names import file_stems

TEXTURE = np.uint8(255 * ndimage.zoom(np.random.default_rng(0).random((16, 64, 3)), (8, 8, 1), order=1))


class PosingBeganError(Exception):
    pass


def prepare(source, out="out"):
    settings = PrepareSettings(depth_model=None)
    return prepare_scene(SceneSettings(path=source), Path(out).absolute(), settings, torch.device("cpu"))


def save(pictures, folder="photos", suffix=".png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(pictures):
        Image.fromarray(pixels).save(f"{folder}/IMG_{index + 70}{suffix}")
    return folder


def traced():
    return [ball.trace(pose, ball.pixel_rays())[0][..., :3] for pose in ball.poses()]


@pytest.fixture
def no_colmap(monkeypatch):
    def estimate_poses(*_):
        raise PosingBeganError

    monkeypatch.setattr(preparing, "estimate_poses", estimate_poses)


def test_too_few_placed_photos_are_an_error_that_names_the_others_each_time(monkeypatch):
    colmap_places(monkeypatch, 6)
    save(traced())
    for _ in range(2):
        with pytest.raises(InputError, match=r"6 of 16 .* place IMG_76\.png, .*IMG_85\.png\.\nShoot again"):
            prepare("photos")
    part = prepare("out/colmap", "part")
    assert len(part.frames) == 6 and "10 of 16 files" in part.warnings[0]


def test_a_videos_unplaced_frames_are_named_by_their_times_whenever_the_scene_is_read(monkeypatch):
    colmap_places(monkeypatch, 14)
    write_video(Path("walk.mp4"), traced(), fps=2)
    prepare("walk.mp4")
    assert "could not place 000014 at 0:07.0, 000015 at 0:07.5." in load_scene("out").warnings[0]


def test_photos_keep_their_names_and_maps_named_like_them_are_found(monkeypatch):
    colmap_places(monkeypatch, 15)
    save(traced()[:8], "trip/day 1")
    save(traced()[8:], "trip/day 2")
    scene = prepare("trip")
    assert [frame.name for frame in scene.frames[7:9]] == ["day 1-IMG_77", "day 2-IMG_70"]
    assert "could not place day 2/IMG_77.png." in scene.warnings[0]
    Path("out/labels").mkdir()
    np.save("out/labels/day 2-IMG_70.npy", np.full(ball.SIZE, 7))
    frames = load_scene(SceneSettings(path="out", maps="labels")).frames
    assert [frame.load().extra["labels"].max() for frame in frames[7:10]] == [-1, 7, -1]


@pytest.mark.parametrize(
    ("names", "stems"),
    [
        (["a/IMG 1", "b/写真.2"], ["IMG 1", "写真.2"]),
        (["/x/a/1", "/x/b/1", "/x/2"], ["a-1", "b-1", "2"]),
        (["x/a", "x/A", "x/a-2", "x/\xe9", "x/e\u0301"], ["a", "A-3", "a-2", "\xe9", "e\u0301-2"]),
        ([".a", "1:2", "1?2", "\udce9", 150 * "\xe9"], ["_a", "1_2", "1_2-2", "_", 100 * "\xe9"]),
    ],
)
def test_stems_are_distinct_on_any_file_system(names, stems):
    assert file_stems(names) == stems


def test_every_file_beside_the_photos_is_counted(monkeypatch):
    colmap_places(monkeypatch, 16)
    save(traced(), "trip/DCIM/100")
    save(traced(), "trip/depth")
    Image.fromarray(TEXTURE).save("trip/preview.gif")
    Path("trip/poses.log").touch()
    (warning,) = prepare("trip").warnings
    assert "18 of 34 files" in warning and "depth/*.png (16), preview.gif, poses.log" in warning


def test_panoramas_are_refused_and_ordinary_views_of_their_shape_are_not(no_colmap):
    around = np.concatenate([TEXTURE[:, :128], TEXTURE[:, 127::-1]], 1)
    write_video(Path("360.mp4"), [np.roll(around, 9 * step + 20, 1) for step in range(4)])
    wide = [TEXTURE[:, 30 * step :][:, :256] for step in range(4)]
    y, x = np.mgrid[:128, :256]
    circles = np.hypot(x % 128 - 64, y - 64)[..., None] < 64
    for source in ("360.mp4", save([picture * circles for picture in wide], "fisheyes")):
        with pytest.raises(InputError, match="panoramas"):
            prepare(source, f"{source}.out")
    on_a_backdrop = [np.where(np.hypot(x - 128, y - 64)[..., None] < 50, p, np.uint8(y[..., None])) for p in wide]
    for source in (save(wide, "wide"), save(on_a_backdrop, "backdrop")):
        with pytest.raises(PosingBeganError):
            prepare(source, f"{source}.out")


def test_a_turntables_background_is_refused_unless_it_is_hidden(no_colmap):
    y, x = np.mgrid[:128, :160]
    inside = np.hypot(x - 80, y - 64) < 40
    photos = [np.where(inside[..., None], TEXTURE[:, 40 * n :][:, :160], TEXTURE[:, -160:]) for n in range(4)]
    with pytest.raises(InputError, match="still background"):
        prepare(save(photos))
    shutil.copytree("photos", "masked/images")
    save([np.uint8(255) * inside] * 4, "masked/masks", ".png.png")
    save([np.dstack([photo, np.uint8(255) * inside]) for photo in photos], "cutout")
    for source in ("masked", "cutout"):
        with pytest.raises(PosingBeganError):
            prepare(source, f"{source}.out")
        frames = np.array([Image.open(path) for path in sorted(Path(f"{source}.out/colmap/images").glob("*/*"))])
        assert len(frames) == 4 and (frames[:, ~inside] == [128, 128, 128, 0]).all()
        np.testing.assert_array_equal(frames[:, inside, :3], np.array(photos)[:, inside])


def test_a_mask_of_a_passer_by_is_no_outline_of_an_object(monkeypatch):
    colmap_places(monkeypatch, 16)
    mask = np.full(ball.SIZE, 255, np.uint8)
    mask[:20, :10] = 0
    save(traced(), "shoot/images")
    save([mask] * 16, "shoot/masks")
    scene = prepare("shoot")
    assert scene.maps == {"pixel_mask"} and (scene.frames[3].load().pixel_mask == (mask > 0)).all()


@pytest.mark.parametrize(
    ("name", "text", "tool"),
    [
        ("images/IMG_70.xmp", '<x:xmpmeta><rdf:Description xcr:Version="3"/></x:xmpmeta>', "RealityCapture"),
        ("cache/cameras.sfm", "{}", "Meshroom"),
        ("bundle.out", "# Bundle file v0.3", "Bundler"),
        ("model.nvm", "NVM_V3", "VisualSFM"),
        ("poses_bounds.npy", "", "LLFF"),
    ],
)
def test_another_tools_cameras_are_not_replaced_without_a_word(no_colmap, name, text, tool):
    save(traced()[:3], "shoot/images")
    (file := Path("shoot", name)).parent.mkdir(exist_ok=True)
    file.write_text(text)
    with pytest.raises(InputError, match=f"{tool}'s cameras in {name}"):
        prepare("shoot")


@pytest.mark.slow
@pytest.mark.real_data
def test_the_bedroom_fails():
    with pytest.raises(InputError, match=r"could not (place .*no_overlap_\d\.jpg|relate)(.|\n)*Shoot again"):
        prepare(Path(os.environ["PLAINLOOP_DATA"], "scenes/bedroom"))
