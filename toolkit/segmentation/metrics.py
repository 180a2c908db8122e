"""Scores from one (C, C) confusion matrix, whose rows are true classes and whose columns are predicted ones."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.common.files import finite_or_none
from toolkit.segmentation.losses import IGNORE

_ROWS_AT_ONCE = 1024


def confusion_matrix(truth: np.ndarray, prediction: np.ndarray, classes: int) -> np.ndarray:
    counts = np.zeros((classes + 1) * classes, np.int64)
    for top in range(0, len(truth), _ROWS_AT_ONCE):
        rows = slice(top, top + _ROWS_AT_ONCE)
        cells = (truth[rows].astype(np.int64) - IGNORE) * classes + prediction[rows]
        counts += np.bincount(cells.ravel(), minlength=len(counts))
    return counts.reshape(-1, classes)[1:]  # the first row took the ignored pixels


@dataclass(frozen=True)
class Scores:
    confusion: np.ndarray
    names: tuple[str, ...]
    images: int

    @property
    def per_class(self) -> dict[str, np.ndarray]:
        """(C,) values for each metric, with NaN where a class's denominator is 0."""
        hits = np.diag(self.confusion)
        true, predicted = self.confusion.sum(1), self.confusion.sum(0)
        union = true + predicted - hits
        fractions = {
            "iou": (hits, union),
            "dice": (2 * hits, true + predicted),
            "fpr": (predicted - hits, true.sum() - true),
            "fnr": (true - hits, true),
            "voe": (union - hits, union),
            "rvd": (predicted - true, true),
            "accuracy": (hits, true),
        }
        return {name: above / np.where(below > 0, below, np.nan) for name, (above, below) in fractions.items()}

    @property
    def means(self) -> dict[str, float]:
        """Each metric over the classes for which it is defined, and the pixel accuracy."""
        defined = {name: values[~np.isnan(values)] for name, values in self.per_class.items()}
        means = {f"mean_{name}": float(values.mean()) if len(values) else math.nan for name, values in defined.items()}
        return means | {"pixel_accuracy": float(np.trace(self.confusion) / (self.confusion.sum() or math.nan))}

    def table(self) -> str:
        per_class, means = self.per_class, self.means
        rows = [(name, [values[index] for values in per_class.values()]) for index, name in enumerate(self.names)]
        rows.append(("mean", [means[f"mean_{metric}"] for metric in per_class]))
        width = max(len(name) for name, _ in rows)
        lines = [" " * width + "".join(f"{metric:>9}" for metric in per_class)]
        for name, values in rows:
            lines.append(name.ljust(width) + "".join(("-" if math.isnan(v) else f"{v:.4f}").rjust(9) for v in values))
        pixels = f"{self.confusion.sum():,} labelled pixels of {self.images:,} images"
        return "\n".join([*lines, f"Pixel accuracy {means['pixel_accuracy']:.4f} over {pixels}"])

    def to_json(self) -> dict[str, Any]:
        per_class = self.per_class
        classes = {
            name: finite_or_none({metric: float(values[index]) for metric, values in per_class.items()})
            for index, name in enumerate(self.names)
        }
        details = {"images": self.images, "classes": classes, "confusion": self.confusion.tolist()}
        return {**finite_or_none(self.means), **details}
