"""Features of whole splits, their kNN accuracy and indicators of collapse. N images with features of width d."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.common.sharing import gather_parts
from toolkit.images.views import centre_view
from toolkit.pretraining.data.samples import Images

_SIMILARITIES_AT_ONCE = 2**24
_PIXELS_AT_ONCE = {"cpu": 2**18, "gpu": 2**23}


class Features(NamedTuple):
    values: Tensor  # (N, d), float32
    labels: Tensor  # (N,)
    indices: Tensor  # (N,) each image's place in its split


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def extract(
    function: Callable[[Tensor], Tensor],
    images: Images,
    size: tuple[int, int],
    accelerator: Accelerator,
    most: int | None = None,
) -> Features:
    """`function` of the centre crops of up to `most` readable images, in order, all-gathered to each process's CPU."""
    at_once = max(_PIXELS_AT_ONCE["cpu" if accelerator.device.type == "cpu" else "gpu"] // math.prod(size), 1)
    parts = []
    with evaluating(function) if isinstance(function, nn.Module) else torch.no_grad():
        for batch, noise in images.batches(accelerator, min(at_once, 256), most):
            values = function(centre_view(batch.pixels, batch.aspects, size))
            parts.append((values.float().cpu(), batch.labels.cpu(), noise.keys.cpu()))
    if not (parts := gather_parts(accelerator, parts)):
        raise InputError(f"No image in {images.files.root} can be read. Check the files.")
    values, labels, indices = map(torch.cat, zip(*parts, strict=True))
    order = indices.argsort()
    return Features(values[order], labels[order], indices[order])


def knn_accuracy(bank: Features, queries: Features, neighbours: int, temperature: float) -> tuple[float, float]:
    """Top-1 and top-5 accuracy of kNN with votes of exp(cosine / temperature). A class with no vote is never a hit."""
    known, classes = F.normalize(bank.values.float(), dim=1), int(bank.labels.max()) + 1
    at_once = max(_SIMILARITIES_AT_ONCE // max(len(known), classes), 1)
    hits = torch.zeros(2)
    for values, labels in zip(queries.values.split(at_once), queries.labels.split(at_once), strict=True):
        similarity, nearest = (F.normalize(values.float(), dim=1) @ known.T).topk(min(neighbours, len(known)))
        weights = ((similarity - similarity[:, :1]) / temperature).exp()  # the shift keeps it finite
        votes = torch.zeros(len(values), classes).scatter_add_(1, bank.labels[nearest], weights)
        best_votes, best = votes.topk(min(5, classes))
        right = (best == labels[:, None]) & (best_votes > 0)
        hits += torch.stack([right[:, 0].sum(), right.sum()])
    top1, top5 = (hits / len(queries.labels)).tolist()
    return top1, top5


def collapse_indicators(values: Tensor) -> dict[str, float]:
    """Collapse takes `spread` from near 1 to 0, and the other two to 1.

    spread          √d times the mean over dimensions of the L2-normalised features' standard deviation
    mean_cosine     the mean cosine similarity over pairs of different images
    effective_rank  exp(−Σ p log p), where p are the singular values divided by their sum
    """
    unit, count = F.normalize(values.double(), dim=1), len(values)
    singular = torch.linalg.svdvals(values.double().nan_to_num())
    shares = singular / singular.sum().clamp(min=1e-300)
    return {
        "spread": float(unit.std(0).mean() * math.sqrt(values.shape[1])),
        "mean_cosine": float((unit.sum(0).square().sum() - unit.square().sum()) / (count * (count - 1))),
        "effective_rank": float(torch.special.entr(shares).sum().exp()),
    }
