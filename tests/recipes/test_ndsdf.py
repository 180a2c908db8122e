import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from recipes import ndsdf
from tests.helpers import ROOT, assert_identical, interrupt, launch, metric_rows, summary, weights
from tests.surface.scenes_on_disk import SPHERE_CENTRE, SPHERE_RADIUS, write_meta_data, write_rgbd
from toolkit import InputError, make_accelerator, surface
from toolkit.training.config_files import load_config
from toolkit.training.settings import leaf_fields
from toolkit.training.state_files import load_state

SCRIPT = "recipes/ndsdf.py"
SMALL = (
    "batch_size=4",
    "rays_per_image=16",
    "grid.log2_rows=10",
    "sampler.cache_resolution=16",
    "mesh.resolution=16",
    "run.trackers=[]",
)


def config(*words):
    return load_config(ndsdf.Config, [*SMALL, *words])


def train(*words):
    return ndsdf.train(config(*words))


def last_state(folder):
    return load_state(max(Path(folder, "checkpoints").iterdir()))


def test_sensor_depth_reconstructs_a_sphere_in_the_inputs_coordinates():
    train(f"data.path={write_rgbd('scene')}", "steps=200", "rays_per_image=32", "mesh.resolution=48", "run.dir=a")
    mesh = trimesh.load("a/mesh.ply")
    error = np.abs(np.linalg.norm(mesh.vertices - SPHERE_CENTRE, axis=1) - SPHERE_RADIUS)
    assert np.quantile(error, 0.9) < 0.05 and mesh.area > 0.7 * 4 * np.pi * SPHERE_RADIUS**2
    assert np.abs(np.median(mesh.visual.vertex_colors[:, :3], 0) - [200, 120, 40]).max() < 12
    assert summary("a")["metrics"]["psnr"] > 25


def test_the_built_in_room_scores_itself_and_writes_previews_and_meshes():
    train("steps=4", "preview_every=2", "mesh_every=3", "data.held_out=1", "run.dir=a")
    assert 0 <= summary("a")["metrics"]["fscore"] < 0.5
    assert [(row["step"], "psnr" in row, "fscore" in row) for row in metric_rows("a")] == [
        (2, True, False),
        (3, False, True),
        (4, True, True),
    ]
    names = {"step-00000002.png", "step-00000004.png", "step-00000003.ply", "step-00000003.mesh.png", "mesh.png"}
    assert {path.name for path in Path("a/previews").iterdir()} == names
    assert np.asarray(Image.open("a/previews/mesh.png")).std() > 10


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("density.final_beta=null", "sdf.gradient=4-tap", "sdf.depth=2"),
        ("density.kind=neus", "density.final_beta=null"),
    ],
)
def test_every_parameter_is_trained(words):
    words = (f"data.path={write_meta_data('scene')}", "steps=10", "weight_decay=0", *words)
    cfg = config(*words)
    make_accelerator(cfg.run)
    fresh = ndsdf.build_model(cfg, surface.load_scene(cfg.data.path))
    trained = train(*words)
    for (name, before), after in zip(fresh.named_parameters(), trained.parameters(), strict=True):
        assert not torch.equal(before, after), name
    assert (fresh.sdf.grid.table == trained.sdf.grid.table).any(), "the two must have started alike"
    levels = (fresh.sdf.grid.table != trained.sdf.grid.table).tensor_split(fresh.sdf.grid.layout.offsets[1:-1].tolist())
    assert all(level.any() for level in levels)
    groups = ndsdf.build_optimizer(trained, cfg).param_groups
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, trained.parameters()))


CHANGES = """
batch_size=2 rays_per_image=8 lr=0.003 grid_lr_factor=3 code_lr_factor=1
density_lr_factor=3 final_lr_factor=0.5 weight_decay=1
initial_levels=1 levels_end=1 sensor_band=0.2 data.held_out=0 grid.levels=5 grid.coarsest=8 grid.finest=64
grid.log2_rows=9 grid.interpolation=smoothstep grid.kernels=plain sdf.width=32 sdf.depth=2 sdf.features=4
sdf.octaves=2 sdf.activation=softplus sdf.gradient=6-tap radiance.width=8 radiance.depth=2 radiance.code_size=0
density.kind=neus density.beta=0.05 density.final_beta=0.01 density.schedule_power=2
sampler.queries=8 sampler.samples=8
sampler.cache_resolution=8 sampler.refresh_every=1 deflection.enabled=false deflection.head.width=8
deflection.head.depth=2 deflection.head.code_size=4 deflection.anneal_end=0.9 deflection.sampling_gain=0
deflection.color_gain=0 deflection.unbias=false loss.color=[0,1,1,0] loss.normal=1 loss.depth=0 loss.eikonal=1
loss.smoothness=1 loss.curvature=0.1 loss.enclosure=0
loss.sensor_depth=0 loss.free_space=0 loss.near_surface=0 run.precision=bf16
""".split()  # noqa: SIM905


@functools.cache
def trained_table(*words):
    """After a few steps on a scene with all three kinds of geometric input."""
    with tempfile.TemporaryDirectory() as folder:
        scene = write_meta_data(Path(folder, "scene"), sensor_depth=True)
        base = ("steps=6", "batch_size=8", "rays_per_image=32", "levels_end=0.5")
        return train(f"data.path={scene}", *base, *words, f"run.dir={folder}/run").sdf.grid.table.detach()


@pytest.mark.parametrize("change", CHANGES)
def test_each_setting_acts(change, monkeypatch):
    monkeypatch.setattr(ndsdf, "save_mesh", lambda *arguments: {})
    context = ("density.final_beta=null",) if change.startswith("density_lr") else ()
    table = trained_table(*context, change)
    assert table.isfinite().all() and not torch.equal(table, trained_table(*context))


def test_no_method_setting_is_left_out_of_that():
    keys = {key for key, _, marks in leaf_fields(ndsdf.Config) if "adjustable" not in marks}
    assert keys - {change.partition("=")[0] for change in CHANGES} == {"steps", "data.path", "run.seed"}


@pytest.mark.parametrize("word", ["run.compile=true", "rays_per_image=769"])
def test_refusals_name_the_key(word):
    with pytest.raises(InputError, match=word.partition("=")[0]):
        train(f"data.path={write_meta_data('scene')}", word)


def test_cameras_near_the_walls_start_in_free_space():
    scene = surface.load_scene(write_meta_data("scene", scene_box={"radius": 0.1}))
    for _ in range(10):
        room = ndsdf.build_model(config(), scene)
        assert room.sdf.distance(torch.tensor(scene.camera_centres).float()).min() > 0.09


def test_previews_and_meshes_do_not_disturb_training():
    words = (f"data.path={write_meta_data('scene')}", "steps=6")
    assert_identical(train(*words).state_dict(), train(*words, "preview_every=1", "mesh_every=2").state_dict())


def test_the_mesh_verb_restores_the_level_schedule():
    words = ("steps=40", "levels_end=1", "initial_levels=1", "mesh_every=12", "run.stop_at_step=12", "run.dir=a")
    train(f"data.path={write_meta_data('scene')}", *words)
    ndsdf.mesh(load_config(ndsdf.Config, ["run.dir=a"]))
    assert Path("a/mesh.ply").read_bytes() == Path("a/previews/step-00000012.ply").read_bytes()
    ndsdf.mesh(load_config(ndsdf.Config, ["run.dir=a", "mesh.resolution=32", "out=fine mesh.glb"]))
    assert len(trimesh.load("fine mesh.glb", force="mesh").faces) > 3 * len(trimesh.load("a/mesh.ply").faces)
    shutil.copytree("a/checkpoints/step-00000012", "copy")
    ndsdf.mesh(load_config(ndsdf.Config, ["run.dir=copy"], trained=True))
    assert Path("copy/mesh.ply").read_bytes() == Path("a/mesh.ply").read_bytes()
    with pytest.raises(InputError, match=r"grid\.finest: 256 -> 64"):
        ndsdf.mesh(load_config(ndsdf.Config, ["run.dir=a", "grid.finest=64"]))


@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_then_resume_equals_an_uninterrupted_run(processes):
    words = (SCRIPT, *SMALL, f"data.path={write_meta_data('scene')}", "steps=120", "run.log_every=25")
    launch(*words, "run.dir=straight", processes=processes)
    interrupt("a", lambda process: process.terminate(), *words, "run.dir=a", processes=processes)
    assert (summary("a")["status"], summary("a")["processes"]) == ("stopped", processes)
    assert 25 <= summary("a")["step"] < 120
    launch(*words, "run.dir=a", processes=processes)
    assert_identical(weights("a"), weights("straight"))
    assert_identical(last_state("a"), last_state("straight"))
    assert Path("a/mesh.ply").read_bytes() == Path("straight/mesh.ply").read_bytes()


def test_two_processes_with_microbatches_agree_with_one_and_share_the_angle_map():
    # Adam would turn the rounding of gradients near zero into whole steps, so its moments are compared instead.
    words = (f"data.path={write_meta_data('scene', sensor_depth=True)}", "steps=3", "lr=1e-9")
    train(*words, "run.dir=one")
    launch(SCRIPT, *SMALL, *words, "microbatch_size=1", "run.dir=two", processes=2)
    assert summary("two")["processes"] == 2
    one, two = (last_state(folder)["angle_map"]["angles"] for folder in ("one", "two"))
    assert one.count_nonzero() > 100
    torch.testing.assert_close(two, one, rtol=0, atol=1e-3)
    one, two = (torch.load(f"{folder}/checkpoints/step-00000003/optimizer.bin")["state"] for folder in ("one", "two"))
    for index, moments in one.items():
        assert (two[index]["exp_avg"] - moments["exp_avg"]).norm() <= 0.01 * moments["exp_avg"].norm()


@pytest.mark.parametrize(
    ("damage", "word", "message"),
    [
        (shutil.rmtree, "steps=1", "scene does not exist"),
        (lambda scene: (scene / "3.png").write_text(""), "steps=1", "3.png: it is not in a known image format"),
        (lambda scene: np.save(scene / "3_normal.npy", np.ones((5, 5))), "steps=1", "3_normal.npy has shape (5, 5)"),
        (lambda scene: None, "deflection.enabeld=false", "Did you mean deflection.enabled?"),
    ],
)
def test_bad_input_ends_before_training_with_status_2_and_no_traceback(damage, word, message):
    damage(write_meta_data("scene"))
    result = launch(SCRIPT, "data.path=scene", word, "run.dir=a", launcher="python", status=2)
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not Path("a").exists()


def test_a_step_keeps_to_its_device_and_never_reads_a_value_on_the_host():
    """Meta tensors have no values, and refuse to mix with those on the CPU."""
    cfg, device = config("loss.curvature=1", "density.final_beta=null"), torch.device("meta")
    scene = surface.load_scene(write_meta_data("scene", sensor_depth=True))
    views = surface.Views(scene.frames, scene.box, device)
    room, angle_map = ndsdf.build_model(cfg, scene).to(device), surface.AngleMap(views)
    sampler = surface.CachedSampler(device, **dict(cfg.sampler))
    images = torch.arange(4, device=device)
    noise = ndsdf.Noise(images)
    sampler.refresh(room.sdf.distance, 0)
    pixels = angle_map.choose_pixels(images, 16, noise, gain=4)
    rays = views.rays(images, pixels)
    render = room(rays, sampler(room.sdf.distance, rays, room.density.width(1), noise), angle_map.angles[pixels], noise)
    sum(ndsdf.compute_losses(room, render, rays, rays.coverage(), cfg).values()).backward()
    angle_map.update(pixels, render.angle, render.foreground)
    assert all(parameter.grad.is_meta for parameter in room.parameters())


@pytest.mark.parametrize("preset", sorted((ROOT / "configs/ndsdf").glob("*.yaml")), ids=lambda path: path.name)
def test_a_preset_holds_only_what_differs_from_the_defaults(preset):
    cfg = load_config(ndsdf.Config, [str(preset)])
    assert cfg.model_dump(exclude_unset=True) == cfg.model_dump(exclude_defaults=True) != {}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_the_built_in_room_on_a_gpu(precision):
    room = ndsdf.train(ndsdf.Config(run={"dir": "a", "precision": precision}))
    assert room.sdf.grid.table.is_cuda and summary("a")["metrics"]["fscore"] > 0.8
