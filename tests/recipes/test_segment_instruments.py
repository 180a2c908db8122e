from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import pytest
import tifffile
import timm
import torch
from PIL import Image

from recipes import segment
from tests.recipes.test_segment import no_pictures, train, verb  # noqa: F401
from tests.segmentation.data.test_instruments import BANDS, write_nifti
from tests.segmentation.files import blocks, grey, save
from toolkit import InputError, load_run
from toolkit.common.randomness import Noise
from toolkit.images import Intensity
from toolkit.segmentation import AugmentSettings, Backbone, augment

LEARN = "steps=40 run.dir=a data.size=64 optimizer.lr=0.02 augment.enabled=false"
UTM = [
    (33550, "d", 3, (10.0, 10.0, 0.0), True),
    (33922, "d", 6, (0.0, 0.0, 0.0, 500000.0, 4649776.0, 0.0), True),
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 8, 0, 3072, 0, 1, 32633), True),
    (34737, "s", 0, "UTM 33N|", True),
]


def test_a_fifth_band_is_learnt_and_its_mask_keeps_its_place(no_pictures):  # noqa: F811
    Path("data/images").mkdir(parents=True)
    for index in range(30):
        bands = np.dstack([1000 + 40 * blocks(100 * band + index) for band in range(5)]).astype(np.uint16)
        tifffile.imwrite(f"data/images/{index}.tif", bands, **BANDS, extratags=UTM * (index == 5))
        save(f"data/masks/{index}.png", grey(5 * blocks(400 + index)))
    train(f"{LEARN} preview_images=data/images/5.tif")
    assert verb(segment.evaluate, "run.dir=a").means["mean_iou"] > 0.7
    verb(segment.predict, "run.dir=a images=[data/images/5.tif,data/images/6.tif] out=p")
    with tifffile.TiffFile("p/masks/5.tif") as mask, tifffile.TiffFile("data/images/5.tif") as image:
        assert mask.geotiff_metadata == image.geotiff_metadata and mask.geotiff_metadata["ProjectedCSTypeGeoKey"]
        assert (mask.asarray() == 5 * blocks(405)).mean() > 0.8
    assert Path("p/masks/6.png").exists() and np.ptp(Image.open("p/overlays/5.jpg")) > 150

    run = load_run("a", segment.build_model)
    for given in ("data/images/5.tif", tifffile.imread("data/images/5.tif")):
        assert np.array_equal(5 * run.predict(given), tifffile.imread("p/masks/5.tif"))
    gaps = np.where(np.indices(bands.shape)[0] < 20, 65535, bands).astype(np.uint16)
    tifffile.imwrite("gaps.tif", gaps, **BANDS, extratags=[(42113, "s", 0, "65535", True)])
    assert np.array_equal(run.predict(np.ma.masked_equal(gaps, 65535)), run.predict("gaps.tif"))
    assert not np.array_equal(run.predict(gaps), run.predict("gaps.tif"))

    tifffile.imwrite("four.tif", bands[..., :4], **BANDS)
    with pytest.raises(InputError, match=r"four.tif has 4 channels .* have 5 channels"):
        verb(segment.predict, "run.dir=a images=four.tif")
    tifffile.imwrite("scaled.tif", bands / 10_000, **BANDS)
    with pytest.warns(UserWarning, match="blank in the run's window of 1000 to 1080"):
        verb(segment.predict, "run.dir=a images=scaled.tif")


def test_volumes_come_back_with_their_headers(no_pictures):  # noqa: F811
    for case in range(7):
        labels = np.dstack([blocks(case + 9 * k) for k in range(5)]).astype(np.int16)
        write_nifti(f"data/imagesTr/{case}_0000.nii.gz", 500 * labels - 1000)
        write_nifti(f"data/labelsTr/{case}.nii.gz", labels)
    train(LEARN)
    assert verb(segment.evaluate, "run.dir=a").images == 15

    oblique = np.array([[0.7, 0.1, 0, -90], [-0.1, 0.7, 0, 12], [0, 0, 3, 40], [0, 0, 0, 1]])
    truth = nibabel.Nifti1Image(labels, oblique).as_reoriented([[2, -1], [0, 1], [1, -1]])
    scan = nibabel.Nifti1Image(500.0 * truth.get_fdata() - 1000, truth.affine, dtype=np.int16)
    scan.set_qform(truth.affine, "scanner")
    scan.header.set_xyzt_units("mm")
    Path("new").mkdir()
    scan.to_filename("new/scan_0000.nii")
    pages = (500 * labels.transpose(2, 0, 1) - 1000).astype(np.float32)
    stated = {"axes": "ZYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite("new/fiji.tif", pages, imagej=True, resolution=(4, 4), metadata=stated)
    tifffile.imwrite("new/b.ome.tif", pages, metadata={"axes": "ZYX", "PhysicalSizeZ": 2.5})
    for _ in ("written", "replaced"):
        verb(segment.predict, "run.dir=a images=new out=p")

    mask, scan = nibabel.load("p/masks/scan.nii.gz"), nibabel.load("new/scan_0000.nii")
    assert np.asarray(mask.dataobj).dtype == np.uint8 and (mask.get_fdata() == truth.get_fdata()).mean() > 0.8
    for field in ("dim", "pixdim", "qform_code", "sform_code", "quatern_b", "qoffset_x", "srow_y", "xyzt_units"):
        np.testing.assert_array_equal(mask.header[field], scan.header[field])
    with tifffile.TiffFile("p/masks/fiji.tif") as stack:
        assert (stack.asarray() == labels.transpose(2, 0, 1)).mean() > 0.7
        assert stack.imagej_metadata["spacing"] == 2.5 and stack.pages.first.resolution == (4, 4)
    assert 'PhysicalSizeZ="2.5"' in tifffile.tiffcomment("p/masks/b.ome.tif")
    voxels, stack = load_run("a", segment.build_model).predict(["new/scan_0000.nii", "new/fiji.tif"])
    assert np.array_equal(voxels, mask.dataobj) and np.array_equal(stack, tifffile.imread("p/masks/fiji.tif"))


def test_one_channel_file_stands_for_its_case_in_python(no_pictures):  # noqa: F811
    for case in range(7):
        labels = np.dstack([blocks(case + 9 * k) for k in range(2)]).astype(np.int16)
        write_nifti(f"data/imagesTr/{case}_0000.nii.gz", 500 * labels)
        write_nifti(f"data/imagesTr/{case}_0001.nii.gz", 7 * labels[::-1])
        write_nifti(f"data/labelsTr/{case}.nii.gz", labels)
    train("steps=2 run.dir=a")
    verb(segment.predict, "run.dir=a images=data/imagesTr out=p")
    labels = load_run("a", segment.build_model).predict("data/imagesTr/3_0001.nii.gz")
    assert np.array_equal(labels, nibabel.load("p/masks/3.nii.gz").dataobj)


@pytest.mark.slow
def test_an_onnx_segmenter_takes_raw_bands_with_gaps(no_pictures):  # noqa: F811
    Path("data/images").mkdir(parents=True)
    for index in range(7):
        bands = np.dstack([0.25 * blocks(100 * band + index) for band in range(4)]).astype(np.float32)
        bands[:5, :9] = np.nan
        tifffile.imwrite(f"data/images/{index}.tif", bands, **BANDS)
        save(f"data/masks/{index}.png", grey(blocks(index)))
    train(f"{LEARN} ema_decay=0")
    verb(segment.export, "run.dir=a")
    verb(segment.predict, "run.dir=a images=data/images/6.tif out=p")
    labels = onnxruntime.InferenceSession("a/export-onnx/model.onnx").run(None, {"images": bands[None]})[0][0].argmax(0)
    assert len(np.unique(labels)) == 3 and (labels == Image.open("p/masks/6.png")).mean() >= 0.999


@pytest.mark.slow
def test_an_onnx_segmenter_says_how_to_turn_a_volume(no_pictures):  # noqa: F811
    for case in range(7):
        labels = np.stack([blocks(case + 9 * k) for k in range(4)], 1).astype(np.int16)
        write_nifti(f"data/images/{case}.nii.gz", 500 * labels)
        write_nifti(f"data/masks/{case}.nii.gz", labels)
    train(f"{LEARN} ema_decay=0 data.plane=coronal")
    verb(segment.export, "run.dir=a")
    nibabel.load("data/images/6.nii.gz").as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename("scan.nii")
    verb(segment.predict, "run.dir=a images=scan.nii out=p")
    session = onnxruntime.InferenceSession("a/export-onnx/model.onnx")
    preparation = session.get_modelmeta().custom_metadata_map["preparation"]
    assert preparation in Path("a/export-onnx/README.md").read_text() and preparation.endswith("axis 1.")
    voxels, expected = (
        eval(preparation.split("`")[1], {"nibabel": nibabel, "volume": nibabel.load(path)}).swapaxes(0, 1)
        for path in ("scan.nii", "p/masks/scan.nii.gz")
    )
    labels = session.run(None, {"images": voxels[..., None].astype(np.float32)})[0].argmax(1)
    assert len(np.unique(labels)) == 3 and (labels == expected).mean() >= 0.999


@pytest.mark.parametrize(("own", "channels"), [(3, 1), (3, 6), (5, 5)])
def test_a_pretrained_stem_sees_in_repeated_channels_what_it_saw_before(own, channels):
    original = timm.create_model("test_resnet", in_chans=own).eval()
    original.pretrained_cfg |= {"input_size": (own, 32, 32)}
    timm.models.save_for_hf(original, "saved", safe_serialization=True)
    intensity = Intensity(*((value,) * channels for value in (0, 1, 0.3, 0.2)))
    image = torch.rand(1, 1, 32, 32)
    found = Backbone("saved", True, (32, 32), intensity=intensity).eval()(image.expand(1, channels, 32, 32))[-1]
    expected = original.forward_features((image.expand(1, own, 32, 32) - 0.3) / 0.2)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    stem = Backbone("saved", True, (32, 32), intensity=intensity).network.conv1[0].weight
    torch.testing.assert_close(stem.sum(1), original.conv1[0].weight.sum(1))
    if own != 3:
        with pytest.raises(InputError, match="trained on 5 channels, but the images have 3"):
            Backbone("saved", True, (32, 32))


def test_measurements_are_augmented_as_grey_is_and_keep_their_ratios():
    values, labels = torch.randint(0, 100, (4, 32, 32, 1), dtype=torch.uint8), torch.zeros(4, 32, 32, dtype=torch.int16)
    arguments = (
        labels,
        Noise(torch.arange(4)),
        AugmentSettings(brightness=1, saturation=1, shift=0, crop=0),
        (32, 32),
        0,
    )
    as_grey, _ = augment(values.expand(4, 32, 32, 3), *arguments)
    ratios = torch.tensor([1, 0.5, 0.25])
    measured, _ = augment(values / 255 * ratios, *arguments)
    torch.testing.assert_close(measured, as_grey * ratios[:, None, None])
