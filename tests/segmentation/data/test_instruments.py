import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.segmentation.files import blocks, grey, load, names, noted, save, write, write_pairs
from toolkit import InputError, RunSettings, make_accelerator
from toolkit.images.raw import read_raw
from toolkit.segmentation import InstrumentDataSettings, TrainingSamples, load_data

BANDS = {"photometric": "minisblack", "planarconfig": "contig"}
SIZE = 32, 32


def load_raw(**settings):
    settings = InstrumentDataSettings(**{"path": "data", "val_fraction": 0} | settings)
    data = load_data(settings, make_accelerator(RunSettings()))
    return data, TrainingSamples(data, settings)


def write_tiffs(pixels, count=2, **options):
    Path("data/images").mkdir(parents=True, exist_ok=True)
    for index in range(count):
        tifffile.imwrite(f"data/images/{index}.tif", pixels, **options)
        save(f"data/masks/{index}.png", grey(blocks(0, size=SIZE)))


def write_nifti(path, voxels, affine=None, dtype=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine, dtype=dtype or voxels.dtype).to_filename(path)


def volume(seed=0):
    """Labels along (right, front, head), of which the lowest four slices are empty."""
    return np.dstack([blocks(seed + k, size=SIZE) * (k > 3) for k in range(6)]).astype(np.int16)


def test_samples_keep_fine_steps_and_follow_the_window():
    pixels = np.arange(32 * 32 * 5, dtype=np.uint16).reshape(32, 32, 5) + 100
    write_tiffs(pixels, **BANDS)
    for window in ([0, 6000], [1000, 2000]):
        for _ in ("decoded", "cached"):
            expected = ((pixels - float(window[0])) / np.ptp(window)).clip(0, 1)
            np.testing.assert_allclose(load_raw(window=window)[1][0][0], expected, atol=1e-5)
    image, labels = load_raw(window=[0, 6000], size=[32, 64])[1][0]
    assert image.shape == (32, 64, 5) and np.allclose(image[labels < 0], 114 / 255)
    with pytest.raises(InputError, match="2 ranges for 5 channels"):
        load_raw(window=[[0, 1], [0, 2]])
    with pytest.raises(InputError, match="channels are 0 to 4"):
        load_raw(shown_channels=5)


def test_missing_data_and_validation_images_do_not_set_the_window():
    pixels = np.linspace(10, 20, 32 * 32, dtype=np.float32).reshape(SIZE)
    pixels[10:14], pixels[20:22] = -9999, np.nan
    write_tiffs(pixels, extratags=[(42113, "s", 0, "-9999", True)])
    tifffile.imwrite("data/images/1.tif", np.full(SIZE, 1e6, np.float32))
    data, samples = load_raw(val_names="1", size=64)
    np.testing.assert_allclose([data.reader.intensity.low, data.reader.intensity.high], [[10], [20]], atol=0.05)
    assert np.isfinite(samples[0][0]).all()


@pytest.mark.parametrize("as_stack", [False, True])
def test_missing_data_in_channel_files_and_stacks_does_not_set_the_window(as_stack):
    band = np.linspace(800, 2400, 32 * 32).astype(np.int16).reshape(SIZE)
    band[10:14] = -9999
    labels, tags = grey(blocks(0, size=SIZE)), [(42113, "s", 0, "-9999", True)]
    for folder in ("imagesTr", "labelsTr"):
        Path("data", folder).mkdir(parents=True)
    for name in ["a"] if as_stack else ["a_0000", "a_0001"]:
        tifffile.imwrite(f"data/imagesTr/{name}.tif", np.stack([band] * 2) if as_stack else band, extratags=tags)
    tifffile.imwrite("data/labelsTr/a.tif", np.stack([labels] * 2) if as_stack else labels)
    data, samples = load_raw()
    np.testing.assert_allclose(data.reader.intensity.low, 800, atol=10)
    assert np.isfinite(samples[0][0]).all()


def test_a_negative_mark_in_a_mask_gets_its_own_advice():
    save("data/images/a.png", grey(blocks(0, size=SIZE)))
    Path("data/masks").mkdir()
    tifffile.imwrite("data/masks/a.tif", np.where(blocks(0, size=SIZE), 1, -9999).astype(np.int16))
    with pytest.raises(InputError, match=r"holds -9999.*marks missing data"):
        load_raw()


def test_pictures_and_earlier_runs_keep_their_facts_and_scaling():
    write_pairs()
    assert load_raw()[0].facts == load(val_fraction=0).facts
    save("data/images/0.png", np.full((24, 32), 0x1234, np.uint16))
    with pytest.raises(InputError, match=r"(?s)1 with 1 channel of over 8 bits: .*0.png.*3 with 8-bit.*pixels=rgb"):
        load_raw()
    assert (load_raw(pixels="rgb")[1][0][0][4:28] == 0x12).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_fourth_band_marked_as_alpha_is_named_or_kept(dtype):
    write_tiffs(np.random.default_rng(0).integers(0, 200, (*SIZE, 4)).astype(dtype), photometric="rgb")
    assert noted(load_raw()[0], "data.alpha=true")
    assert load_raw(alpha=True)[1][0][0].shape == (32, 32, 4)


@pytest.mark.parametrize("axis", [0, 2])
def test_pages_can_be_channels(axis):
    pixels = np.random.default_rng(0).random((*SIZE, 6), np.float32)
    write_tiffs(np.moveaxis(pixels, 2, axis))
    with pytest.raises(InputError, match=r"data.pages=channels"):
        load_raw()
    np.testing.assert_allclose(load_raw(pages="channels", window=[0, 1])[1][0][0], pixels, atol=1e-5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_wide_tiff_is_turned_like_its_mask(orientation):
    pixels = np.arange(12, dtype=np.uint16).reshape(3, 4)
    for name, values in (("wide.tif", pixels), ("narrow.tif", grey(pixels))):
        tifffile.imwrite(name, values, extratags=[(274, "H", 1, orientation, True)])
    exif = Image.Exif()
    exif[274] = orientation
    save("a.png", grey(pixels), exif=exif)
    np.testing.assert_array_equal(read_raw(Path("wide.tif"))[..., 0], read_raw(Path("a.png"))[..., 0])


@pytest.mark.parametrize("style", ["decathlon", "nnunet"])
def test_volumes_are_split_whole_and_their_channels_joined(style):
    for case in range(3):
        labels = volume(case)
        channels = np.stack([100 * labels, 200 - 100 * labels], axis=3)
        write_nifti(f"data/labelsTr/case_{case}.nii.gz", labels.astype(float), dtype=np.uint8)  # scaled by nibabel
        if style == "decathlon":
            write_nifti(f"data/imagesTr/case_{case}.nii.gz", channels)
        for channel in range(2 * (style == "nnunet")):
            write_nifti(f"data/imagesTr/case_{case}_000{channel}.nii.gz", channels[..., channel])
    write_nifti("data/imagesTs/new.nii.gz", labels)
    stated = {"0": "air", "1": "liver", "2": "cyst"} if style == "decathlon" else {"air": 0, "liver": 1, "cyst": 2}
    write("data/dataset.json", json.dumps({"labels": stated}))
    data, samples = load_raw(val_fraction=0.3, window=[0, 200])
    assert data.classes.names == ("air", "liver", "cyst") and noted(data, "imagesTs has no masks")
    train, val = ({name.split(":")[0] for name in found} for found in names(data).values())
    assert len(train) == 2 and len(val) == 1 and not train & val and len(samples) == 12
    for image, labels in (samples[index] for index in range(12)):
        np.testing.assert_allclose(image, np.dstack([labels / 2, 1 - labels / 2]), atol=1e-4)
    assert len(load_raw(val_fraction=0.3, empty_slices=0.25)[1]) == 4 + 2
    shutil.rmtree(data.splits["train"].pairs[0].image.parent)
    facts = data.facts
    shutil.move("data", "moved")
    assert load_raw(path="moved", val_fraction=0.3, window=[0, 200])[0].facts == facts


def test_slices_follow_the_anatomy_and_not_the_order_in_the_file():
    labels, affine = volume(), np.diag([1.0, 1, 5, 1])
    write_nifti("data/images/a.nii", labels, affine)
    turned = nibabel.Nifti1Image(labels, affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    write_nifti("data/masks/a_seg.nii.gz", np.asarray(turned.dataobj), turned.affine)
    data, samples = load_raw(window=[0, 2])
    assert not noted(data, "voxel by voxel")
    for found in (2 * samples[0][0][..., 0], samples[0][1]):  # the top slice, with the front up and the right left
        np.testing.assert_allclose(found, labels[::-1, ::-1, -1].T, atol=1e-4)
    data, samples = load_raw(plane="sagittal")
    assert len(samples) == 32 and noted(data, "thick axial slices")

    write_nifti("data/masks/a_seg.nii.gz", labels, np.diag([-1.0, -1, 1, 1]))
    data, samples = load_raw(window=[0, 2])
    assert noted(data, "voxel by voxel") and np.allclose(2 * samples[0][0][..., 0], samples[0][1], atol=1e-4)
    for faulty, message in ((labels / 2, "holds 0.5"), (labels[..., 1:], "is 32x32x6, but .* is 32x32x5")):
        write_nifti("data/masks/a_seg.nii.gz", faulty, affine)
        with pytest.raises(InputError, match=message):
            load_raw()
    Path("data/images/a.nii").write_bytes(Path("data/images/a.nii").read_bytes()[:999])
    with pytest.raises(InputError, match=r"Cannot read the volume .*a.nii"):
        load_raw()


def test_stacks_written_a_page_at_a_time():
    for folder, factor in (("images", 100), ("masks", 1)):
        Path(f"data/{folder}").mkdir(parents=True)
        for page in volume().transpose(2, 0, 1):
            tifffile.imwrite(f"data/{folder}/a.tif", grey(factor * page), append=True)
    data, samples = load_raw()
    assert len(samples) == 6 and not data.reader.intensity
    assert (samples[5][0] == 100 * volume()[..., 5:]).all() and (samples[5][1] == volume()[..., 5]).all()


def test_nnunets_pictures_with_a_file_for_each_channel():
    labels = grey(blocks(0, size=SIZE))
    for name, pixels in (("imagesTr/a_0000", labels), ("imagesTr/a_0001", 2 - labels), ("labelsTr/a", labels)):
        save(f"data/{name}.png", pixels)
    np.testing.assert_allclose(load_raw()[1][0][0], np.dstack([labels / 2, 1 - labels / 2]), atol=1e-4)
