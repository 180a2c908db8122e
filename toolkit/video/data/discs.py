"""The built-in data: a disc that moves in one of four ways, whose colour says nothing about the motion."""

import colorsys
import csv
from pathlib import Path

import numpy as np

from toolkit.images.video import write_video

_CAPTIONS = {
    "bounce": "a disc moving up and down",
    "circle": "a disc going round in a circle",
    "pulse": "a disc growing and shrinking",
    "slide": "a disc moving from side to side",
}
_COUNTS = {"train": 24, "val": 4}  # of each motion
_SIDE, _FRAMES, _FPS, _PERIOD = 64, 32, 8, 20


def write_discs(folder: Path) -> None:
    generator, rows = np.random.default_rng(0), []
    for motion, caption in _CAPTIONS.items():
        for split, count in _COUNTS.items():
            for index in range(count):
                name = f"{motion}/{split}-{index}.mp4"
                write_video(folder / name, _draw(motion, generator), _FPS)
                rows.append((name, caption, split))
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file_name", "caption", "split"), *rows])


def _draw(motion: str, generator: np.random.Generator) -> np.ndarray:
    angles = 2 * np.pi * (np.arange(_FRAMES)[:, None, None] / _PERIOD + generator.random())
    y, x = (np.mgrid[:_SIDE, :_SIDE] + 0.5) / _SIDE - generator.uniform(0.45, 0.55, (2, 1, 1))
    x = x - 0.2 * np.cos(angles) * (motion in ("slide", "circle"))
    y = y - 0.2 * np.sin(angles) * (motion in ("bounce", "circle"))
    radius = generator.uniform(0.2, 0.25) + 0.11 * np.sin(angles) * (motion == "pulse")
    cover = ((radius - np.hypot(x, y)) * _SIDE / 2 + 0.5).clip(0, 1)[..., None]
    color = 255 * np.array(colorsys.hsv_to_rgb(generator.random(), 0.65, 0.95))
    return (40 + (color - 40) * cover).astype(np.uint8)
