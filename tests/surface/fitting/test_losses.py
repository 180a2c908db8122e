import pytest
import torch

from toolkit import Noise, surface


def test_relative_depth_does_not_favour_a_smaller_room_and_fits_each_image_alone():
    depth, mask = torch.rand(2, 64) + 1, torch.ones(2, 64, dtype=torch.bool)
    prior = depth + 0.1 * torch.randn(2, 64)
    loss = surface.relative_depth_loss(depth, prior, mask)
    assert loss > 0.01
    rescaled = depth * torch.tensor([[0.1], [3]]) + 1
    torch.testing.assert_close(surface.relative_depth_loss(rescaled, prior, mask), loss)


@pytest.mark.parametrize("depth", [1 + 1e-7 * torch.arange(8.0), 2 - torch.arange(8.0) / 8])
def test_flat_or_inverted_depth_is_skipped(depth):
    depth = depth[None].requires_grad_()
    loss = surface.relative_depth_loss(depth, torch.arange(8.0)[None], torch.ones(1, 8, dtype=torch.bool))
    assert loss == 0 and not torch.autograd.grad(loss, depth)[0].any()


def test_sensor_terms_accept_the_true_sdf_at_any_slant_and_object_to_others():
    distances, measured = torch.linspace(0, 1, 201)[None, None], torch.tensor([[0.5]])

    def terms(sdf):
        return [errors[0, 0].item() for errors in surface.sensor_errors(sdf, distances, measured, band=0.0225)]

    for cosine in (1, 0.3):
        assert terms((0.5 - distances) * cosine) == [0, 0]
    # A wall 0.01 too far: in each of the 9 samples of the band, the SDF is up to 0.01 above its bound.
    assert terms(0.51 - distances) == pytest.approx([0, 5 * 0.01 + 0.005], abs=1e-6)
    floater = torch.where((distances - 0.2).abs() < 0.001, -0.1, 0.5 - distances)
    assert terms(floater) == pytest.approx([0.1, 0])


@pytest.mark.parametrize("rays", [64, 31, 1])
def test_s3im_is_zero_for_equal_colours_and_grows_with_the_error(rays):
    target, noise = torch.rand(2, rays, 3), Noise(torch.arange(2))
    same, near, far = (surface.s3im_loss(target * factor, target, noise) for factor in (1, 0.9, 0.3))
    assert abs(same) < 1e-5 < near < far < 1


def test_the_mask_term_is_cross_entropy_and_finite_at_the_ends():
    opacity, covered = torch.tensor([0.2, 0.7, 0.5]), torch.tensor([0, 1, 0.25])
    expected = torch.nn.functional.binary_cross_entropy(opacity, covered, reduction="none")
    torch.testing.assert_close(surface.mask_error(opacity, covered), expected, atol=2e-3, rtol=0)
    assert surface.mask_error(torch.tensor([0, 1.0001]), torch.tensor([1.0, 0])).isfinite().all()
