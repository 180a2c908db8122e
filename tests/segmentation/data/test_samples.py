import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.segmentation.files import TINTS, blocks, grey, load, save, write_pairs
from toolkit.segmentation import DataSettings, TrainingSamples
from toolkit.segmentation.data import reader
from toolkit.segmentation.geometry import Letterbox, resize_labels
from toolkit.segmentation.losses import IGNORE


def make_samples(**settings):
    random.seed(0)
    return TrainingSamples(load(val_fraction=0, **settings), DataSettings(**settings))


def agreement(image, labels):
    """The share of labelled pixels whose colour is that of their label."""
    return (image.argmax(-1) == labels)[labels != IGNORE].mean()


def test_letterbox_check_values():
    assert Letterbox.fit((1024, 2048), (448, 448)) == ((224, 448), 112, 0)
    assert Letterbox.fit((100, 554), (448, 448)).content[1] == 448
    assert Letterbox.fit((10, 5), (64, 65)) == ((64, 32), 0, 16)


@pytest.mark.parametrize("size", [(7, 9), (40, 51), (24, 32)])
def test_labels_resize_like_pillows_nearest(size):
    labels = grey(np.random.default_rng(0).integers(0, 9, (23, 31)))
    expected = Image.fromarray(labels).resize(size[::-1], Image.Resampling.NEAREST)
    assert (resize_labels(labels, size) == expected).mean() > 0.96  # they break exact ties differently


def test_a_letterboxed_sample_is_padded_with_grey_and_ignore():
    write_pairs(size=(16, 32))
    image, labels = make_samples(size=50)[1]  # rounded up to 64
    np.testing.assert_array_equal(labels[16:48], blocks(1, size=(16, 32)).repeat(2, 0).repeat(2, 1))
    assert (labels[:16] == IGNORE).all() and (image[48:] == 114).all() and agreement(image, labels) == 1


@pytest.mark.parametrize(("scale", "zoom"), [(1, 1), (2, 1), (0.5, 1), (1, 2)])
def test_crops_keep_labels_on_their_pixels_at_the_right_scale(scale, zoom):
    write_pairs(size=(48, 160))
    samples, widths = make_samples(fit="crop", size=32, scale=scale, crop_zoom=zoom), set()
    for _ in range(30):
        image, labels = samples[0]
        assert labels.shape == (32, 32) and agreement(image, labels) > 0.9
        assert (labels == IGNORE).any() == (scale == 0.5) or zoom > 1
        widths |= set(np.diff(np.flatnonzero(np.diff(labels[4]))).tolist())
    assert min(widths) == 8 * scale if zoom == 1 else min(widths) < 7 and len(widths) > 8


def test_rare_crops_find_a_speck_in_one_large_image():
    for index in range(3):
        labels = blocks(index, 2, (600, 600))
        labels[401:403, 77:79] = 2 * (index == 1)
        save(f"data/images/{index}.png", TINTS[labels])
        save(f"data/masks/{index}.png", grey(labels))
    for share, (least, most) in {0: (0, 0), 0.5: (12, 28), 1: (36, 40)}.items():
        samples = make_samples(fit="crop", size=32, rare_crops=share)
        assert least <= sum(2 in samples[0][1] for _ in range(40)) <= most


def test_the_cache_is_used_follows_the_files_and_heals(monkeypatch):
    write_pairs()
    before = sorted(Path("data").rglob("*"))
    make_samples().fill_cache()
    cached = sorted(Path("cache").rglob("*.npy"))
    assert len(cached) == 4 and sorted(Path("data").rglob("*")) == before
    with monkeypatch.context() as patch:
        patch.setattr(reader, "read_rgb", None)
        np.testing.assert_array_equal(make_samples()[1][1][4:28], blocks(1))

    shutil.copy2("data/masks/2.png", "data/masks/1.png")
    np.testing.assert_array_equal(make_samples()[1][1][4:28], blocks(2))
    np.testing.assert_array_equal(make_samples(class_values=[2, 1, 0])[0][1][4:28], 2 - blocks(0))
    assert (make_samples(ignore_index=2)[0][1] != 2).all() and make_samples(size=64)[0][1][32, 63] != IGNORE
    for path in [*cached, *Path("cache").rglob("*.json")]:
        path.write_bytes(path.read_bytes()[:150])
    np.testing.assert_array_equal(make_samples()[3][1][4:28], blocks(3))


def test_the_cache_keeps_to_its_limit_and_is_optional():
    write_pairs()
    samples = make_samples(cache_dir="small", cache_gb=2.5 * 24 * 32 * 5 / 1e9)
    samples.fill_cache()
    np.testing.assert_array_equal(samples[3][1][4:28], blocks(3))
    assert len(list(Path("small").rglob("*.npy"))) == 2
    Path("file").touch()
    with pytest.warns(UserWarning, match="Set data.cache_dir"):
        np.testing.assert_array_equal(make_samples(cache_dir="file")[3][1][4:28], blocks(3))
