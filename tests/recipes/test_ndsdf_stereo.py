import json
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

from recipes import ndsdf
from tests.helpers import ROOT, fork
from tests.scenes.stereo import yard
from toolkit import InputError, scenes
from toolkit.training.config.layers import load_config

SMALL = "batch_size=4 rays_per_image=32 grid.log2_rows=10 sampler.cached.resolution=16 run.threads=1 run.trackers=[]"
SMALL += " data.path=scene data.held_out=0"


def config(words):
    return load_config(ndsdf.Config, f"{SMALL} {words}".split())


@pytest.mark.parametrize("mode", ["room", "object"])
def test_photos_alone_give_a_house_front_with_its_bare_panel_and_without_the_sky(mode):
    yard.write("scene")
    ndsdf.train(config(f"steps=40 run.dir=a data.mode={mode}"))
    vertices = trimesh.load("a/mesh.ply").vertices
    assert np.median(yard.distance(vertices)) < 0.025  # a pixel is 0.03
    assert vertices[:, 2].max() < yard.ROOF + 0.35
    wanted = [[-0.5, 0, 0.85], [1.2, 0, 1.3], [0, -0.5, 0], yard.BALL - [0, yard.RADIUS, 0]]
    assert KDTree(vertices).query(wanted)[0].max() < 0.07
    assert not list(Path("a").glob(".stereo*"))


def test_the_depth_is_written_under_the_photos_names_in_the_inputs_coordinates():
    yard.write("scene")
    ndsdf.train(cfg := config("steps=1 run.dir=a"))
    ndsdf.depth(cfg)
    camera, true = json.loads(Path("a/depth/cameras.json").read_text())[2], yard.views()
    assert camera["depth"] == "depths/IMG 2.npy"
    np.testing.assert_allclose(camera["camera_to_world"], true.poses[2], atol=1e-5)
    assert np.median(np.abs(np.load(Path("a/depth", camera["depth"])) - true.depth[2])[true.depth[2] > 0]) < 0.03
    cloud = trimesh.load("a/depth/points.ply")
    assert len(cloud.vertices) > 5000 and np.median(yard.distance(cloud.vertices)) < 0.015
    np.testing.assert_allclose(np.median(cloud.colors[:, :3], 0), 255 * 0.45 * np.array([1, 0.8, 0.7]), atol=6)

    Path("a/depth/cameras.json").write_text("my notes")
    with pytest.raises(InputError, match="has been changed"):
        ndsdf.depth(cfg)


def test_without_stereo_a_run_starts_from_a_sphere_and_has_no_depth_to_write():
    yard.write("scene")
    model = ndsdf.train(cfg := config("steps=1 run.dir=a data.stereo.enabled=false mesh.resolution=16"))
    assert not model.sdf.has_start
    with pytest.raises(InputError, match="no depth to write"):
        ndsdf.depth(cfg)

    ndsdf.train(config("steps=1 run.dir=b run.init_from=a mesh.resolution=16"))  # its weights belong to its cube
    first, second, by_stereo = (scenes.load_scene(path).to_world for path in ("a/prepared", "b/prepared", "scene"))
    assert np.allclose(first, second) and not np.allclose(first, by_stereo, atol=0.1)


def test_two_processes_prepare_the_scene_that_one_does():
    yard.write("scene")
    for processes in (1, 2):
        fork(ROOT / "recipes/ndsdf.py", *SMALL.split(), "steps=1", f"run.dir={processes}", processes=processes)
    for name in ("arrays.safetensors", "frames/000001.safetensors"):
        assert Path("1/prepared", name).read_bytes() == Path("2/prepared", name).read_bytes()
