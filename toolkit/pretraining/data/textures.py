"""The built-in data: four kinds of texture, whose colours say nothing about the class."""

from pathlib import Path

import numpy as np
from PIL import Image

_COUNTS = {"train": 250, "val": 50}  # of each class
_SIDE = 32
_COLORS = np.array([[40, 60, 120], [190, 155, 85]])


def write_textures(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for split, count in _COUNTS.items():
        for kind in ("checks", "columns", "rings", "rows"):
            (folder / split / kind).mkdir(parents=True)
            for index in range(count):
                Image.fromarray(_draw(kind, generator)).save(folder / split / kind / f"{index}.png")


def _draw(kind: str, generator: np.random.Generator) -> np.ndarray:
    y, x = np.mgrid[:_SIDE, :_SIDE] - generator.uniform(4, _SIDE - 4, (2, 1, 1))
    turn, pace = generator.uniform(-0.3, 0.3), 2 * np.pi / generator.uniform(14, 22)
    u, v = pace * (x * np.cos(turn) + y * np.sin(turn)), pace * (y * np.cos(turn) - x * np.sin(turn))
    waves = {"checks": np.sin(u) * np.sin(v), "columns": np.sin(u), "rings": np.cos(np.hypot(u, v)), "rows": np.sin(v)}
    # Colours that tell images apart even after jitter would be all that a short BYOL run learns.
    dark, light = _COLORS + generator.uniform(-20, 20, (2, 3)) + generator.uniform(-1, 1) * np.array([[-20], [-45]])
    return (dark + (light - dark) * (1 + np.tanh(2 * waves[kind]))[..., None] / 2).astype(np.uint8)
