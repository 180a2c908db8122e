import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from scipy.spatial import KDTree

from recipes import ndsdf
from tests.helpers import ROOT, assert_identical, fork, metric_rows, weights
from tests.scenes.fusion.test_unmeasured import CORNER, blind_around
from tests.surface import papered_room as room
from tests.surface.scenes_on_disk import write_meta_data
from toolkit import InputError, scenes
from toolkit.training.config.layers import load_config

SMALL = "batch_size=4 rays_per_image=32 grid.log2_rows=10 sampler.cached.resolution=16 run.threads=1 run.trackers=[]"
SMALL += " data.path=scene data.fusion.cell_size=0.025 preview_downscale=4"


def train(words):
    return ndsdf.train(load_config(ndsdf.Config, f"{SMALL} {words}".split()))


def surface_error(folder, factor=1.0):
    """In the room scaled about the cameras' middle."""
    middle = room.views().centres.mean(0)
    vertices = middle + (trimesh.load(f"{folder}/mesh.ply").vertices - middle) / factor
    return np.median(np.abs(room.distance(vertices)))


def pole_recall(folder):
    return np.mean(KDTree(trimesh.load(f"{folder}/mesh.ply").vertices).query(room.POLE_AXIS)[0] < 0.06)


def test_bent_priors_give_the_room_and_its_pole_which_training_keeps(capsys):
    room.write("scene")
    train("steps=60 run.dir=a")
    assert surface_error("a") < 0.008 and pole_recall("a") == 1
    assert "in cells of 0.025" in capsys.readouterr().out
    assert {"normal", "thin_parts", "aligned_depth"} <= metric_rows("a")[0].keys()
    train("steps=60 run.dir=plain data.priors.correct=false")
    assert surface_error("plain") > 0.03


def test_a_sensor_that_misses_a_pole_is_doubted_unless_that_is_off():
    room.write("scene", sensor_factor=1)
    train("steps=60 run.dir=a")
    train("steps=1 run.dir=plain data.fusion.thin_parts=false")
    assert (pole_recall("a"), pole_recall("plain")) == (1, 0) and surface_error("a") < 0.004


def test_the_hinge_holds_a_pole_against_the_depth():
    room.write("scene", sensor_factor=1)
    words = "steps=60 loss.color=0 loss.sensor_depth=10 loss.free_space=10 loss.eikonal=0.5 loss.drift=0"
    axis = trimesh.transform_points(room.POLE_AXIS, np.linalg.inv(scenes.load_scene("scene").to_world))
    axis = torch.tensor(axis).float()
    held, worn = (train(f"{words} loss.thin_parts={weight}").sdf.distance(axis).mean() for weight in (2, 0))
    assert held < min(worn - 0.005, 0)


def test_photos_that_do_not_fit_the_sensor_leave_its_surface_in_place():
    for photo in room.write("scene", sensor_factor=1).glob("*.png"):
        Image.open(photo).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(photo)
    words = "steps=60 loss.color=10 loss.near_surface=0 loss.sensor_depth=0 loss.free_space=0 optimizer.lr=0.03"
    words += " data.fusion.thin_parts=false mesh.resolution=16"
    fields = (train(f"{words} loss.drift={weight}").sdf for weight in (10, 0))
    held, free = (sdf.distance(sdf.start.surface).abs().quantile(0.9) for sdf in fields)
    assert held < 0.7 * free


def test_adjusted_poses_are_stored_and_the_mesh_verb_repeats_the_mesh():
    room.write("scene", sensor_factor=1.04)
    train("steps=2 optimizer.lr=1e-9 run.dir=a")
    train("steps=2 optimizer.lr=1e-9 run.dir=plain data.priors.adjust_poses=false")
    assert surface_error("a", 1.04) < 0.003 and surface_error("plain", 1.04) > 2 * surface_error("a", 1.04)
    cfg = load_config(ndsdf.Config, ["run.dir=a", "out=again.ply"])
    ndsdf.mesh(cfg)
    again, first = trimesh.load("again.ply"), trimesh.load("a/mesh.ply")
    assert len(again.faces) == len(first.faces) and np.allclose(again.vertices, first.vertices)
    scene = ndsdf.load_model(cfg)[1]
    radii = [np.linalg.norm((scene.to_world @ frame.camera_to_world)[:2, 3]) for frame in scene.held_out_frames]
    assert radii == pytest.approx([0.7 * 1.04] * 2, abs=0.01)


@pytest.mark.parametrize("sensor_factor", [1.04, pytest.param(None, marks=pytest.mark.slow)])
def test_two_processes_resume_a_fused_start_exactly_without_its_capture(sensor_factor):
    room.write("scene", sensor_factor)
    words = "recipes/ndsdf.py", *SMALL.split(), "steps=6"
    fork(*words, "run.dir=straight", processes=2)
    fork(*words, "run.dir=a", "run.stop_at_step=3", processes=2)
    shutil.rmtree("scene")
    assert "Fusing" not in fork(*words, "run.dir=a", processes=2)
    assert_identical(weights("a"), weights("straight"))
    assert len(weights("a")["sdf.start.thin"]) > 10


def test_guesses_are_marked_can_be_left_out_and_the_report_follows():
    room.write("scene", sensor_factor=1)
    for index, depth in enumerate(blind_around(CORNER, 0.3)[0].depth):
        np.save(f"scene/{index}.npy", depth)
    train("steps=1 run.dir=a data.stereo.gaps=false")
    whole, page = trimesh.load("a/mesh.ply", process=False), Path("a/report.html").read_text()
    guessed = whole.metadata["_ply_raw"]["vertex"]["data"]["guessed"].astype(bool)
    ndsdf.mesh(load_config(ndsdf.Config, ["run.dir=a", "mesh.guesses=false"]))
    distances = KDTree(trimesh.load("a/mesh.ply").vertices).query(whole.vertices)[0]
    assert guessed.any() and distances[guessed].min() > 0 and np.mean(distances[~guessed] < 1e-6) > 0.99
    assert Path("a/report.html").read_text() != page


def test_weights_whose_start_has_no_planes_or_deviations_give_their_mesh():
    room.write("scene", sensor_factor=1)
    train("steps=1 run.dir=a data.fusion.planes=false")
    shutil.rmtree("a/checkpoints")
    with safe_open("a/model.safetensors", "pt") as file:
        metadata = file.metadata()
    kept = {key: value for key, value in weights("a").items() if not key.endswith((".slack", ".planar", ".hidden"))}
    save_file({key: value.clone() for key, value in kept.items()}, "a/model.safetensors", metadata)
    ndsdf.mesh(load_config(ndsdf.Config, ["run.dir=a", "out=again.ply"], trained=True))
    assert np.allclose(trimesh.load("again.ply").vertices, trimesh.load("a/mesh.ply").vertices)


def test_derived_normals_are_deflected_though_held_out_frames_have_none():
    room.write("scene")
    train("steps=4 run.dir=a deflection.derived_normals=true data.stereo.enabled=false")
    assert metric_rows("a")[-1]["angle_degrees"] > 0 and Path("a/mesh.ply").exists()


def test_the_meshs_cells_are_fusions_unless_a_size_or_a_resolution_is_set():
    room.write("scene", sensor_factor=1)
    train("steps=1 run.dir=a")
    for word, side in (("mesh.cull=true", 0.025), ("mesh.cell_size=0.1", 0.1), ("mesh.resolution=40", 1.98 / 40)):
        ndsdf.mesh(load_config(ndsdf.Config, ["run.dir=a", word]))
        assert np.median(trimesh.load("a/mesh.ply").edges_unique_length) == pytest.approx(side, rel=0.1)


@pytest.mark.parametrize("fused", [True, False])
def test_a_run_starts_from_the_weights_of_one_with_or_without_fusion(fused):
    room.write("scene", sensor_factor=1)
    first = train(f"steps=2 run.dir=a data.fusion.enabled={fused}")
    train("steps=1 data.fusion.cell_size=0.0245 optimizer.lr=1e-12 run.init_from=a run.dir=b")
    second = ndsdf.load_model(load_config(ndsdf.Config, ["run.dir=b"]))[0]
    torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_priors_that_cannot_be_fused_are_warned_of_and_the_run_resumes(capsys):
    for photo in room.write("scene").glob("*.png"):
        Image.new("RGB", room.SIZE[::-1], "grey").save(photo)
    train("steps=4 mesh.resolution=16 run.dir=straight")
    assert "warning: the depth priors could not be made to agree" in capsys.readouterr().out
    for word in ("run.stop_at_step=2", ""):
        train(f"steps=4 mesh.resolution=16 run.dir=a {word}")
    assert_identical(weights("a"), weights("straight"))


def test_a_sensors_confidence_weighs_its_own_terms_and_not_a_networks_priors():
    def terms_by_confidence(model, render, rays, *rest):
        for confidence in (0.0, 1.0):
            doubted = rays._replace(depth_confidence=torch.full_like(rays.far, confidence))
            terms.append(ndsdf.compute_losses(model, render, doubted, *rest))
        return terms[-1]

    write_meta_data("scene", sensor_depth=True)
    for fused in (True, False):
        terms, words = [], f"{SMALL} steps=1 data.fusion.cell_size=0.1 mesh.resolution=16 data.fusion.enabled={fused}"
        ndsdf.train(load_config(ndsdf.Config, words.split()), terms_by_confidence)
        assert terms[0]["sensor_depth"] == 0 < terms[1]["sensor_depth"]
        assert terms[0]["depth"] == terms[1]["depth"] > 0


def test_too_fine_a_mesh_is_refused_before_training():
    room.write("scene", sensor_factor=1)
    with pytest.raises(InputError, match=r"mesh\.cell_size gives"):
        train("mesh.cell_size=0.0001 run.dir=a")
    assert not Path("a/summary.json").exists()


@pytest.mark.parametrize("name", ["custom", "replica", "scannet", "scannetpp", "tnt"])
def test_the_published_presets_keep_the_papers_method(name):
    for preset in (ROOT / "configs/ndsdf").glob(f"{name}*.yaml"):
        data = load_config(ndsdf.Config, [str(preset)]).data
        assert not data.priors.correct and not data.fusion.enabled
