import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import rand_augment_transform
from torch.utils.data import TensorDataset

from tests import tiny
from toolkit import InputError, Noise
from toolkit.common.randomness import seed_host_generators
from toolkit.pretraining import AugmentSettings, RandAugmented, erase, mix

COUNT = 4000


def noise(count=COUNT):
    return Noise(torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(0)))


def black_and_white(**settings):
    """Even rows are black and of class 0; odd ones are white."""
    white = torch.arange(COUNT) % 2
    images = white.float()[:, None, None, None].expand(-1, 1, 24, 32)
    return mix(images, torch.eye(2)[white], noise(), AugmentSettings(**settings))


@pytest.mark.parametrize("settings", [{"mixup": 0.8}, {"cutmix": 1}, {"mixup": 0.2, "cutmix": 3}])
def test_a_target_is_the_share_of_each_class_in_the_image(settings):
    images, targets = black_and_white(**settings)
    torch.testing.assert_close(targets, torch.stack([1 - images.mean((1, 2, 3)), images.mean((1, 2, 3))], 1))
    has_a_box = images.flatten(1).std(1) > 1e-4
    assert has_a_box.float().mean() == pytest.approx(("cutmix" in settings) / len(settings), abs=0.03)


@pytest.mark.parametrize("alpha", [0.2, 0.8, 4])
def test_mixups_shares_follow_the_beta_distribution(alpha):
    kept = black_and_white(mixup=alpha)[1][::2, 0]
    assert stats.kstest(kept, stats.beta(alpha, alpha).cdf).statistic < 0.035


def test_cutmixs_shares_are_distributed_like_timms():
    from timm.data.mixup import cutmix_bbox_and_lam

    np.random.seed(0)
    theirs = [cutmix_bbox_and_lam((240, 320), np.random.beta(1, 1))[1] for _ in range(COUNT)]
    assert stats.ks_2samp(black_and_white(cutmix=1)[1][::2, 0], theirs).statistic < 0.045


def test_a_process_mixes_its_rows_as_one_process_would():
    images, targets, keys = torch.rand(8, 3, 6, 6), torch.eye(8), noise(8)
    settings = AugmentSettings(mixup=0.8, cutmix=1)
    whole, part = mix(images, targets, keys, settings), mix(images[6:], targets[6:], keys[6:], settings)
    torch.testing.assert_close(part, tuple(each[6:] for each in whole))
    with pytest.raises(InputError, match="pairs"):
        mix(images[5:], targets[5:], keys[5:], settings)


def test_erasing_fills_one_box_with_standard_normal_values():
    encoder = SimpleNamespace(mean=torch.full((1, 1, 1), 0.4), std=torch.full((1, 1, 1), 0.2))
    images = erase(torch.full((COUNT, 1, 40, 48), 9.0), noise(), 0.25, encoder)[:, 0]
    inside = images != 9
    boxes = inside[inside.flatten(1).any(1)]
    heights, widths, areas = boxes.any(2).sum(1), boxes.any(1).sum(1), boxes.float().mean((1, 2))
    assert len(boxes) / COUNT == pytest.approx(0.25, abs=0.02) and (heights * widths == boxes.sum((1, 2))).all()
    assert areas.mean() == pytest.approx((0.02 + 1 / 3) / 2, abs=0.01) and areas.min() > 0.01 and areas.max() < 0.37
    assert (heights / widths).log().mean().abs() < 0.06
    assert (images[inside].mean(), images[inside].std()) == pytest.approx((0.4, 0.2), abs=0.003)


def test_rand_augment_is_timms():
    pixels = torch.randint(256, (1, 3, 20, 24), dtype=torch.uint8)
    samples = TensorDataset(pixels, torch.ones(1), torch.tensor([7]), torch.tensor([False]))
    ours = RandAugmented(samples, AugmentSettings(rand_augment=9), SimpleNamespace(intensity=None, mean=[0.2] * 3))
    theirs = rand_augment_transform("rand-m9-mstd0.5-inc1", {"img_mean": (51,) * 3, "interpolation": Image.BICUBIC})
    changed = 0
    for seed in random.Random(0).sample(range(1000), 20):
        seed_host_generators(seed)
        sample = ours[0]
        seed_host_generators(seed)
        expected = np.array(theirs(Image.fromarray(pixels[0].permute(1, 2, 0).numpy())))
        assert np.array_equal(sample.pixels.permute(1, 2, 0), expected) and sample.labels == 7
        changed += not sample.pixels.equal(pixels[0])
    assert changed > 8


def test_each_augmentation_changes_classifys_steps_and_microbatches_do_not():
    def head(*words):
        words = [tiny.WORDS["classify"], "encoder.name=micro_vit batch_size=6 steps=3", *words]
        model = tiny.call("classify", "train", " ".join([*words, f"run.dir={next(folders)}"]))
        return model.head.weight.detach()

    tiny.write_data("classify")
    folders, each = itertools.count(), ["mixup=1", "cutmix=1", "erasing=1", "rand_augment=9"]
    plain, words = head(), [f"augment.{word}" for word in each]
    assert not any(torch.allclose(head(word), plain, atol=1e-7) for word in words)
    torch.testing.assert_close(head(*words, "microbatch_size=3"), head(*words), atol=1e-7, rtol=1e-4)
