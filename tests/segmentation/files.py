"""Small data sets on disk."""

from pathlib import Path

import numpy as np
from PIL import Image

from toolkit import RunSettings, make_accelerator
from toolkit.segmentation import DataSettings, load_data

TINTS = np.array([[200, 40, 40], [40, 200, 40], [40, 40, 200], [200, 200, 200]], np.uint8)


def blocks(seed, classes=3, size=(24, 32)):
    """Labels in blocks of 8 pixels, among which every class occurs."""
    rows, columns = (-(-side // 8) for side in size)
    coarse = np.random.default_rng(seed).permutation(np.arange(rows * columns) % classes).reshape(rows, columns)
    return coarse.repeat(8, 0).repeat(8, 1)[: size[0], : size[1]]


def save(path, picture, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)


def grey(labels):
    return labels.astype(np.uint8)


def with_palette(indices, colors):
    image, palette = Image.fromarray(grey(indices)), np.zeros((256, 3), np.uint8)
    palette[list(colors)] = list(colors.values())
    image.putpalette(palette.tobytes())
    return image


def write_pairs(images="data/images", masks="data/masks", count=4, encode=grey, classes=3, size=(24, 32), first=0):
    """An image's colour gives its label away."""
    for index in range(first, first + count):
        labels = blocks(index, classes, size)
        save(f"{images}/{index}.png", TINTS[labels % len(TINTS)])
        save(f"{masks}/{index}.png", encode(labels))


def load(path="data", **settings):
    return load_data(DataSettings(path=path, **settings), make_accelerator(RunSettings()))


def names(data):
    return {name: [pair.name for pair in split.pairs] for name, split in data.splits.items()}


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def noted(data, *words):
    return any(all(word in note for word in words) for note in data.notes)
