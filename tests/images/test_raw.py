from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from toolkit import InputError
from toolkit.images.intensity import Intensity, sample_pixels
from toolkit.images.raw import is_ordinary, read_raw

VALUES = np.random.default_rng(0).integers(0, 4096, (6, 7, 5)).astype(np.uint16)
PLANES, PATH = VALUES.transpose(2, 0, 1), Path("a.tif")


@pytest.mark.parametrize(
    ("written", "options", "expected"),
    [
        (VALUES, {"photometric": "minisblack", "planarconfig": "contig"}, VALUES),
        (PLANES, {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib"}, VALUES),
        (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}, VALUES),
        (VALUES[..., 0] / 7, {}, VALUES[..., :1] / 7),
        (VALUES[..., :4], {"photometric": "rgb", "extrasamples": ["unassalpha"]}, VALUES[..., :3]),
        (VALUES[..., :4].astype("u1"), {"photometric": "rgb", "extrasamples": [0]}, VALUES[..., :4].astype("u1")),
        (VALUES[..., 0].astype("u1"), {}, VALUES[..., [0, 0, 0]].astype("u1")),
    ],
)
def test_a_tiff_comes_back_with_its_channels_and_values(written, options, expected):
    tifffile.imwrite(PATH, written, **options)
    for found in (read_raw(PATH), read_raw(Path("member"), PATH.read_bytes())):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_wide_png_keeps_its_values_and_a_stack_is_named():
    Image.fromarray(VALUES[..., 0]).save("a.png")
    assert (read_raw(Path("a.png")) == VALUES[..., :1]).all() and not is_ordinary(read_raw(Path("a.png")))
    tifffile.imwrite(PATH, PLANES, photometric="minisblack")
    with pytest.raises(InputError, match="stack of 5 pages"):
        read_raw(PATH)


def test_the_window_passes_over_hot_pixels_and_missing_data():
    image = np.random.default_rng(0).uniform([100, -1, 7], [900, 1, 7], (300, 300, 3))
    image[0, :9, 0], image[:30, :, 1] = 65535, np.nan
    found = Intensity.scan(sample_pixels(image, seed) for seed in range(4))
    np.testing.assert_allclose([found.low[:2], found.high[:2]], [[100, -1], [900, 1]], rtol=0.02)
    np.testing.assert_allclose([found.mean[:2], found.std[:2]], [[0.5] * 2, [12**-0.5] * 2], atol=0.01)
    unit = found.to_unit(image)
    assert unit.min() == 0 and unit.max() == 1 and not unit[..., 2].any()
    assert Intensity.of_run({"intensity": found.to_json()}) == found and Intensity.of_run({}) is None
