"""Small folders of images, and quick runs of the four recipes on them."""

from pathlib import Path

import numpy as np
from PIL import Image

from toolkit.training.config.layers import load_config

COLORS = {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200)}
COMMON = "data.path=data batch_size=4 run.threads=1 run.trackers=[] encoder.size=16 encoder.width=16 encoder.depth=1"
TINY = {
    "mae": f"{COMMON} decoder.width=16 decoder.depth=1 monitor.previews=0",
    "puzzle": f"{COMMON} decoder.width=16 decoder.depth=1 monitor.previews=0 group_size=2",
    "byol": f"{COMMON} hidden_width=16 output_width=8",
    "classify": COMMON,
}


def write_images(root="data", splits=(("train", 4), ("val", 3))):
    """Noise whose colour is its class."""
    generator = np.random.default_rng(0)
    for split, count in splits:
        for name, color in COLORS.items():
            Path(root, split, name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels = (color + generator.integers(-50, 50, (16, 16, 3))).astype(np.uint8)
                Image.fromarray(pixels).save(Path(root, split, name, f"{index}.png"))


def train(recipe, words, base=None):
    base = TINY[recipe.__name__.rpartition(".")[2]] if base is None else base
    return recipe.train(load_config(recipe.Config, f"{base} {words}".split()))


def verb(recipe, name, words):
    return getattr(recipe, name)(load_config(recipe.Config, words.split(), trained=True))
