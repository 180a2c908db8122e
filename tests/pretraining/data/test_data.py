import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from tests.pretraining.folders import write_images
from toolkit import InputError
from toolkit.pretraining import DataSettings, extract, load_data
from toolkit.pretraining.data.files import Files
from toolkit.pretraining.data.samples import Images


def load(path="data", labelled=False, **settings):
    return load_data(DataSettings(path=path, **settings), (16, 16), labelled)


def names(images):
    return [images.files.name(index) for index in range(len(images))]


def test_splits_classes_and_clutter():
    write_images(splits=(("Train", 2), ("valid", 1), ("test", 1)))
    for name in ("Train/red/notes.txt", "Train/red/._0.png", "Train/.cache/0.png", "__MACOSX/Train/red/0.png"):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text("x")
    for name in ("cover.png", "test/loose.png"):
        shutil.copy("data/test/red/0.png", f"data/{name}")
    data = load()
    assert data.classes == ("blue", "green", "red") and data.held_out_name == "val"
    assert data.train.files.labels.tolist() == [0, 0, 1, 1, 2, 2] and names(data.train)[-1] == "Train/red/1.png"
    assert "cover.png" in data.notes[0] and "test/loose.png" in data.notes[1]
    assert (len(data.splits["test"]), len(load(labelled=True).splits["test"])) == (4, 3)


def test_held_out_images_and_fractions_are_seeded_and_even():
    write_images(splits=(("all", 20),))
    data = load("data/all")
    assert np.bincount(data.held_out.files.labels).tolist() == [2, 2, 2]
    assert len({*names(data.train), *names(data.held_out)}) == 60 == len(data.train) + len(data.held_out)
    assert names(load("data/all").held_out) == names(data.held_out) != names(load("data/all", split_seed=1).held_out)
    part = load("data/all", train_fraction=0.34)
    assert np.bincount(part.train.files.labels).tolist() == [6, 6, 6] and set(names(part.train)) < set(
        names(data.train)
    )
    flat = load("data/all/red", val_fraction=0)
    assert (flat.classes, flat.held_out, len(flat.train)) == ((), None, 20)


def test_images_as_people_save_them(accelerator):
    Path("data").mkdir()
    halves = np.zeros((40, 120, 3), np.uint8)
    halves[:, 60:] = 200
    upright, exif = Image.fromarray(halves), Image.Exif()
    exif[0x0112] = 6
    upright.convert("L").save("data/grey é.PNG")
    upright.convert("RGBA").resize((60, 20)).save("data/alpha.png")
    upright.convert("CMYK").save("data/print.jpg", quality=100)
    Image.fromarray(halves[..., 0].astype(np.uint16) * 257).save("data/deep.tif")
    upright.rotate(90, expand=True).save("data/phone.jpeg", exif=exif, quality=100)
    images = load(val_fraction=0).train
    assert images.stored_size == (32, 32)
    found = extract(lambda views: views, images, (16, 16), accelerator).values
    assert len(found) == 5 and found[..., :5].max() < 0.03 and (found[..., 11:] - 200 / 255).abs().max() < 0.03


@pytest.mark.parametrize("memory_gb", [0, 1])
def test_unreadable_images_are_named_replaced_in_training_and_left_out_of_evaluation(memory_gb, accelerator, capsys):
    write_images()
    Path("data/train/green/1.png").write_text("x")
    data = load(memory_gb=memory_gb)
    samples = [data.train.for_training(4, workers=0)[index] for index in range(12)]
    assert [bool(sample[3]) for sample in samples] == [index == 5 for index in range(12)]
    assert all(sample[0].float().mean((1, 2)).argmax() == 2 - sample[2] for sample in samples)
    assert extract(lambda views: views, data.train, (16, 16), accelerator).indices.tolist() == [
        *range(5),
        *range(6, 12),
    ]
    assert "1 images cannot be read: train/green/1.png" in data.describe() and "green/1.png" in capsys.readouterr().err
    assert len(extract(torch.clone, data.held_out, (16, 16), accelerator, most=3).labels.unique()) == 3


@pytest.mark.parametrize(("split", "beside"), [("val", ()), ("val/images", ()), ("val", (("test", 1),)), ("test", ())])
def test_a_split_without_classes_is_replaced_by_a_share_of_train(split, beside):
    write_images(splits=(("train", 10), *beside))
    shutil.copytree("data/train/red", f"data/{split}")
    for labelled in (False, True):
        data = load(labelled=labelled)
        assert data.held_out.files.labels.tolist() == [0, 1, 2] and len(data.train) == 27
        assert not set(names(data.train)) & set(names(data.held_out))
        assert "3 training images are held out" in data.describe()
    assert "Raise data.val_fraction" in load(val_fraction=0).describe()


@pytest.mark.parametrize(
    "name", ["metadata.csv", "train/_classes.csv", "val/val_annotations.txt", "meta/train.txt", "metadata.parquet"]
)
def test_label_files_are_named(name):
    for each in ("train/0.png", "train/0.txt", "README.txt", name):
        Path("data", each).parent.mkdir(parents=True, exist_ok=True)
        Path("data", each).touch()
    (note,) = load().notes
    assert note.endswith(f"not read: {name}")
    with pytest.raises(InputError, match=f"(?s)has no classes.*{name}"):
        load(labelled=True)


@pytest.mark.parametrize(("splits", "named"), [(("all/train", "all/val"), "all/train/"), (("a", "a_test"), "a_test/")])
def test_folders_that_only_look_like_splits_are_named(splits, named):
    write_images(splits=[(split, 1) for split in splits])
    assert named in load().describe()


def test_the_first_reader_keeps_an_unlabelled_val_and_passes_over_heic():
    write_images(splits=(("train", 10),))
    shutil.copytree("data/train/red", "data/val")
    Image.new("RGB", (16, 16)).save("data/train/red/phone.heic")
    data = load(reader_version=1)
    assert (len(data.train), names(data.held_out)) == (30, [f"val/{index}.png" for index in range(10)])
    assert load(labelled=True, reader_version=1).held_out is None
    assert "train/red/phone.heic" in names(load(val_fraction=0).train)


def test_refusals():
    with pytest.raises(InputError, match="is not a folder"):
        load()
    write_images()
    with pytest.raises(InputError, match="has no classes"):
        load("data/train/red", labelled=True)
    with pytest.raises(InputError, match="12 training images, fewer than batch_size=13"):
        load().train.for_training(13, workers=0)
    for path in Path("data/train").rglob("*.png"):
        path.write_text("x")
    with pytest.raises(InputError, match="Hardly any image"):
        load().train.for_training(4, workers=0)
    shutil.rmtree("data/train")
    with pytest.raises(InputError, match="has val/ but no train/"):
        load()


def test_tiff_bands_that_would_be_lost_are_named(capsys):
    for bands in (4, 6):
        pixels = np.zeros((8, 8, bands), np.uint8)
        tifffile.imwrite(f"{bands}.tif", pixels, photometric="rgb", extrasamples=["unspecified"] * (bands - 3))
    with pytest.warns(UserWarning, match="last band that is not alpha"):
        assert Images(Files.of(Path(), ["4.tif", "6.tif"]), (8, 8))[1].unreadable
    assert "6.tif is a TIFF with 6 bands" in capsys.readouterr().err
