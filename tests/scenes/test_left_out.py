"""A scene names the photos that it does not use, and its lengths have units."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.scenes.test_outliers import moved, tour
from toolkit.scenes import SceneSettings, load_scene, preparing
from toolkit.scenes.capture import Capture
from toolkit.scenes.normalise import make_scene
from toolkit.scenes.preparing.writing import write_scene
from toolkit.scenes.scene import in_units
from toolkit.scenes.settings import PrepareSettings
from toolkit.scenes.stored import save_scene


def test_each_unused_photo_is_named_with_its_reason_also_once_the_scene_is_stored():
    shots = moved(tour(count=24), [7])
    shots[0], shots[1] = replace(shots[0], camera_to_world=None), replace(shots[1], photo=Path("gone.jpg"))
    shots[2] = replace(shots[2], split="unlisted")
    capture = Capture("a test", Path(), shots, metric=True, left_out=(("with no pose", ["blurred.jpg"]),))
    scene = make_scene(capture, SceneSettings(every=2))
    assert dict(scene.left_out) == {
        "with no pose": ["blurred.jpg"],
        "with no image": ["gone.jpg"],
        "with a pose that is not finite": ["f0"],
        "passed over (data.every)": [f"f{index}" for index in range(4, 24, 2)],
        "outside the capture's training split": ["f2"],
        "with a camera far from all others (data.drop_outliers)": ["f7"],
    }
    assert " m away)" in scene.describe() and scene.describe().splitlines()[1].endswith(" m")
    save_scene(scene, Path("stored"), {})
    write_scene(scene, Path("prepared"), [frame.name for frame in scene.frames], None)
    assert load_scene("stored").left_out == load_scene("prepared").left_out == scene.left_out


@pytest.mark.parametrize(
    ("lengths", "metric", "words"),
    [(0.015, True, "0.015 m"), (np.array([4104.0, 2500, 3]), False, "4100 x 2500 x 3 input units")],
)
def test_a_length_in_words(lengths, metric, words):
    assert in_units(lengths, metric) == words


def test_photos_that_colmap_did_not_place_or_was_not_given_keep_the_users_names(monkeypatch):
    def place_all_but_the_first(project, *_):
        (model := project / "sparse").mkdir()
        (model / "cameras.txt").write_text("1 PINHOLE 40 30 30 30 20 15\n")
        frames = sorted(project.glob("images/*/*"))[1:]
        lines = (f"{n} 1 0 0 0 {n / 4} {n % 2 / 4} 0 1 camera-0/{frame.name}\n\n" for n, frame in enumerate(frames))
        (model / "images.txt").write_text("".join(lines))

    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (7, 30, 40, 3), np.uint8)):
        Image.fromarray(pixels).save(f"photos/é {index}.v2.png")
    monkeypatch.setattr(preparing, "estimate_poses", place_all_but_the_first)
    monkeypatch.setattr(preparing.selection, "choose_frames", lambda *_: range(6))
    data = SceneSettings(path=Path("photos"), mode="room", stereo={"enabled": False})
    scene = preparing.prepare_scene(data, Path.cwd() / "out", PrepareSettings(frames=6, depth_model=None), "cpu")
    assert dict(scene.left_out) == {"with no pose": ["é 0.v2.png"], "passed over (prepare.frames)": ["é 6.v2.png"]}
    project = load_scene(data.model_copy(update={"path": Path("out/colmap")}))
    assert dict(project.left_out) == {"with no pose": ["é 0.v2.jpg"]}
