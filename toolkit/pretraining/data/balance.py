"""Balanced sampling of images that have one class each."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from toolkit.images.balance import describe_shares


def balance_weights(labels: np.ndarray | Tensor, balance: float) -> np.ndarray:
    """(N,) weights for `StepLoader`: n^−balance for an image whose class has n images."""
    labels = np.asarray(labels)
    return np.bincount(labels)[labels].astype(np.float64) ** -balance


def describe_balance(labels: np.ndarray | Tensor, weights: np.ndarray, classes: Sequence[str]) -> str:
    """Each class's share of the images, in the data and as drawn with `weights`."""
    labels = np.asarray(labels)
    return describe_shares(classes, np.bincount(labels), np.bincount(labels, weights), "training images")
