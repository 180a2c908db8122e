"""Loss terms for (B, C, H, W) logits and (B, H, W) labels, in which IGNORE marks pixels that do not count.

They work from one-hot masks because `nll_loss` has no deterministic CUDA kernel, and in float32 because a
class's area overflows float16. With MANY_CLASSES or more, each pass over the logits is costly, so they pick each
pixel's own class with `gather` and `index_add`, which have such kernels.
"""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.segmentation.models.layers import MANY_CLASSES

IGNORE = -1


class Target(NamedTuple):
    """A microbatch's labels in the form that all terms and all of a network's outputs share."""

    one_hot: Tensor  # (B, C, H, W), all zero at an ignored pixel
    valid: Tensor  # (B, 1, H, W)

    @staticmethod
    def from_labels(labels: Tensor, classes: int) -> "Target":
        indices = torch.arange(classes, device=labels.device)
        if classes >= MANY_CLASSES:
            one_hot = (labels[..., None] == indices).movedim(-1, 1)
        else:
            one_hot = labels[:, None] == indices[:, None, None]
        return Target(one_hot.float(), (labels[:, None] != IGNORE).float())


def laid_out_for_losses(logits: Tensor) -> Tensor:
    """The same logits, contiguous if there are few classes: sums over pixels are then slow in channels_last."""
    return logits if logits.shape[1] >= MANY_CLASSES else logits.contiguous()


def _by_pixel(logits: Tensor, target: Target) -> tuple[Tensor, Tensor, Tensor]:
    """(N, C) logits, (N, 1) labels and (N, 1) validity of all N pixels."""
    logits, one_hot, valid = (maps.movedim(1, -1).flatten(0, 2) for maps in (logits.float(), *target))
    return logits, one_hot.max(1, keepdim=True).indices, valid


def pixel_totals(labels: Tensor, class_weights: Tensor) -> Tensor:
    """The cross-entropies' denominators: the pixels' mean class weight (0 where ignored), and the labelled fraction."""
    weights = F.pad(class_weights, (1, 0))[labels.long() - IGNORE]
    return torch.stack([weights.mean(), (labels != IGNORE).float().mean()])


def cross_entropy(logits: Tensor, target: Target, class_weights: Tensor, mean_weight: Tensor) -> Tensor:
    """−Σ w_y log p_y / Σ w_y over labelled pixels. `mean_weight` is from the global batch's `pixel_totals`."""
    if logits.shape[1] >= MANY_CLASSES:
        logits, labels, valid = _by_pixel(logits, target)
        picked = logits.log_softmax(1).gather(1, labels) * class_weights[labels] * valid
        return -picked.mean() / mean_weight.clamp(min=1e-12)
    per_class = (logits.float().log_softmax(1) * target.one_hot).mean((0, 2, 3))
    return -(per_class * class_weights).sum() / mean_weight.clamp(min=1e-12)


def soft_dice(logits: Tensor, target: Target) -> Tensor:
    """(C,) Dice scores (2 Σ p y + 1) / (Σ p + Σ y + 1), with Σ over the microbatch. A rightly absent class has 1."""
    if logits.shape[1] >= MANY_CLASSES:
        logits, labels, valid = _by_pixel(logits, target)
        probabilities = logits.softmax(1)
        with torch.autocast(logits.device.type, enabled=False):
            predicted = valid[:, 0] @ probabilities  # a masked sum that needs no copy
        overlap, true = (
            torch.zeros_like(predicted).index_add(0, labels[:, 0], values[:, 0])
            for values in (probabilities.gather(1, labels) * valid, valid)
        )
    else:
        probabilities = logits.float().softmax(1) * target.valid
        overlap, predicted, true = (
            maps.sum((0, 2, 3)) for maps in (probabilities * target.one_hot, probabilities, target.one_hot)
        )
    return (2 * overlap + 1) / (predicted + true + 1)


def binary_cross_entropy(logits: Tensor, target: Target, coverage: Tensor) -> Tensor:
    """(C,) one-vs-rest means over labelled pixels. `coverage` is the labelled fraction of the global batch."""
    losses = F.binary_cross_entropy_with_logits(logits.float(), target.one_hot, reduction="none")
    return (losses * target.valid).mean((0, 2, 3)) / coverage.clamp(min=1e-12)


def class_weights(choice: Literal["equal", "sqrt", "median"] | tuple[float, ...], shares: Tensor) -> Tensor:
    """(C,) weights, as given or by median frequency balancing: (median(f) / f)^k of the pixel frequencies `shares`.

    k is 0 for equal, ½ for sqrt and 1 for median.
    """
    if isinstance(choice, tuple):
        if len(choice) != len(shares):
            raise InputError(
                f"loss.class_weights has {len(choice)} values, but the data has {len(shares)} classes. "
                "Give one for each, in the order that inspect lists them."
            )
        return torch.tensor(choice, dtype=torch.float32, device=shares.device)
    seen = shares > 0
    ratio = torch.where(seen, shares[seen].quantile(0.5) / shares, 1)
    return ratio.float() ** {"equal": 0, "sqrt": 0.5, "median": 1}[choice]
