"""Scores and predictions of a classifier, from the logits that `extract` collected."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from toolkit.common.files import as_spreadsheet_text, finite_or_none
from toolkit.common.results import Results, writing_result
from toolkit.images.figures import score_table
from toolkit.pretraining.data.samples import Images, unreadable_remark
from toolkit.pretraining.features import Features


@dataclass(frozen=True)
class ClassScores:
    """Top-1 accuracy and mean cross-entropy. `of` computes them from the (N, classes) logits that `extract` gives."""

    accuracy: float
    loss: float
    classes: dict[str, dict[str, Any]]
    """Each one's `precision`, `recall` and number of `images`. An undefined score is NaN."""

    @staticmethod
    def of(logits: Features, names: Sequence[str]) -> "ClassScores":
        predicted, true = logits.values.argmax(1), logits.labels
        hits, guesses, members = (
            torch.bincount(x, minlength=len(names)) for x in (true[predicted == true], predicted, true)
        )
        rows = zip(names, (hits / guesses).tolist(), (hits / members).tolist(), members.tolist(), strict=True)
        classes = {
            name: {"precision": precision, "recall": recall, "images": count} for name, precision, recall, count in rows
        }
        return ClassScores(int(hits.sum()) / len(true), float(F.cross_entropy(logits.values, true)), classes)

    def table(self) -> str:
        return f"{score_table(list(self.classes.items()))}\nAccuracy {self.accuracy:.4f}"

    def save(self, path: Path, kind: str = "class scores", **about: object) -> None:
        classes = {name: finite_or_none(row) for name, row in self.classes.items()}
        means = finite_or_none({"accuracy": self.accuracy, "loss": self.loss})
        Results(path.parent, kind).write_json(path, {**about, **means, "classes": classes})


def save_predictions(path: Path, logits: Features, images: Images, names: Sequence[str]) -> None:
    """A CSV table of each image's name, its likeliest class and that class's probability."""
    probabilities, classes = logits.values.softmax(1).max(1)
    rows = zip(logits.indices.tolist(), classes.tolist(), probabilities.tolist(), strict=True)
    with (
        writing_result(path, images.result_kind("predicted classes")) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        table = csv.writer(file)
        table.writerow(["image", "class", "probability"])
        for index, label, value in rows:
            image, name = as_spreadsheet_text(images.files.name(index), "./"), as_spreadsheet_text(names[label])
            table.writerow([image, name, f"{value:.4f}"])
    print(f"The classes of {len(classes):,} images are in {path}{unreadable_remark(images, len(classes))}")
