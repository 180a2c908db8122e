"""Scoring a split, with each image counted once on any number of processes."""

import functools
import json
from pathlib import Path

import numpy as np
from accelerate import Accelerator

from toolkit.common.results import Results, writing_result
from toolkit.common.sharing import gather_parts
from toolkit.images.threads import read_ahead
from toolkit.segmentation.data.labelled import Split
from toolkit.segmentation.data.labels.classes import Classes
from toolkit.segmentation.figures import panels, save_confusion, save_sheet
from toolkit.segmentation.inference import Segmenter
from toolkit.segmentation.metrics import Scores, confusion_matrix
from toolkit.segmentation.models.layers import MANY_CLASSES

_SHEET_ROWS = 4


def score_split(segmenter: Segmenter, split: Split, classes: Classes, accelerator: Accelerator) -> Scores:
    """Predict and score each image at its own resolution. Call it on all processes, which share the images."""
    read = functools.partial(segmenter.reader.read_pair, classes=classes)
    confusion = np.zeros((len(classes), len(classes)), np.int64)
    pairs = read_ahead(read, split.pairs[accelerator.process_index :: accelerator.num_processes], threads=2)
    for (_, truth), (predicted,) in segmenter.of_each(pairs, lambda pair: pair[:1]):
        confusion += confusion_matrix(truth, predicted, len(classes))
    return Scores(np.sum(gather_parts(accelerator, [confusion]), axis=0), classes.names, len(split.pairs))


def save_scores(folder: Path, scores: Scores, **about: object) -> None:
    """Write confusion.png, and scores.json, which opens with the JSON values in `about`."""
    results = Results(folder, "segmentation scores")
    results.check(folder / "scores.json", folder / "confusion.png")
    with results.writing(folder / "scores.json") as partial:
        indent = None if len(scores.names) >= MANY_CLASSES else 2  # indenting gives each of the C² counts a line
        partial.write_text(json.dumps({**about, **scores.to_json()}, indent=indent) + "\n")
    with results.writing(folder / "confusion.png") as partial:
        save_confusion(partial, scores)


def save_overlays(path: Path, segmenter: Segmenter, split: Split, classes: Classes) -> None:
    """A sheet of image, truth and prediction for a few pairs from all over the split."""
    rows, pairs = [], [split.pairs[index] for index in split.worth_showing]
    for pair in pairs[:: -(-len(pairs) // _SHEET_ROWS)]:
        image, truth = segmenter.reader.read_pair(pair, classes)
        shown, prediction = segmenter.reader.show(image), segmenter.of_slices(image[None], pair.image)[0]
        rows.append(panels(pair.name, shown, classes, truth=truth, prediction=prediction))
    with writing_result(path, "overlays") as partial:
        save_sheet(partial, rows, classes)
