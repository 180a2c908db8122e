"""From one image of any size to its labels. C classes; scores are logits, or probabilities under TTA."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.segmentation.data.labels.classes import Classes
from toolkit.segmentation.data.reader import Reader
from toolkit.segmentation.data.settings import DataSettings
from toolkit.segmentation.geometry import FILL, Letterbox, Size, paste, resize_image, round_up, scaled
from toolkit.segmentation.losses import IGNORE
from toolkit.segmentation.models.layers import logits_of, resize
from toolkit.segmentation.settings import AugmentSettings, PredictSettings

T = TypeVar("T")
_SCORES_AT_ONCE = 2**24
_PIXELS_AT_ONCE = {"cpu": 2**18, "gpu": 2**21}
_VALUES_HELD = 2**25  # of the images that wait for a batch at their full size


class Segmenter:
    """Letterboxed or sliding-window inference, as suits the training, with scores resized to the image's pixels.

    Scores exist for one row of windows at a time, so memory grows with an image's width and not with its area.
    The run's `facts` say how an instrument's values are scaled.
    """

    def __init__(
        self,
        model: nn.Module,
        size: Size,
        data: DataSettings,
        augment: AugmentSettings,
        predict: PredictSettings,
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        self.reader = Reader.of(data, facts)
        self.model, self.size, self.settings, self.scale = model, size, predict, predict.scale or data.scale
        self.window = round_up(predict.window) if predict.window else size if data.fit == "crop" else None
        if predict.scale and not self.window:
            raise InputError("predict.scale has no effect on a letterboxed image. Set predict.window too.")
        vertical = [-2] if augment.enabled and augment.flip_vertical else []
        horizontal = [-1] if augment.enabled and augment.flip_horizontal else []
        self.extra_views = [(0.83, vertical), (0.67, horizontal)] if predict.tta else []
        classes = len(Classes.from_json(facts["classes"])) if facts and "classes" in facts else 1
        fitting = min(self._at_once(size), _SCORES_AT_ONCE // (classes * math.prod(size)))
        self._batch_size = 1 if self.window else max(fitting, 1)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """(H, W) class indices for an (H, W, 3) uint8 image, or for (H, W, C) raw values like the training images'."""
        return next(self._predict([image]))

    def of_slices(self, slices: np.ndarray, file: Path | None = None) -> np.ndarray:
        """(N, H, W) for (N, H, W, C) that were read from `file`, with IGNORE where they hold no data."""
        labels = np.stack([*self._predict(slices)])
        labels[self.reader.missing(slices, file)] = IGNORE
        return labels

    def of_each(self, items: Iterable[T], images: Callable[[T], Any]) -> Iterator[tuple[T, list[np.ndarray]]]:
        """Each item with the class indices of its `images`. It reads a few items ahead, to fill its batches."""
        items = iter(items)
        for first in items:
            group, held = [first], [*images(first)]
            while len(held) < self._batch_size and sum(image.size for image in held) < _VALUES_HELD:
                if not (more := [*itertools.islice(items, 1)]):
                    break
                group, held = group + more, [*held, *images(*more)]
            predicted = self._predict(held)
            for item in group:
                yield item, [*itertools.islice(predicted, len(images(item)))]

    @torch.no_grad()
    def _predict(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        inputs = (self.reader.to_input(np.require(image, requirements=["C", "W"])) for image in images)  # from views
        while group := [*itertools.islice(inputs, self._batch_size)]:
            sizes = [(image.shape[0], image.shape[1]) for image in group]
            if self.window:
                working = scaled(sizes[0], self.scale)
                yield best_classes(self._slide(resize_image(group[0], working), self.window), working, sizes[0])
                continue
            boxes = [Letterbox.fit(size, self.size) for size in sizes]
            boxed = [
                paste(resize_image(image, box.content), self.size, box.top, box.left)
                for image, box in zip(group, boxes, strict=True)
            ]
            for scores, box, size in zip(self._scores(np.stack(boxed)), boxes, sizes, strict=True):
                yield best_classes([scores[:, *box.region]], box.content, size)

    def _at_once(self, size: Size) -> int:
        return max(1, _PIXELS_AT_ONCE["cpu" if self.device.type == "cpu" else "gpu"] // math.prod(size))

    def _scores(self, pixels: np.ndarray) -> Tensor:
        """(B, C, H, W) for uint8 (B, H, W, 3), or for floats in [0, 1]."""
        images = torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2) / (1 if self.reader.intensity else 255)
        logits = logits_of(self.model, images)[0].float()
        if not self.extra_views:
            return logits
        height, width = pixels.shape[1:3]
        total = logits.softmax(1)
        for scale, flipped in self.extra_views:
            rows, columns = int(scale * height), int(scale * width)
            view = resize(images.flip(flipped), (rows, columns))
            view = F.pad(view, (0, width - columns, 0, height - rows), value=FILL / 255)
            probabilities = logits_of(self.model, view)[0][..., :rows, :columns].float().softmax(1)
            total += resize(probabilities, (height, width)).flip(flipped)
        return total / (1 + len(self.extra_views))

    def _slide(self, image: np.ndarray, window: Size) -> Iterator[Tensor]:
        """The image's blended scores from top to bottom, in bands of (C, rows, W)."""
        tops, row_weights = _windows_along(image.shape[0], window[0], self.settings.overlap, self.device)
        lefts, column_weights = _windows_along(image.shape[1], window[1], self.settings.overlap, self.device)
        height, width = row_weights.shape[1], column_weights.shape[1]
        at_once, canvas = self._at_once((height, width)), round_up((height, width))
        band = None
        for top, next_top, row_weight in zip(tops, [*tops[1:], image.shape[0]], row_weights, strict=True):
            for first in range(0, len(lefts), at_once):
                group = lefts[first : first + at_once]
                tiles = [paste(image[top : top + height, left : left + width], canvas, 0, 0) for left in group]
                scores = self._scores(np.stack(tiles))[..., :height, :width]
                if band is None:
                    band = scores.new_zeros(scores.shape[1], height, image.shape[1])
                for left, tile, column_weight in zip(group, scores, column_weights[first:], strict=False):
                    band[..., left : left + width] += tile * (row_weight[:, None] * column_weight)
            assert band is not None
            finished = next_top - top
            yield band[:, :finished]
            band = F.pad(band[:, finished:], (0, 0, 0, finished))


def _windows_along(length: int, window: int, overlap: float, device: torch.device) -> tuple[list[int], Tensor]:
    """Evenly spread starts, and (windows, side) weights that peak at a window's middle and sum to 1 at each pixel."""
    side = min(window, length)
    gaps = math.ceil((length - side) / max(int(side * (1 - overlap)), 1))
    starts = [(length - side) * index // max(gaps, 1) for index in range(gaps + 1)]
    tent = torch.minimum(torch.arange(1, side + 1), torch.arange(side, 0, -1)).float()
    total = torch.zeros(length)
    for start in starts:
        total[start : start + side] += tent
    return starts, torch.stack([tent / total[start : start + side] for start in starts]).to(device)


def best_classes(bands: Iterable[Tensor], source: Size, target: Size) -> np.ndarray:
    """The argmax of scores resized bilinearly from `source` to `target`, which arrive as (C, rows, W) bands."""
    labels = np.empty(target, np.int16)
    positions = ((np.arange(target[0]) + 0.5) * source[0] / target[0] - 0.5).clip(0, source[0] - 1)
    above, below = np.floor(positions).astype(int), np.ceil(positions).astype(int)
    done = arrived = 0
    last_row = None
    for band in bands:
        first = arrived if last_row is None else arrived - 1
        arrived += band.shape[1]
        band = band if last_row is None else torch.cat([last_row, band], dim=1)
        last_row = band[:, -1:].clone()
        ready = int(np.searchsorted(below, arrived))
        at_once = max(1, _SCORES_AT_ONCE // (len(band) * max(source[1], target[1])))
        for start in range(done, ready, at_once):
            rows = slice(start, min(start + at_once, ready))
            fraction = torch.from_numpy(positions[rows] - above[rows]).to(band)[:, None]
            scores = torch.lerp(band[:, above[rows] - first], band[:, below[rows] - first], fraction)
            scores = resize(scores[None], (scores.shape[1], target[1]))[0]
            labels[rows] = scores.max(0).indices.to(torch.int16).cpu().numpy()  # argmax is far slower on a CPU
        done = ready
    return labels
