import functools
import pkgutil
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from recipes import ndsdf
from tests.helpers import ROOT, assert_identical, fork, forked, has_logged, metric_rows, summary, wait_until, weights
from tests.surface import ball, papered_room
from tests.surface.scenes_on_disk import SPHERE_CENTRE, SPHERE_RADIUS, all_rays, write_meta_data, write_rgbd
from toolkit import InputError, make_accelerator, scenes, surface
from toolkit.meshes.evaluation.scores import score_mesh
from toolkit.training.checkpoints.state_files import load_state
from toolkit.training.config.layers import load_config, read_settings_file
from toolkit.training.settings import flatten, leaf_fields

SCRIPT = "recipes/ndsdf.py"
SMALL = (
    "batch_size=4",
    "rays_per_image=16",
    "grid.log2_rows=10",
    "sampler.cached.resolution=16",
    "sampler.occupancy.resolution=16",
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
    assert summary("a")["metrics"]["val_psnr"] > 25


def test_culling_colours_previews_and_verbs_follow_the_refined_poses(monkeypatch):
    used = []

    def watch(name, frames_of):
        original = pkgutil.resolve_name(name)

        def watched(*arguments, **options):
            used.append((options.get("frames") or frames_of(*arguments))[0].camera_to_world)
            return original(*arguments, **options)

        monkeypatch.setattr(name, watched)

    for name in ("meshes.export.seen_faces", "meshes.export.Painter"):
        watch(f"toolkit.{name}", lambda mesh, frames, *_: frames)
    watch("toolkit.surface.pictures.previews.render_view", lambda renderer, views, *_: views.frames)
    words = "steps=2", "levels_end=0", "optimizer.pose_lr_factor=1", "data.held_out=0", "data.fusion.enabled=false"
    model = train(f"data.path={write_rgbd('scene')}", *words, "preview_downscale=8", "run.dir=a")
    ndsdf.mesh(load_config(ndsdf.Config, ["run.dir=a"], trained=True))
    given = all_rays(scenes.load_scene(model.cfg.data))
    trained = model.cameras.move(given)
    assert len(used) == 5 and (trained.origins - given.origins)[0, 0].norm() > 1e-3
    for pose in used:
        np.testing.assert_allclose(pose[:3, 3], trained.origins[0, 0].detach(), atol=1e-5)
        np.testing.assert_allclose(pose[:3, :3], trained.rotations[0].detach(), atol=1e-5)


def test_the_built_in_room_scores_itself_and_writes_previews_and_meshes():
    train("steps=4", "mesh.resolution=64", "eval_every=2", "mesh_every=3", "data.held_out=1", "run.dir=a")
    truth = scenes.load_scene(config().data).reference_points
    for row, path in zip(metric_rows("a")[1:], ("a/previews/step-00000003.ply", "a/mesh.ply"), strict=True):
        scores = score_mesh(trimesh.load(path), truth)
        assert scores["fscore"] > 0.8 and {name: row[name] for name in scores} == pytest.approx(scores, rel=1e-3)
    assert [(row["step"], "val_psnr" in row, "fscore" in row) for row in metric_rows("a")] == [
        (2, True, False),
        (3, False, True),
        (4, True, True),
    ]
    names = {"step-00000002.png", "step-00000004.png", "step-00000003.ply", "step-00000003.mesh.png", "mesh.png"}
    assert {path.name for path in Path("a/previews").glob("[!.]*")} == names | {"viewpoint.json"}
    assert np.asarray(Image.open("a/previews/mesh.png")).std() > 10


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("density.final_beta=null", "sdf.gradient=4-tap", "sdf.depth=2"),
        (
            "density.kind=neus",
            "density.final_beta=null",
            "optimizer.pose_lr_factor=0.1",
            "optimizer.exposure_lr_factor=1",
        ),
        ("background.kind=grid", "background.code_size=2", "sdf.depth=2", "sdf.skip=1"),
        ("background.kind=nerf++", "sampler.kind=occupancy"),
    ],
)
def test_every_parameter_is_trained(words):
    words = (f"data.path={write_meta_data('scene')}", "steps=10", "optimizer.weight_decay=0", *words)
    cfg = config(*words)
    make_accelerator(cfg.run)
    fresh = ndsdf.build_model(cfg, scenes.load_scene(cfg.data.path))
    trained = train(*words)
    for (name, before), after in zip(fresh.named_parameters(), trained.parameters(), strict=True):
        assert not torch.equal(before, after), name
    assert (fresh.sdf.grid.table == trained.sdf.grid.table).any(), "the two must have started alike"
    levels = (fresh.sdf.grid.table != trained.sdf.grid.table).tensor_split(fresh.sdf.grid.layout.offsets[1:-1].tolist())
    assert all(level.any() for level in levels)
    groups = ndsdf.build_optimizer(trained).param_groups
    assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, trained.parameters()))


def test_deleting_loss_terms_trains_like_weights_of_zero():
    def only_normal_and_eikonal(*arguments):
        return {name: term for name, term in ndsdf.compute_losses(*arguments).items() if name in ("normal", "eikonal")}

    words = (f"data.path={write_meta_data('scene')}", "steps=3", "optimizer.weight_decay=0", "loss.aligned_depth=0")
    deleted = ndsdf.train(config(*words), only_normal_and_eikonal)
    zeroed = train(*words, *(f"loss.{name}=0" for name in set(ndsdf.LossSettings.model_fields) - {"normal", "eikonal"}))
    torch.testing.assert_close(deleted.state_dict(), zeroed.state_dict())
    assert not torch.allclose(train(*words).sdf.grid.table, deleted.sdf.grid.table)


# Each context is a scene with all kinds of input, and the settings without which the changes could not act.
CHANGES = {
    "room": """
        batch_size=2 rays_per_image=8 optimizer.kind=adam optimizer.kind=lazy_adamw
        optimizer.lr=0.003 optimizer.grid_lr_factor=3 optimizer.code_lr_factor=1 optimizer.schedule=steps
        optimizer.final_factor=0.5 optimizer.weight_decay=1 optimizer.max_grad_norm=0.01
        initial_levels=1 levels_end=1 sensor_band=0.2
        optimizer.pose_lr_factor=1 optimizer.exposure_lr_factor=1 optimizer.cooldown_fraction=0.5 data.held_out=0
        data.frames=[1,2] data.every=2 data.downscale=2 data.max_megapixels=0.002 data.side=16
        data.ignore=[prior_depth] data.mode=object data.bounds_scale=2 data.collider=sphere data.max_depth=2
        grid.levels=5 grid.levels=0 grid.coarsest=8 grid.finest=64 grid.log2_rows=9 grid.interpolation=smoothstep
        grid.kernels=plain sdf.width=32 sdf.depth=2 sdf.features=4 sdf.octaves=2 sdf.activation=softplus
        sdf.gradient=6-tap sdf.radius=1.5 sdf.share_grid=true radiance.width=8 radiance.depth=2 radiance.code_size=0
        density.kind=neus density.beta=0.05 density.final_beta=0.01 density.schedule_power=2
        sampler.kind=hierarchical sampler.cached.queries=8 sampler.cached.samples=8 sampler.cached.resolution=8
        sampler.cached.refresh_every=1 sampler.min_weight=0.05 background.kind=nerf++ background.white=true
        deflection.enabled=false deflection.head.width=8 deflection.head.depth=2 deflection.head.code_size=4
        deflection.anneal_end=0.9 deflection.sampling_gain=0 deflection.color_gain=0 deflection.color_slope=8
        deflection.color_midpoint_degrees=30 deflection.unbias=false
        loss.color=[0,1,1,0] loss.color_mse=1 loss.s3im=1 loss.normal=1 loss.depth=0 loss.plain_normal=1
        loss.plain_depth=1 loss.eikonal=1 loss.smoothness=1 loss.adaptive_smoothness=1 loss.curvature=0.1
        loss.enclosure=0 loss.sensor_depth=0 loss.free_space=0 loss.near_surface=0 run.precision=bf16""",
    "priors": "loss.aligned_depth=0",
    "fused": """
        data.fusion.enabled=false data.fusion.thin_parts=false data.fusion.cell_size=0.05 data.fusion.max_cells=1000
        data.fusion.planes=false data.priors.adjust_poses=false density.beta_cells=[0.5,0.2] loss.thin_parts=0""",
    "fused optimizer.lr=0.1": "loss.drift=0",  # it acts beyond a third of a cell
    "bent": "data.priors.correct=false",
    "warped": "loss.patch=0 deflection.derived_normals=true",
    "room density.final_beta=null": "optimizer.density_lr_factor=3",
    "room optimizer.schedule=steps": "optimizer.drops=[0.2,0.4]",
    "room sdf.depth=2": "sdf.skip=1",
    "room sampler.kind=error_bounded sampler.error_bounded.queries=8": """
        sampler.error_bounded.queries=9 sampler.error_bounded.rounds=1 sampler.error_bounded.samples=4
        sampler.error_bounded.extra=4""",
    "room sampler.kind=hierarchical": """
        sampler.hierarchical.coarse=8 sampler.hierarchical.rounds=1 sampler.hierarchical.per_round=4""",
    "room sampler.kind=occupancy": """
        sampler.samples_per_ray=500 sampler.occupancy.resolution=8 sampler.occupancy.refresh_every=1
        sampler.occupancy.dynamic_stride=true""",
    "points": "loss.point_sdf=0 loss.point_normal=0 background.samples=4 background.code_size=2 run.precision=bf16",
    "masks": "loss.mask=0 background.kind=grid",
}
SCENES = {
    "room": functools.partial(write_meta_data, sensor_depth=True),
    "priors": write_meta_data,
    "points": ball.write_colmap,
    "masks": ball.write_sdfstudio,
    "fused": functools.partial(papered_room.write, sensor_factor=1.04),
    "bent": papered_room.write,
    "warped": papered_room.write,
}
# The changes that raise (+) or lower (-) a measure of `outcome`. Kinds, such as another activation, have no direction.
DIRECTIONS = {
    "+parameters": """
        sdf.depth=2 sdf.octaves=2 radiance.depth=2 deflection.head.depth=2 deflection.head.code_size=4
        background.code_size=2 optimizer.pose_lr_factor=1 optimizer.exposure_lr_factor=1
        deflection.derived_normals=true""",
    "-parameters": """
        grid.levels=5 grid.levels=0 grid.coarsest=8 grid.log2_rows=9 sdf.width=32 sdf.features=4 radiance.width=8
        radiance.code_size=0 deflection.enabled=false deflection.head.width=8""",
    "+pixels": "data.held_out=0",
    "-pixels": "data.frames=[1,2] data.every=2 data.downscale=2 data.max_megapixels=0.002 data.side=16",
    "+distinct_pixels": "deflection.sampling_gain=0",
    "+samples": "sampler.samples_per_ray=500",
    "-samples": """
        batch_size=2 rays_per_image=8 sampler.cached.samples=8 sampler.error_bounded.samples=4
        sampler.error_bounded.extra=4 sampler.hierarchical.coarse=8 sampler.hierarchical.rounds=1
        sampler.hierarchical.per_round=4""",
    "+queries": "sampler.cached.refresh_every=1 sampler.occupancy.refresh_every=1 sampler.error_bounded.queries=9",
    "-queries": """
        sampler.cached.queries=8 sampler.cached.resolution=8 sampler.occupancy.resolution=8
        sampler.error_bounded.rounds=1""",
    "+lr": "optimizer.final_factor=0.5",
    "-lr": "optimizer.lr=0.003 optimizer.cooldown_fraction=0.5 optimizer.drops=[0.2,0.4]",
    "+table_norm": "optimizer.grid_lr_factor=3",
    "-table_norm": "optimizer.lr=0.003",
    "-weight_norm": "optimizer.weight_decay=1",
    "-levels": "initial_levels=1 levels_end=1",
    "+beta": "density.final_beta=0.01 density.schedule_power=2",
    "-beta": "density.beta=0.05 density.beta_cells=[0.5,0.2]",
    "+first_depth": "sdf.radius=1.5",
    "-angle_degrees": "deflection.anneal_end=0.9",
    "-color": "deflection.color_gain=0 deflection.color_midpoint_degrees=30",
    "+first_loss": """
        loss.color_mse=1 loss.s3im=1 loss.normal=1 loss.plain_normal=1 loss.plain_depth=1 loss.eikonal=1
        loss.smoothness=1 loss.adaptive_smoothness=1 loss.curvature=0.1""",
    "-first_loss": """
        loss.color=[0,1,1,0] loss.depth=0 loss.enclosure=0 loss.sensor_depth=0 loss.free_space=0 loss.near_surface=0
        loss.aligned_depth=0 loss.point_sdf=0 loss.point_normal=0 loss.mask=0 data.ignore=[prior_depth]""",
    # A term falls with its weight. For the others, six steps are too few to show that.
    "-eikonal": "loss.eikonal=1",
    "+free_space": "loss.free_space=0",
    "+near_surface": "loss.near_surface=0 sensor_band=0.2",
    "+point_sdf": "loss.point_sdf=0",
    "+point_normal": "loss.point_normal=0",
    "+mask": "loss.mask=0",
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """`train_and_measure` in a scene that is written once, and prepared once for each choice of the data's settings."""
    written, prepared = functools.cache(lambda scene: SCENES[scene](tmp_path_factory.mktemp(scene) / "scene")), {}

    @functools.cache
    def in_scene(scene, *words):
        key, folder = (scene, *(word for word in words if word.startswith("data."))), tmp_path_factory.mktemp("run")
        fusion = "data.fusion.max_cells=5000" if scene in ("fused", "warped") else "data.fusion.enabled=false"
        result = train_and_measure(
            f"data.path={prepared.get(key, written(scene))}", fusion, *words, f"run.dir={folder}"
        )
        prepared.setdefault(key, folder / "prepared")
        return result

    return in_scene


def train_and_measure(*words):
    """The SDF's last layer after six steps, and measures of the run: its logged means, and some more."""
    renders, field = [], surface.SignedDistanceField

    def compute_losses(model, render, *rest):
        renders.append(render)
        return ndsdf.compute_losses(model, render, *rest)

    with (
        mock.patch.object(ndsdf, "save_mesh", return_value={}),
        mock.patch.object(surface.Previews, "report"),
        mock.patch("toolkit.training.report.live.write_report"),
        mock.patch.object(field, "distance", autospec=True, side_effect=field.distance) as distance,
    ):
        base = "steps=6", "batch_size=8", "levels_end=0.5", "rays_per_image=32", "run.log_every=1", "run.threads=1"
        cfg = config(*base, *words)
        model = ndsdf.train(cfg, compute_losses)
        rows, angles = metric_rows(cfg.run.dir), last_state(cfg.run.dir)["angle_map"]["angles"]
    measures = {name: np.mean([row[name] for row in rows if name in row]) for name in rows[-1]}
    return model.sdf.to_sdf.weight.detach(), measures | {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "pixels": len(angles),
        "distinct_pixels": angles.count_nonzero().item(),
        "samples": sum((torch.ones_like(render.depth) * render.samples.counts).sum().item() for render in renders),
        "queries": sum(call.args[1].numel() // 3 for call in distance.call_args_list),
        "table_norm": model.sdf.grid.table.norm().item(),
        "weight_norm": model.sdf.to_sdf.weight.norm().item(),
        "first_depth": renders[0].depth.mean().item(),
        "first_loss": rows[0]["loss"] + rows[1]["loss"],  # two steps, because a ramp has not moved in the first
    }


@pytest.mark.parametrize(("context", "change"), [(key, word) for key in CHANGES for word in CHANGES[key].split()])
def test_each_setting_acts(context, change, outcome):
    (plain, before), (changed, after) = outcome(*context.split()), outcome(*context.split(), change)
    assert changed.isfinite().all() and not torch.equal(changed, plain)
    for sign, name in ((key[0], key[1:]) for key, words in DIRECTIONS.items() if change in words.split()):
        assert after[name] > before[name] if sign == "+" else after[name] < before[name], name


@pytest.mark.parametrize("scene", SCENES)
def test_a_setting_that_does_not_act_changes_no_bit_there(scene, outcome):
    """One of the two runs shares the other's prepared scene. If that made a difference, each setting would pass."""
    assert_identical(outcome(scene)[0], outcome(scene, "run.keep_last=1")[0])


def test_no_method_setting_is_left_out_of_that():
    keys = {key for key, _, marks in leaf_fields(ndsdf.Config) if "adjustable" not in marks}
    changed = {word.partition("=")[0] for words in CHANGES.values() for word in words.split()}
    changed.add("data.drop_outliers")  # these scenes have none; tests/scenes/test_outliers.py has
    changed |= {f"data.stereo.{name}" for name in dict(ndsdf.Config().data.stereo)}  # tests/scenes tries these
    assert keys - changed == {"steps", "data.maps", "data.crop", "data.object_masks", "run.seed"}
    assert set(" ".join(DIRECTIONS.values()).split()) <= set(" ".join(CHANGES.values()).split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run.compile=true sampler.kind=occupancy", "needs fixed shapes"),
        ("rays_per_image=769", "rays_per_image"),
        ("sampler.kind=error_bounded density.kind=neus", "density.kind=volsdf alone"),
        ("sampler.samples_per_ray=512", "needs kind=occupancy"),
        ("sdf.skip=1", "less than depth"),
        ("data.downscale=10", "data.downscale"),
    ],
)
def test_refusals_name_the_key(words, message):
    with pytest.raises(InputError, match=message):
        train(f"data.path={write_meta_data('scene')}", *words.split())


@pytest.mark.parametrize(("write", "radius"), [(write_meta_data, 0.1), (ball.write_transforms, 3)])
def test_cameras_that_would_start_in_solid_space_are_counted_and_freed(write, radius, capsys):
    words = "steps=1 optimizer.lr=1e-9 mesh.cull=false data.stereo.enabled=false run.dir=a"
    model = train(f"data.path={write('scene')}", f"sdf.radius={radius}", *words.split())
    centres = torch.tensor(scenes.load_scene("a/prepared").camera_centres).float()
    assert model.sdf.distance(centres).min() > 0.09
    assert f"{len(centres)} cameras would start in solid space" in capsys.readouterr().out


def test_previews_and_meshes_do_not_disturb_training():
    words = (f"data.path={write_meta_data('scene')}", "steps=6")
    assert_identical(train(*words).state_dict(), train(*words, "eval_every=1", "mesh_every=2").state_dict())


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


def test_an_object_resumes_with_its_occupancy_grid_its_ray_count_and_no_hash_grid():
    words = (
        f"data.path={ball.write_colmap('scene')}",
        "steps=12",
        "sampler.kind=occupancy",
        "sampler.samples_per_ray=300",
    )
    words += ("grid.levels=0",)
    train(*words, "run.dir=straight")
    train(*words, "run.dir=a", "run.stop_at_step=5")
    train(*words, "run.dir=a")
    assert_identical(weights("a"), weights("straight"))
    assert last_state("a")["budget"]["rays"] > 16 and not len(last_state("a")["angle_map"]["angles"])


def test_sigterm_to_one_of_two_processes_then_resume_equals_an_uninterrupted_run():
    words = (SCRIPT, *SMALL, f"data.path={write_meta_data('scene')}", "steps=50", "run.log_every=5")
    words += ("optimizer.kind=lazy_adamw", "levels_end=1")
    fork(*words, "run.dir=straight", processes=2)
    with forked(*words, "run.dir=a", processes=2) as (ranks, log):
        wait_until(lambda: has_logged("a"), log.read_text)
        ranks.processes[1].terminate()
        assert ranks.wait(60) == [143, 143], log.read_text()
    assert (summary("a")["status"], summary("a")["processes"]) == ("stopped", 2)
    assert 5 <= summary("a")["step"] < 50
    fork(*words, "run.dir=a", processes=2)
    assert_identical(weights("a"), weights("straight"))
    assert_identical(last_state("a"), last_state("straight"))
    assert Path("a/mesh.ply").read_bytes() == Path("straight/mesh.ply").read_bytes()


@pytest.mark.parametrize(
    ("scene", "options"),
    [
        ("room", "optimizer.kind=lazy_adamw optimizer.pose_lr_factor=1 optimizer.exposure_lr_factor=1 levels_end=0"),
        ("masks", "sampler.kind=occupancy sampler.samples_per_ray=300 background.kind=grid loss.s3im=1"),
    ],
)
def test_two_processes_with_microbatches_agree_with_one_and_share_the_angle_map(scene, options):
    # Adam would turn the rounding of gradients near zero into whole steps, so its moments are compared instead.
    words = (f"data.path={SCENES[scene]('scene')}", "steps=3", "optimizer.lr=1e-9", *options.split())
    train(*words, "run.dir=one")
    fork(SCRIPT, *SMALL, *words, "microbatch_size=1", "run.dir=two", processes=2)
    assert summary("two")["processes"] == 2
    one, two = (last_state(folder)["angle_map"]["angles"] for folder in ("one", "two"))
    assert one.count_nonzero() > 20
    torch.testing.assert_close(two, one, rtol=0, atol=1e-3)
    one, two = (torch.load(f"{folder}/checkpoints/step-00000003/optimizer.bin")["state"] for folder in ("one", "two"))
    for index, moments in one.items():
        assert (two[index]["exp_avg"] - moments["exp_avg"]).norm() <= 0.01 * moments["exp_avg"].norm()


def test_three_processes_share_a_mesh_and_renders_and_change_no_byte():
    train(f"data.path={write_rgbd('scene')}", "steps=2", "run.dir=a", "run.threads=1")
    for folder, processes in (("one", 1), ("three", 3)):
        fork(SCRIPT, "mesh", "run.dir=a", "mesh.resolution=100", f"out={folder}/mesh.ply", processes=processes)
        words = "render.video_frames=2", "render.video_side=40", f"out={folder}"
        assert fork(SCRIPT, "render", "run.dir=a", *words, processes=processes).count("psnr") == 1
    one, three = ({path.name: path.read_bytes() for path in Path(name).glob("[!.]*")} for name in ("one", "three"))
    assert {"mesh.ply", "view-000.png", "scores.json", "fly-through.mp4"} <= one.keys() and one == three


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
    output = fork(SCRIPT, "data.path=scene", word, "run.dir=a", status=2)
    assert message in output and "Traceback" not in output
    assert not Path("a").exists()


PRESETS = sorted((ROOT / "configs/ndsdf").glob("*.yaml"))


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_a_preset_holds_only_what_differs_from_the_defaults_and_takes_steps(preset):
    values, defaults = (flatten(load_config(ndsdf.Config, words).model_dump()) for words in ([str(preset)], []))
    stated = read_settings_file(preset).keys() - {"mesh.cell_size"}  # which mesh.resolution clears
    assert {key for key in values if values[key] != defaults[key]} - {"mesh.cell_size"} == stated != set()
    words = (
        f"data.path={write_meta_data('scene')}",
        "steps=3",
        "rays_per_image=4",
        "data.held_out=0",
        "preview_downscale=8",
        "run.dir=a",
    )
    ndsdf.train(
        load_config(ndsdf.Config, [str(preset), *words, "mesh.resolution=8", "mesh.cull=false", "run.trackers=[]"])
    )
    metrics = summary("a")["metrics"]
    assert np.isfinite(metrics["loss"]) and metrics["skipped_updates"] == 0 and "training_view_psnr" in metrics
    shutil.rmtree("a")  # the full grid and its optimizer take hundreds of megabytes


@pytest.mark.parametrize(
    ("name", "steps", "steps_per_level"),
    [
        ("scannet", 120_000, 3000),
        ("scannetpp", 128_000, 2000),
        ("replica", 60_000, 1500),
        ("tnt", 200_000, 2000),
        ("custom", 128_000, 2000),
        ("scannetpp_light", 200_000, 3125),
        ("replica_light", 100_000, 2500),
        ("tnt_light", 200_000, 2000),
    ],
)
def test_shortening_a_preset_scales_its_schedules(name, steps, steps_per_level):
    full, short = (
        load_config(ndsdf.Config, [str(ROOT / f"configs/ndsdf/{name}.yaml"), *more])
        for more in ([], [f"steps={steps // 10}"])
    )
    assert (full.steps, full.steps_per_level, 10 * short.steps_per_level) == pytest.approx(
        (steps, steps_per_level, steps_per_level)
    )
    assert len({cfg.optimizer.lr_factor(cfg.steps // 2, cfg.steps, cfg.steps_per_level) for cfg in (short, full)}) == 1


@pytest.mark.parametrize(
    ("names", "published"),
    [
        ("scannet", (4, 6, 128, 0.025, 0.05, 0, 0.25, 8, 30, 0.5)),
        ("scannetpp scannetpp_light", (8, 6, 128, 0.025, 0.05, 0, 0.2, 25, 15, 2)),
        ("replica replica_light", (4, 6, 128, 0.04, 0.04, 0, 0.2, 25, 15, 2)),
        ("tnt tnt_light", (8, 7, 256, 0.015, 0.03, 0.05, 0.2, 25, 15, 2)),
        ("custom", (4, 6, 128, 0.025, 0.05, 0, 0.2, 25, 15, 2)),
    ],
)
def test_presets_have_the_published_values(names, published):
    keys = "initial_levels sdf.octaves sampler.error_bounded.queries loss.normal loss.depth loss.s3im "
    keys += "deflection.anneal_end deflection.color_slope deflection.color_midpoint_degrees deflection.color_gain"
    for name in names.split():
        values = flatten(load_config(ndsdf.Config, [str(ROOT / f"configs/ndsdf/{name}.yaml")]).model_dump())
        assert tuple(values[key] for key in keys.split()) == published
        assert (values["batch_size"], values["optimizer.lr"]) == ((1, 2.5e-4) if "light" in name else (4, 1e-3))
