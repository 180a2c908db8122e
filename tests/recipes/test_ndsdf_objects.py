"""A ball of radius 0.8 from photos alone. The SDF starts as another sphere, about 0.2 away."""

import json
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from recipes import ndsdf
from tests.helpers import fork, launch, summary
from tests.surface import ball
from toolkit.images import read_rgb
from toolkit.images.video import read_video
from toolkit.training.config.layers import load_config

QUICK = """
steps=500 batch_size=4 rays_per_image=64 grid.levels=4 grid.finest=32 grid.log2_rows=13 mesh.resolution=40 loss.color=1
loss.eikonal=0.03 data.held_out=1 sampler.cached.resolution=24 sampler.occupancy.resolution=32
sampler.error_bounded.queries=16 sampler.error_bounded.samples=12 sampler.error_bounded.extra=4
sampler.hierarchical.coarse=16 sampler.hierarchical.per_round=3 run.trackers=[] run.dir=a
""".split()  # noqa: SIM905


def reconstruct(scene, *words):
    ndsdf.train(load_config(ndsdf.Config, [*QUICK, f"data.path={scene}", *words]))
    return trimesh.load("a/mesh.ply")


def assert_is_the_ball(mesh, tolerance=0.03):
    assert np.quantile(ball.radial_errors(mesh.vertices), 0.9) < tolerance
    assert mesh.area == pytest.approx(4 * np.pi * ball.RADIUS**2, rel=0.15)


@pytest.mark.parametrize(
    ("sampler", "density"),
    [
        ("cached", "volsdf"),
        pytest.param("hierarchical", "neus", marks=pytest.mark.slow),
        ("occupancy", "neus"),
        pytest.param("error_bounded", "volsdf", marks=pytest.mark.slow),  # the published presets' tests run it too
        pytest.param("cached", "neus", marks=pytest.mark.slow),
        pytest.param("hierarchical", "volsdf", marks=pytest.mark.slow),
        pytest.param("occupancy", "volsdf", marks=pytest.mark.slow),
    ],
)
def test_each_sampler_with_each_density_reconstructs_a_masked_ball(sampler, density):
    assert_is_the_ball(reconstruct(ball.write_idr("scene"), f"sampler.kind={sampler}", f"density.kind={density}"))


# Without sparse points, 15 photos do not always keep the slower nerf++ and the surface from swapping their parts.
@pytest.mark.parametrize(
    ("kind", "write"),
    [("grid", ball.write_transforms), pytest.param("nerf++", ball.write_colmap, marks=pytest.mark.slow)],
)
def test_a_background_takes_the_sky_and_leaves_the_ball(kind, write):
    mesh = reconstruct(write("scene"), f"background.kind={kind}", "mesh.components=1")
    assert_is_the_ball(mesh)
    assert summary("a")["metrics"]["val_psnr"] > 20


def test_a_white_backdrop_then_the_render_and_evaluate_verbs():
    assert_is_the_ball(reconstruct(ball.write_transforms("scene", alpha=True), "background.white=true"))
    output = launch("recipes/ndsdf.py", "render", "run.dir=a", "render.video_frames=5", "render.video_side=33").stdout
    scores, picture = json.loads(Path("a/renders/scores.json").read_text()), read_rgb(Path("a/renders/view-000.png"))
    photo = Image.alpha_composite(Image.new("RGBA", (64, 48), "white"), Image.open("scene/images/8.png"))
    assert scores["psnr"] == pytest.approx(peak_signal_noise_ratio(np.asarray(photo)[..., :3], picture), abs=0.05)
    assert scores["psnr"] > 20 and 0.7 < scores["ssim"] < 1 and f"ssim {scores['ssim']:.4g}" in output
    frames = np.stack(list(read_video(Path("a/renders/fly-through.mp4"))))
    assert frames.shape == (5, 24, 66, 3) and frames[:, 0, 0].min() > 230 and frames.std(0).max() > 30

    trimesh.creation.icosphere(4, ball.RADIUS).apply_translation(ball.CENTRE).export("true ball.obj")
    words = ("evaluate", "run.dir=a", "evaluate.reference=true ball.obj", "evaluate.protocol=replica")
    assert "protocol replica" in fork("recipes/ndsdf.py", *words)
    scores = json.loads(Path("a/scores-replica.json").read_text())
    assert scores["fscore"] > 0.85 and scores["normal_consistency"] > 0.95
