import itertools

import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as T

from toolkit import Noise
from toolkit.images import ViewSettings, random_view, views

PLAIN = {"crop_area": 1, "crop_aspect": 1, "flip_horizontal": 0}


def view(pixels, size=(16, 16), aspect=1.0, name="view", keys=None, **settings):
    noise = Noise(torch.arange(len(pixels)) * 104729 if keys is None else keys)
    return random_view(pixels, torch.full((len(pixels),), aspect), noise, ViewSettings(**PLAIN | settings), size, name)


@pytest.mark.parametrize("size", [(32, 32), (8, 12), (50, 20)])
def test_crops_match_torchvision(size):
    images, boxes = torch.rand(3, 3, 40, 60), [(0, 0, 40, 60), (5, 11, 9, 14), (20, 3, 20, 51)]
    shares = torch.tensor([[[top / 40, rows / 40], [left / 60, columns / 60]] for top, left, rows, columns in boxes])
    flips = torch.tensor([[False, False], [False, True], [True, False]])
    for image, box, flip, ours in zip(
        images, boxes, ([], [2], [1]), views.resized_crop(images, shares, size, flips), strict=True
    ):
        expected = T.resized_crop(image, *box, size, T.InterpolationMode.BICUBIC, antialias=True)
        torch.testing.assert_close(ours, expected.flip(flip).clamp(0, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [300, 500, 3000])
def test_boxes_are_distributed_like_torchvisions(width):
    theirs = torch.tensor(
        [v2.RandomResizedCrop.get_params(torch.empty(1, 300, width), (0.2, 1), (3 / 4, 4 / 3)) for _ in range(1000)]
    )
    theirs = theirs / torch.tensor([300, width, 300, width])
    ours = views.random_boxes(torch.full((4000,), width / 300), torch.rand(4000, 11, 2), ViewSettings()).mT.flatten(1)
    levels = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(ours.quantile(levels, 0), theirs.quantile(levels, 0), atol=0.04, rtol=0)


def test_jitter_matches_torchvision_in_every_order():
    orders = torch.tensor(list(itertools.permutations(range(4))))
    images, amounts = torch.rand(24, 3, 8, 8), (2 * torch.rand(24, 4) - 1) * torch.tensor([0.6, 0.6, 0.6, 0.4])
    operations = T.adjust_brightness, T.adjust_contrast, T.adjust_saturation, T.adjust_hue
    for image, amount, order, ours in zip(
        images, amounts.tolist(), orders, views.jitter(images, amounts, orders), strict=True
    ):
        for index in order:
            image = operations[index](image, amount[index] + (index != views.HUE).item())
        torch.testing.assert_close(ours, image, atol=1e-4, rtol=0)


@pytest.mark.parametrize("taps", [3, 23])
def test_blur_matches_torchvision(taps):
    images, sigmas = torch.rand(3, 3, 30, 41), [0.1, 0.8, 2.0]
    expected = torch.stack(
        [T.gaussian_blur(image, [taps] * 2, [sigma] * 2) for image, sigma in zip(images, sigmas, strict=True)]
    )
    torch.testing.assert_close(views.gaussian_blur(images, torch.tensor(sigmas), taps), expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("flip_horizontal", T.horizontal_flip),
        ("flip_vertical", T.vertical_flip),
        ("grey", lambda images: T.rgb_to_grayscale(images, 3)),
        ("solarize", lambda images: T.solarize(images, 0.5)),
        ("blur", None),
        ("jitter", None),
    ],
)
def test_each_image_and_each_view_has_its_own_chance(name, expected):
    pixels = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8).expand(400, -1, -1, -1)
    first, second = (view(pixels, name=which, **{name: 0.3}) for which in ("first", "second"))
    changed, also = ((images - pixels / 255).abs().amax((1, 2, 3)) > 1e-4 for images in (first, second))
    assert 0.2 < changed.float().mean() < 0.37 and 0.04 < (changed & also).float().mean() < 0.14
    if expected:
        torch.testing.assert_close(first[changed], expected(pixels[changed] / 255), atol=1e-4, rtol=0)
    else:
        assert len(first[changed].unique(dim=0)) == changed.sum()


def test_a_view_does_not_depend_on_its_batch():
    pixels, keys = torch.randint(256, (6, 3, 20, 20), dtype=torch.uint8), torch.arange(6)
    settings = {"crop_area": 0.1, "crop_aspect": 1.3, "jitter": 0.8, "grey": 0.2, "blur": 0.5, "solarize": 0.5}
    torch.testing.assert_close(view(pixels, keys=keys, **settings)[4:], view(pixels[4:], keys=keys[4:], **settings))


def test_a_stretched_image_gets_its_shape_back():
    pixels = torch.randint(256, (1, 3, 16, 48), dtype=torch.uint8)
    stored = pixels.repeat_interleave(3, dim=2)
    centre = views.centre_view(stored, torch.tensor([3.0]), (48, 48))
    expected = T.resize(stored[..., 16:32] / 255, [48, 48], T.InterpolationMode.BICUBIC).clamp(0, 1)
    torch.testing.assert_close(centre, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(view(stored, (48, 48), aspect=3.0), centre)
