"""Balanced sampling of images that hold several classes each."""

import numpy as np

from toolkit.images.balance import describe_shares
from toolkit.segmentation.data.labelled import LabelledImages


def balance_weights(data: LabelledImages, balance: float) -> np.ndarray:
    """(N,) weights for `StepLoader`: f^−balance, where f is the share of images that hold the rarest of its classes.

    At 0.5 this is LVIS's repeat-factor sampling, max(1, √(t / f)), with the threshold t = 1.
    """
    holds = data.split("train").pixels > 0  # (N, C)
    return np.where(holds, holds.mean(0), 1).min(1) ** -balance


def describe_balance(data: LabelledImages, weights: np.ndarray) -> str:
    """Each class's share of the labelled pixels, in the data and in whole images drawn with `weights`."""
    pixels = data.split("train").pixels
    return describe_shares(data.classes.names, pixels.sum(0), weights @ pixels, "labelled training pixels")
