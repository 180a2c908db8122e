import numpy as np
import pytest
import torch
from matplotlib import colors
from scipy import ndimage

from tests.segmentation.files import TINTS, blocks
from toolkit import Noise
from toolkit.images.color import hsv_to_rgb, rgb_to_hsv
from toolkit.segmentation import AugmentSettings, augment, input_size_at
from toolkit.segmentation.losses import IGNORE

NOTHING = dict.fromkeys(["shift", "flip_horizontal", "crop", "blur", "brightness", "saturation"], 0) | {
    "hsv": (0, 0, 0)
}
SIZE, COUNT = (48, 64), 64
LABELS = blocks(0, size=SIZE).astype(np.int16)
POSITIONS = np.arange(48 * 64, dtype=np.int16).reshape(SIZE)  # as labels, they tell where each pixel came from


def augmented(image=TINTS[LABELS], labels=LABELS, size=SIZE, rows=slice(None), **settings):
    if settings.get("warp"):
        settings = {"warp_scale": 0, "warp_shift": 0} | settings
    noise = Noise(torch.arange(COUNT) * 7919)[rows]
    images, labels = (torch.from_numpy(array).expand(len(noise.keys), *array.shape) for array in (image, labels))
    images, labels = augment(images, labels, noise, AugmentSettings(**NOTHING | settings), size, background=0)
    return images.permute(0, 2, 3, 1).numpy(), labels.numpy()


def test_hsv_matches_matplotlib():
    images = (torch.rand(2, 3, 30, 30) * 8).round() / 8  # with greys, blacks and ties
    hsv = rgb_to_hsv(images)
    np.testing.assert_allclose(
        hsv.permute(0, 2, 3, 1), colors.rgb_to_hsv(images.permute(0, 2, 3, 1).numpy()), atol=1e-6
    )
    torch.testing.assert_close(hsv_to_rgb(hsv), images)


@pytest.mark.parametrize("settings", [{}, {"enabled": False, "flip_horizontal": 1, "hsv": (1, 1, 1), "cutout": 1}])
def test_nothing_changes_nothing(settings):
    images, labels = augmented(**settings)
    assert np.abs(images - TINTS[LABELS] / 255).max() < 1e-5 and (labels == LABELS).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"shift": 1},
        {"crop": 1},
        {"flip_horizontal": 1},
        {"flip_vertical": 1},
        *({"warp": 1, f"warp_{name}": limit} for name, limit in {"degrees": 180, "scale": 0.5, "shift": 0.3}.items()),
        {"warp": 1, "warp_shear_degrees": 30},
        {"warp": 1, "warp_perspective": 0.4},
    ],
    ids=str,
)
def test_geometry_moves_image_and_labels_together(settings):
    images, labels = augmented(**settings)
    assert (labels != LABELS).mean() > 0.1 and set(np.unique(labels)) <= {IGNORE, 0, 1, 2}
    assert (images.argmax(-1) == labels)[labels != IGNORE].mean() > 0.99
    assert (images[labels == IGNORE] == np.float32(114 / 255)).all()


def test_flips_and_shifts_are_exact_and_as_frequent_as_asked():
    flipped = augmented(flip_horizontal=0.25, flip_vertical=1)[1]
    both, one = ((flipped == expected).all((1, 2)).sum() for expected in (LABELS[::-1, ::-1], LABELS[::-1]))
    assert both + one == COUNT and 8 <= both <= 24
    shifts = []
    for image, labels in zip(*augmented(labels=POSITIONS, shift=1), strict=True):
        shifts.append(np.subtract((24, 32), divmod(labels[24, 32], 64)))
        np.testing.assert_array_equal(labels, ndimage.shift(POSITIONS, shifts[-1], order=0, cval=IGNORE))
        np.testing.assert_allclose(image[24, 32], TINTS[LABELS.flat[labels[24, 32]]] / 255, atol=1e-5)
    assert (np.abs(np.abs(shifts).max(0) - 0.2 * np.array(SIZE)) <= 1).all()


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [({"warp": 1, "warp_degrees": 180}, 1, 1), ({"warp": 1, "warp_scale": 0.3}, 0.7, 1.3), ({"crop": 1}, 1, 1 / 0.55)],
)
def test_rotation_scale_and_crop_keep_shapes_on_a_wide_image(settings, low, high):
    zooms = []
    for labels in augmented(labels=POSITIONS, **settings)[1]:
        places = np.argwhere(labels != IGNORE)
        sources = np.stack(divmod(labels[labels != IGNORE], 64), axis=1)
        stretch = np.linalg.svd(np.linalg.lstsq(places - places.mean(0), sources - sources.mean(0))[0])[1]
        assert stretch[0] == pytest.approx(stretch[1], rel=0.03)
        zooms.append(1 / stretch[0])
    assert low - 0.02 <= min(zooms) <= low + 0.15 and high - 0.3 <= max(zooms) <= high + 0.02


@pytest.mark.parametrize(
    ("settings", "limits"),
    [({"brightness": 1}, (0, 0, 0.2)), ({"saturation": 1}, (0, 0.5, 0)), ({"hsv": (0.1, 0.7, 0.4)}, (0.1, 0.7, 0.4))],
)
def test_colour_gains_fill_their_ranges(settings, limits):
    color = np.array([70, 90, 140], np.uint8)
    images, labels = augmented(np.tile(color, (*SIZE, 1)), **settings)
    gains = colors.rgb_to_hsv(images[:, 0, 0]) / colors.rgb_to_hsv(color / 255) - 1
    for extreme in (gains.max(0), -gains.min(0)):
        assert (extreme <= np.array(limits) + 1e-4).all() and (extreme >= 0.8 * np.array(limits) - 1e-4).all()
    assert (labels == LABELS).all()


def test_blur_is_a_box_filter():
    expected = ndimage.uniform_filter(TINTS[LABELS] / 255, (5, 5, 1))
    np.testing.assert_allclose(augmented(blur=1)[0][0, 2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-5)


def test_cutout_spares_a_small_foreground_and_the_mask():
    labels = np.zeros(SIZE, np.int16)
    labels[20:22, 30:32] = 1  # any one of these pixels is over a fifth of them
    images, after = augmented(np.zeros((*SIZE, 3), np.uint8), labels, cutout=1)
    painted = images.any(-1)
    assert painted.any((1, 2)).all() and not painted[:, labels == 1].any() and (after == labels).all()
    assert images[painted].min() >= 69 / 255 and images.max() <= 199 / 255


def test_a_sample_is_augmented_alike_in_any_batch():
    settings = AugmentSettings(warp=0.5, warp_degrees=20, cutout=0.5).model_dump()
    for whole, part in zip(augmented(**settings), augmented(rows=slice(5, 9), **settings), strict=True):
        np.testing.assert_allclose(whole[5:9], part, atol=1e-6)


def test_multi_scale():
    settings = AugmentSettings(multi_scale=True)
    sizes = {input_size_at(step, (224, 448), settings, 0) for step in range(300)}
    assert sizes == {(32 * -(-width // 64), width) for width in range(256, 545, 32)}
    assert input_size_at(3, (224, 448), AugmentSettings(), 0) == (224, 448)
    assert min(input_size_at(step, (32, 32), settings, 0) for step in range(50)) == (32, 32)
    assert (augmented(size=(96, 128))[1] == LABELS.repeat(2, 0).repeat(2, 1)).all()
