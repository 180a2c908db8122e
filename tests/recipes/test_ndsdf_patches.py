"""The multi-view patch loss, in the exactly traced room."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from recipes import ndsdf
from tests.helpers import assert_identical, metric_rows, weights
from tests.recipes.test_ndsdf_fusion import surface_error, train
from tests.surface import papered_room as room
from toolkit import scenes, surface

IMAGES = (torch.arange(0, 24, 6)[:, None] + torch.tensor([0, -2, -1, 1, 2])) % 24


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = room.write(tmp_path_factory.mktemp("room") / "scene", sensor_factor=1)
    return scenes.load_scene(scenes.SceneSettings(path=folder, held_out=0))


def true_surface(scene, device="cpu"):
    views, own = surface.Views(scene, scene.frames, torch.device(device)), IMAGES[:, 0].to(device)
    rays = views.rays(own, views.first_pixels[own, None] + torch.arange(0, 72 * 96, 29, device=device))
    normals = rays.directions
    if device == "cpu":
        points = rays.points_at(rays.sensor_distance[..., None]).numpy() * scene.scale + scene.to_world[:3, 3]
        slopes = room.distance(points + 1e-3 * np.eye(3)) - room.distance(points)
        normals = F.normalize(torch.tensor(slopes).float(), dim=-1)
    depth = rays.sensor_distance * rays.depth_per_distance
    return views, rays, {"depth": depth, "normal": normals, "opacity": torch.ones_like(depth), "foreground": rays.hit}


def loss(views, rays, render, poses=None, function=ndsdf.patch_loss, **changes):
    images = IMAGES.to(views.device)
    poses = views.poses[images.flatten(), :3] if poses is None else poses
    return function(SimpleNamespace(**render | changes), rays, views, images, poses, rays.coverage())


def test_the_true_surface_is_the_best_and_the_gradient_leads_to_it(scene):
    views, rays, render = true_surface(scene)
    best = loss(views, rays, render)
    assert loss(views, rays, render, normal=-rays.directions) > best
    for factor in torch.tensor([0.9, 0.98, 1.02, 1.1]):
        worse = loss(views, rays, render, depth=factor.requires_grad_() * render["depth"])
        assert worse > best and torch.autograd.grad(worse, factor)[0] * (factor - 1) > 0


def test_masked_pixels_of_a_neighbour_move_nothing(scene):
    def hidden(frame):
        return replace(frame, load=lambda: frame.load()._replace(pixel_mask=np.zeros(room.SIZE, bool)))

    frames = [frame if index in IMAGES[:, 0] else hidden(frame) for index, frame in enumerate(scene.frames)]
    views, rays, render = true_surface(replace(scene, frames=frames, maps=scene.maps | {"pixel_mask"}))
    depth = render["depth"].requires_grad_()
    assert not torch.autograd.grad(loss(views, rays, render), depth)[0].any()


def test_a_neighbours_wrong_pose_gets_a_gradient_back_to_the_true_one(scene):
    views, rays, render = true_surface(scene)
    cameras, wrong = surface.CameraCorrections(24, True, False), torch.tensor([0, 0, 0.01, 0, 0, 0])
    cameras.pose_changes.data[1] = wrong
    poses = cameras.poses(views.poses, IMAGES.flatten())
    expected = np.stack([frame.camera_to_world[:3] for frame in cameras.applied(scene).training_frames])
    np.testing.assert_allclose(poses.detach(), expected[IMAGES.flatten()], atol=1e-6)
    loss(views, cameras.move(rays), render, poses).backward()
    assert cameras.pose_changes.grad[1] @ wrong > 0


def test_it_reads_no_value_on_the_host_and_compiles_to_one_graph(scene):
    assert loss(*true_surface(scene, "meta")).is_meta
    views, rays, render = true_surface(scene)
    compiled = torch.compile(ndsdf.patch_loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(loss(views, rays, render, function=compiled), loss(views, rays, render))


def test_it_alone_mends_a_start_in_any_microbatches_and_leaves_a_sensors_alone():
    room.write("scene")
    words = "data.stereo.enabled=false loss.color=0 loss.normal=0 loss.depth=0 loss.aligned_depth=0 batch_size=8"
    train(f"{words} steps=100 run.dir=a")
    words += " data.path=a/prepared"
    train(f"{words} steps=100 loss.patch=0 run.dir=plain")
    assert surface_error("a") < 0.8 * surface_error("plain")
    for size in (2, 8):
        train(f"{words} steps=1 microbatch_size={size} mesh.resolution=16 run.dir=by{size}")
    assert metric_rows("by2")[0]["patch"] == pytest.approx(metric_rows("by8")[0]["patch"], rel=1e-5)

    room.write("sensor", sensor_factor=1)
    for weight in (0, 1):
        train(f"data.path=sensor steps=2 mesh.resolution=16 loss.patch={weight} run.dir=sensor{weight}")
    assert_identical(weights("sensor0"), weights("sensor1"))
