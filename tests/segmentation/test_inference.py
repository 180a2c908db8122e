import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.segmentation.files import TINTS, blocks
from toolkit.segmentation import AugmentSettings, DataSettings, PredictSettings, Segmenter, inference


class ByColor(nn.Module):
    """Its logits are the colour channels, so all that it gets wrong is the geometry around it."""

    def __init__(self):
        super().__init__()
        self.gain, self.seen = nn.Parameter(torch.tensor(10.0)), []

    def forward(self, images):
        self.seen += images
        return [self.gain * images]


def segment(image, size=(64, 64), data=None, augment=None, **predict):
    model = ByColor()
    settings = DataSettings(**data or {}), AugmentSettings(**augment or {}), PredictSettings(**predict)
    return Segmenter(model, size, *settings)(image), model.seen


def test_batched_images_and_volumes_keep_their_own_labels(monkeypatch):
    monkeypatch.setattr(inference, "_SCORES_AT_ONCE", 16 * 32 * 64)
    truths = [
        [blocks(seed + k, size=(32, 16 + seed)) for k in range(count)]
        for seed, count in enumerate([1, 0, 3, 20, *[1] * 20])
    ]
    model, batches = ByColor(), []
    model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    segmenter = Segmenter(model, (32, 64), DataSettings(), AugmentSettings(), PredictSettings())
    found = list(segmenter.of_each(truths, lambda slices: [TINTS[labels] for labels in slices]))
    assert len(found) == 24 and batches == [16, 8, 16, 4]
    for truth, (item, predicted) in zip(truths, found, strict=True):
        assert item is truth and np.array_equal(predicted, truth)


@pytest.mark.parametrize("size", [(350, 525), (525, 350), (31, 200), (1, 9)])
@pytest.mark.parametrize("tta", [False, True])
def test_the_letterbox_is_undone_exactly(size, tta):
    labels = blocks(0, size=(70, 70)).repeat(8, 0).repeat(8, 1)[: size[0], : size[1]]
    predicted, seen = segment(TINTS[labels], (224, 416), augment={"flip_vertical": 0.5}, tta=tta)
    assert predicted.shape == size and (predicted == labels).mean() > (0.98 if tta else 0.997)
    assert [image.shape for image in seen] == [(3, 224, 416)] * (3 if tta else 1)


@pytest.mark.parametrize(
    ("augment", "corners"),
    [
        ({"flip_horizontal": 0.5}, [(0, 0), (0, 0), (0, 41)]),
        ({"flip_horizontal": 0, "flip_vertical": 0.1}, [(0, 0), (52, 0), (0, 0)]),
        ({"enabled": False, "flip_horizontal": 1}, [(0, 0)] * 3),
    ],
)
def test_test_time_views_use_only_the_flips_of_training(augment, corners):
    image = np.zeros((64, 64, 3), np.uint8)
    image[:2, :2] = 255
    seen = segment(image, augment=augment, tta=True)[1]
    assert [divmod(int(view[0].argmax()), 64) for view in seen] == corners
    assert [int((view[0, 30] == 114 / 255).sum()) for view in seen] == [0, 64 - 53, 64 - 42]


@pytest.mark.parametrize("size", [(150, 201), (20, 130), (64, 64), (65, 5)])
@pytest.mark.parametrize("overlap", [0, 0.25, 0.75])
def test_windows_cover_every_pixel_in_place(size, overlap):
    image = np.random.default_rng(0).permuted(np.tile(np.array([0, 100, 200], np.uint8), (*size, 1)), axis=-1)
    predicted, seen = segment(image, window=64, overlap=overlap)
    np.testing.assert_array_equal(predicted, image.argmax(-1))
    assert all(max(view.shape) <= 64 for view in seen)
    if size == (150, 201):
        assert len(seen) == {0: 3 * 4, 0.25: 3 * 4, 0.75: 7 * 10}[overlap]


def test_window_weights_sum_to_one_and_favour_the_middle():
    starts, weights = inference._windows_along(100, 32, 0.5, torch.device("cpu"))
    total = sum(F.pad(row, (start, 68 - start)) for start, row in zip(starts, weights, strict=True))
    torch.testing.assert_close(total, torch.ones(100))
    assert weights[2, 16] > 10 * weights[2, 0]


@pytest.mark.parametrize(("scale", "windows"), [(0.5, 1), (1, 6), (1.7, 12)])
def test_a_run_on_crops_slides_at_its_own_scale(scale, windows):
    labels = blocks(0, size=(88, 120))
    predicted, seen = segment(TINTS[labels], data={"fit": "crop", "scale": scale})
    assert (predicted == labels).mean() > 0.98 and len(seen) == windows
    assert len(segment(TINTS[labels], window=64, scale=scale)[1]) == windows


@pytest.mark.parametrize("target", [(20, 30), (67, 41), (9, 11), (1, 1)])
def test_resizing_in_bands_matches_torch(target, monkeypatch):
    monkeypatch.setattr(inference, "_SCORES_AT_ONCE", 700)
    scores = torch.randn(5, 20, 30)
    expected = F.interpolate(scores[None], target, mode="bilinear")[0].argmax(0)
    np.testing.assert_array_equal(inference.best_classes(scores.split([1, 8, 1, 10], 1), (20, 30), target), expected)
