import numpy as np
import pytest

from toolkit.images import psnr, ssim


def test_flat_pictures_have_their_closed_form_scores_and_masked_pixels_do_not_count():
    picture, target = np.full((40, 40, 3), 0.5), np.full((40, 40, 3), 0.4)
    assert (psnr(picture, target), ssim(picture, target)) == pytest.approx((20, (0.4 + 1e-4) / (0.41 + 1e-4)))
    mask = np.random.default_rng(0).random((40, 40)) < 0.5
    spoiled = np.where(mask[..., None], target, 1)
    assert psnr(spoiled, target, mask) == 100 and ssim(spoiled, target, mask) == pytest.approx(1)
    assert ssim(spoiled, target) < 0.1
