from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.segmentation.files import TINTS, blocks, grey, load, save, with_palette, write_pairs
from toolkit import InputError
from toolkit.segmentation import Classes
from toolkit.segmentation.losses import IGNORE

VOC_COLORS = {0: (0, 0, 0), 1: (128, 0, 0), 15: (192, 128, 128), 255: (224, 224, 192)}
COLORS = np.array([[0, 0, 0], [0, 0, 255], [255, 0, 0]], np.uint8)


def alpha(labels):
    return grey(np.random.default_rng(0).integers(0, 256, labels.shape))


ENCODINGS = {
    "grey": (grey, (0, 1, 2), "L"),
    "0 and 255": (lambda labels: grey(255 * labels), (0, 255), "L"),
    "gaps": (lambda labels: grey(10 + 50 * labels), (10, 60, 110), "L"),
    "1-bit": (lambda labels: labels.astype(bool), (0, 255), "1"),
    "16-bit": (lambda labels: (1000 * labels).astype(np.uint16), (0, 1000, 2000), "I;16"),
    "palette": (lambda labels: with_palette(np.array([0, 1, 15])[labels], VOC_COLORS), (0, 1, 15), "P"),
    "colours": (lambda labels: COLORS[labels], (0, 0xFF, 0xFF0000), "RGB"),
    "colours and alpha": (lambda labels: np.dstack([COLORS[labels], alpha(labels)]), (0, 0xFF, 0xFF0000), "RGB"),
    "grey and alpha": (lambda labels: np.dstack([grey(labels), alpha(labels)]), (0, 1, 2), "L"),
    "grey saved as RGB": (lambda labels: np.dstack([grey(labels)] * 3), (0, 1, 2), "L"),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_encoding_gives_the_same_labels_and_is_written_back(name):
    encode, values, mode = ENCODINGS[name]
    write_pairs(encode=encode, classes=len(values))
    classes, labels = load().classes, blocks(2, len(values))
    assert (classes.values, classes.ignored) == (values, ())
    np.testing.assert_array_equal(classes.read_mask(Path("data/masks/2.png")), labels)

    Classes.from_json(classes.to_json()).write_mask(Path("out.png"), labels)
    written, original = Image.open("out.png"), Image.open("data/masks/2.png")
    assert written.mode == mode
    np.testing.assert_array_equal(written, original.convert(mode))
    np.testing.assert_array_equal(written.convert("RGB"), original.convert("RGB"))


def test_255_beside_other_values_is_asked_about_and_palette_indices_are_kept():
    write_pairs(encode=lambda labels: with_palette(np.array([0, 1, 15, 255])[labels], VOC_COLORS), classes=4)
    with pytest.raises(InputError, match=r"Is 255 a class\? .* 0, 1, 15, 255.* 25\.00% .*data.ignore_index=255"):
        load()
    assert load(ignore_index=None).classes.values == (0, 1, 15, 255)
    classes = load(ignore_index="255").classes
    assert classes.values == (0, 1, 15)
    np.testing.assert_array_equal(classes.read_mask(Path("data/masks/0.png")) == IGNORE, blocks(0, 4) == 3)


def test_palettes_that_were_renumbered_are_asked_about():
    write_pairs(encode=lambda labels: with_palette(labels, dict(enumerate(COLORS))))
    save("data/masks/1.png", with_palette(2 - blocks(1), dict(enumerate(COLORS[::-1]))))
    with pytest.raises(InputError, match=r"indices or their colours.*masks/1.png.*data.labels=colors"):
        load()
    for labels, expected in (("colors", blocks(1)), ("indices", 2 - blocks(1))):
        np.testing.assert_array_equal(load(labels=labels).classes.read_mask(Path("data/masks/1.png")), expected)


def test_an_empty_mask_among_coloured_ones_is_black_and_a_colour_can_be_ignored():
    write_pairs(encode=lambda labels: COLORS[labels])
    save("data/masks/1.png", np.zeros((24, 32), np.uint8))
    classes = load(class_values=["#FF0000", "#0000ff"], ignore_index="#000000", class_names=["red", "blue"]).classes
    assert (classes.read_mask(Path("data/masks/1.png")) == IGNORE).all()
    np.testing.assert_array_equal(classes.read_mask(Path("data/masks/0.png")), np.array([IGNORE, 1, 0])[blocks(0)])


def test_jpeg_and_smoothed_masks_need_a_threshold():
    for index in range(4):
        labels = np.roll(blocks(index, 2, (96, 96)), 3, (0, 1))
        save(f"data/images/{index}.png", TINTS[labels])
        save(f"data/masks/{index}.jpg", np.dstack([grey(255 * labels)] * 3), quality=90)
    with pytest.raises(InputError, match=r"is a JPEG.*data.mask_threshold=128"):
        load()
    np.testing.assert_array_equal(load(mask_threshold=128).classes.read_mask(Path("data/masks/3.jpg")), labels)
    for path in list(Path("data/masks").iterdir()):
        save(path.with_suffix(".png"), Image.open(path))
        path.unlink()
    with pytest.raises(InputError, match=r"different values.*smoothed.*data.mask_threshold=128"):
        load()


@pytest.mark.parametrize("colors", [COLORS, np.array([0, 100, 200], np.uint8)])
def test_masks_that_were_turned_with_smoothing_are_refused(colors):
    write_pairs(encode=lambda labels: Image.fromarray(colors[labels]).rotate(20, Image.Resampling.BILINEAR), count=1)
    with pytest.raises(InputError, match="smoothed"):
        load(val_fraction=0)


def test_foreground_as_1_in_some_masks_and_255_in_others():
    write_pairs(classes=2)
    Path("data/masks/1.png").unlink()
    save("data/masks/1.gif", grey(255 * blocks(1, 2)), optimize=False)
    with pytest.raises(InputError, match=r"none both.*data.mask_threshold=1"):
        load()
    assert (load(mask_threshold=1).splits["train"].pixels == 384).all()


def test_stray_labels_are_named_with_their_files():
    write_pairs(size=(96, 96))
    labels = blocks(2, size=(96, 96))
    labels[5, 5] = 7
    save("data/masks/2.png", grey(labels))
    assert any("class 7" in note and "masks/2.png" in note and "stray" in note for note in load().notes)
    with pytest.raises(InputError, match=r"hold 7, which no class has: \S*masks/2.png.*data.ignore_stray"):
        load(class_values=[0, 1, 2])
    data = load(class_values=[0, 1, 2], ignore_stray=True)
    assert np.argwhere(data.classes.read_mask(Path("data/masks/2.png")) == IGNORE).tolist() == [[5, 5]]


@pytest.mark.parametrize(
    ("odd_mask", "settings", "message"),
    [
        (blocks(0, 2).astype(bool), {}, "has one bit"),
        (COLORS[blocks(0)], {}, "holds colours, but .* holds the indices"),
        (COLORS[blocks(0)], {"labels": "indices"}, "holds colours, not indices"),
        (None, {"class_names": ["a", "b"]}, "2 names, but there are 3 classes"),
        (None, {"labels": "colors", "ignore_index": 0}, "read as colours"),
        (None, {"mask_threshold": 128}, "only the label 0"),
        (None, {"class_values": [0, 1, 2, 300]}, "cannot hold 300"),
        (None, {"class_values": [0, 1], "ignore_index": 1}, "is both"),
        (None, {"ignore_index": "white"}, "give a mask value"),
    ],
)
def test_contradictions_are_refused(odd_mask, settings, message):
    write_pairs()
    if odd_mask is not None:
        save("data/masks/0.png", odd_mask)
    with pytest.raises(InputError, match=message):
        load(**settings)
