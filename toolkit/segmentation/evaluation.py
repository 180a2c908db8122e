"""Scoring a split, with each image counted once on any number of processes."""

from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

from toolkit.images.files import read_rgb
from toolkit.images.threads import read_ahead
from toolkit.segmentation.data.classes import Classes
from toolkit.segmentation.data.labelled import Split
from toolkit.segmentation.data.layouts import Pair
from toolkit.segmentation.figures import panels, save_confusion, save_sheet
from toolkit.segmentation.inference import Segmenter
from toolkit.segmentation.metrics import Scores, confusion_matrix
from toolkit.training.files import write_json, writing_to

_SHEET_ROWS = 4


class Evaluation:
    """`count` waits for no other process, so a stop may cut it short. All processes must then call `total`."""

    def __init__(self, split: Split, classes: Classes, accelerator: Accelerator) -> None:
        self._pairs, self._classes, self._accelerator = split.pairs, classes, accelerator
        self._confusion, self._images = np.zeros((len(classes), len(classes)), np.int64), 0

    def count(self, segmenter: Segmenter) -> None:
        """Add up this process's share of the images, each at its own resolution."""
        mine = self._pairs[self._accelerator.process_index :: self._accelerator.num_processes]
        for image, truth in read_ahead(self._read, mine, threads=2):
            self._confusion += confusion_matrix(truth, segmenter(image), len(self._classes))
            self._images += 1

    def total(self) -> Scores | None:
        """The scores over all processes, or None if one of them did not finish."""
        counts = torch.from_numpy(np.append(self._confusion, self._images)).to(self._accelerator.device)
        if self._accelerator.num_processes > 1:  # Accelerate's reduce scales by a float, which integers refuse
            torch.distributed.all_reduce(counts)
        if counts[-1] < len(self._pairs):
            return None
        return Scores(counts[:-1].view(self._confusion.shape).cpu().numpy(), self._classes.names, len(self._pairs))

    def _read(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        return read_rgb(pair.image), self._classes.read_mask(pair.mask)


def save_scores(folder: Path, scores: Scores, **about: object) -> None:
    """Write confusion.png, and scores.json, which opens with the JSON values in `about`."""
    with writing_to(folder):
        write_json(folder / "scores.json", {**about, **scores.to_json()})
        save_confusion(folder / "confusion.png", scores)


def save_overlays(path: Path, segmenter: Segmenter, split: Split, classes: Classes) -> None:
    """A sheet of image, truth and prediction for a few pairs from all over the split."""
    rows = []
    for pair in split.pairs[:: -(-len(split) // _SHEET_ROWS)]:
        image = read_rgb(pair.image)
        rows.append(panels(pair.name, image, classes, truth=classes.read_mask(pair.mask), prediction=segmenter(image)))
    with writing_to(path):
        save_sheet(path, rows, classes)
