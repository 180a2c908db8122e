import math

import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from tests.helpers import assert_identical
from toolkit import surface


def rough_field(**options):
    torch.manual_seed(0)
    field = surface.SignedDistanceField(surface.HashGrid(3, 4, 16, 9), width=16, features=4, **options)
    for parameter in field.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return field


@pytest.mark.parametrize("activation", ["relu", "softplus"])
@pytest.mark.parametrize(("depth", "octaves"), [(1, 0), (3, 2)])
def test_the_written_out_gradient_and_its_eikonal_backward_match_autograd(activation, depth, octaves):
    field = rough_field(activation=activation, depth=depth, octaves=octaves)
    points = torch.rand(100, 3) * 2 - 1
    geometry = field(points)
    leaves = points.clone().requires_grad_()
    distance = field.distance(leaves)
    (expected,) = torch.autograd.grad(distance.sum(), leaves, create_graph=True)
    torch.testing.assert_close(geometry.sdf, distance)
    torch.testing.assert_close(geometry.gradient, expected, rtol=1e-4, atol=1e-5)
    ours, theirs = (
        torch.autograd.grad(surface.eikonal_loss(gradient), list(field.parameters()), materialize_grads=True)
        for gradient in (geometry.gradient, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("gradient", ["4-tap", "6-tap"])
def test_numerical_gradients_approach_the_analytic_one(gradient, monkeypatch):
    monkeypatch.setattr(surface.HashGrid, "epsilon", 1e-6)
    points = torch.rand(100, 3).double() * 2 - 1
    numerical, analytic = (
        rough_field(gradient=kind, octaves=2).double()(points).gradient for kind in (gradient, "analytic")
    )
    assert not torch.equal(numerical, analytic)
    torch.testing.assert_close(numerical, analytic, rtol=0, atol=1e-3)


def test_the_field_starts_as_the_inside_of_a_sphere():
    field = surface.SignedDistanceField(surface.HashGrid(2, 4, 8, 8), width=1024, activation="relu", radius=0.7)
    points = torch.rand(500, 3) * 2 - 1
    assert (field.distance(points) - (0.7 - points.norm(dim=-1))).abs().mean() < 0.1


def test_autocast_leaves_distances_alone():
    field, points = rough_field(), torch.rand(10, 3)
    with torch.autocast("cpu"):
        mixed = field(points), field.distance(points)
    assert_identical(mixed, (field(points), field.distance(points)))


def test_deflection_starts_near_a_half_turn_about_x():
    quaternions = surface.DeflectionField(2, 8)(
        torch.rand(2, 5, 3, 14), F.normalize(torch.randn(2, 5, 3), dim=-1), torch.arange(2)
    )
    assert quaternions[..., 1].min() > 0.95


def test_a_code_belongs_to_its_image_and_a_new_view_has_zeros():
    head = surface.RadianceField(2, 2)
    head.codes.data = torch.stack([torch.zeros(32), torch.ones(32)])
    inputs = torch.rand(1, 4, 3, 8), torch.rand(1, 4, 3)
    assert_identical(head(*inputs, None), head(*inputs, torch.tensor([0])))
    assert not torch.allclose(head(*inputs, None), head(*inputs, torch.tensor([1])))


def test_deflect_is_scipys_rotation():
    quaternions, normals = torch.randn(100, 4), F.normalize(torch.randn(100, 3), dim=-1)
    expected = Rotation.from_quat(quaternions.roll(-1, 1)).apply(normals)
    torch.testing.assert_close(surface.deflect(normals, quaternions, 1), torch.tensor(expected).float())


@pytest.mark.parametrize("annealing", [0, 0.5, 1])
@pytest.mark.parametrize("real", [1.0, -1.0, 0.0])
def test_deflect_is_finite_at_the_identity(annealing, real):
    quaternion = torch.tensor([real, 0, 0, 0], requires_grad=True)
    result = surface.deflect(torch.tensor([0, 0.6, 0.8]), quaternion, annealing)
    assert result.isfinite().all() and torch.autograd.grad(result.sum(), quaternion)[0].isfinite().all()


@pytest.mark.parametrize("density", [surface.VolSDFDensity(0.01), surface.NeuSDensity(0.01)])
def test_a_wall_renders_opaque_at_its_distance(density):
    distances = torch.linspace(0, 1, 2000)
    weights = surface.compositing_weights(
        density(0.6 - distances, -torch.ones(2000), distances, torch.tensor(1.0), 1.0)
    )
    assert math.isclose(weights.sum().item(), 1, abs_tol=1e-3)
    assert math.isclose((weights * distances).sum().item(), 0.6, abs_tol=0.01)
