"""A `Segmenter` as one ONNX graph, from (B, H, W, channels) raw pixels to (B, classes, H, W) scores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.images.onnx_files import ConversionError, OnnxFile, convert, disagreement
from toolkit.images.onnx_graph import INPUT, Graph, raw_input, resize_like_pillow
from toolkit.segmentation.data.labels.classes import Classes
from toolkit.segmentation.geometry import FILL, MULTIPLE, Size, scaled
from toolkit.segmentation.inference import Segmenter
from toolkit.segmentation.models.layers import logits_of
from toolkit.training.report.model_card import ModelCard
from toolkit.training.settings import flatten

# Large enough that no map has a side of 1 or a pooled map's size, which would be traced as special cases; and odd
# multiples, so that a backbone of stride 64 is traced with its padding.
_TRACED_SIZE = 7 * MULTIPLE, 9 * MULTIPLE
_MIN_AGREEMENT, _TIE = 0.999, 1e-3
_PREPARATION = (
    "Give missing data, such as a GeoTIFF's nodata value, as NaN, and channel files in the order of their numbers. "
    "The slices of a NIfTI volume, turned as in training, are `(voxels := nibabel.as_closest_canonical(volume)"
    ".get_fdata()).reshape(*voxels.shape[:3], -1, order='F')[::-1, ::-1, ::-1].transpose{axes}`."
)
_SLICE_AXES = {"axial": (2, 1, 0, 3), "coronal": (1, 2, 0, 3), "sagittal": (0, 2, 1, 3)}  # of (X, Y, Z, C)
_MARK_MISSING = "\nindices[0, np.isnan(image).all(2)] = -1  # no data"


class _MainOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.model, images)[0]


def export_onnx(segmenter: Segmenter, run: Path, out: Path | None, best: bool = False) -> None:
    """Write the `run`'s segmenter into `out`, by default export-onnx/ in the run. Its model moves to the CPU."""
    card, intensity, remarks = ModelCard.of_run(run, best), segmenter.reader.intensity, []
    names, axes = Classes.from_json(card.facts["classes"]).names, _SLICE_AXES[card.settings.get("data.plane", "axial")]
    file = OnnxFile(out or run / "export-onnx", names, intensity, _PREPARATION.format(axes=axes) if intensity else "")
    given = segmenter.settings.model_dump(mode="json", exclude={"overlays"})
    if changed := {key: value for key, value in flatten(given, "predict.").items() if card.settings.get(key) != value}:
        card = replace(card, settings=card.settings | changed, scores={})
        remarks.append(f"Training's scores are not this graph's, which has another {' and '.join(changed)}.")
    segmenter.model.cpu()
    try:
        agreement = _assemble(file, segmenter, any_canvas=bool(segmenter.window))
    except ConversionError:
        if segmenter.window is None:
            raise
        agreement = _assemble(file, segmenter, any_canvas=False)
        height, width = _usual_size(segmenter)
        remarks.append(
            f"This network converts for one size, so images need at least {height} rows and {width} columns."
        )
    check = f"On trial images, onnxruntime gave PyTorch's class at {agreement:.3%} of the pixels."
    file.write(card, "image-segmentation", check, *remarks, last_lines=_MARK_MISSING if intensity else "")


def _usual_size(segmenter: Segmenter) -> Size:
    """Of an image that fills the network's input."""
    return scaled(segmenter.window, 1 / segmenter.scale) if segmenter.window else segmenter.size


def _assemble(file: OnnxFile, segmenter: Segmenter, any_canvas: bool) -> float:
    """Build the graph, and return its agreement with the `segmenter`. Images within a window need `any_canvas`."""
    g, window, intensity = Graph(), segmenter.window, segmenter.reader.intensity
    axes: dict[int, Any] = {0: torch.export.Dim.DYNAMIC}
    if any_canvas:
        axes |= {axis: MULTIPLE * torch.export.Dim(name, min=4) for axis, name in ((2, "rows"), (3, "columns"))}
    example = torch.zeros(2, file.channels, *(_TRACED_SIZE if any_canvas else window or segmenter.size))
    network = convert(_MainOutput(segmenter.model), [example], [axes])

    def padded_scores(images: str, before: Any, after: str) -> str:
        ends = g("Add", g("Shape", images, start=2), before)
        images = g("Pad", images, g("Concat", before, after, axis=0), FILL / 255, [2, 3])
        return g("Slice", _average_views(g, network, images, segmenter.extra_views), before, ends, [2, 3])

    def tile_scores(tile: str) -> str:
        return padded_scores(tile, [0, 0], g("Mod", g("Neg", g("Shape", tile, start=2)), MULTIPLE))

    images, size = raw_input(g, intensity)
    if intensity:
        has_data = g("ReduceMax", g.cast(g("Not", g("IsNaN", INPUT)), np.int32), [3], keepdims=0)  # (B, H, W)
        mean = np.array(intensity.mean, np.float32)[:, None, None]
        images = g("Where", g.cast(g("Unsqueeze", has_data, [1]), bool), images, mean)
    sides = g.cast(size, np.float64)  # as Python computes sizes; Round also rounds halves to even
    factor: Any = np.array(segmenter.scale, np.float64)
    if window is None:
        factor = g("ReduceMin", g("Div", np.array(segmenter.size, np.float64), sides))
    content = g("Max", g.cast(g("Round", g("Mul", sides, factor)), np.int64), 1)
    if resized := window is None or segmenter.scale != 1:
        images = resize_like_pillow(g, images, content, "lanczos", eight_bit=intensity is None)
    images = images if intensity else g("Div", images, 255.0)
    if window is None:
        margins = g("Sub", segmenter.size, content)
        scores = padded_scores(images, before := g("Div", margins, 2), g("Sub", margins, before))
    else:
        slide = partial(_slide, g, overlap=segmenter.settings.overlap)
        scores = slide(images, 2, window[0], lambda band: slide(band, 3, window[1], tile_scores))
    scores = _resize(g, scores, size) if resized else scores
    file.assemble(g, scores, ("height", "width"), True, "probabilities" if segmenter.extra_views else "logits", network)

    height, width = _usual_size(segmenter)
    trials = [(1, (height, width)), (1, (height * 5 // 4 + 1, width * 2 + 3))]
    small = (height // 3 + 2, width * 3 // 4 + 1) if any_canvas or not window else (height + 1, width)
    return _check(file, segmenter, [*trials, (3, small)])


def _resize(g: Graph, maps: str, size: str) -> str:
    return g("Resize", maps, "", "", g("Concat", g("Shape", maps, end=2), size, axis=0), mode="linear")


def _slide(g: Graph, images: str, axis: int, window: int, scores_of: Callable[[str], str], overlap: float) -> str:
    """Scores of evenly spread windows along one axis, blended under tents, as in `Segmenter`."""
    length = g("Shape", images, start=axis, end=axis + 1)
    side = g("Min", length, window)
    spare, stride = g("Sub", length, side), max(int(window * (1 - overlap)), 1)
    gaps = g("Div", g("Add", spare, stride - 1), stride)
    rising = g("Range", 0, g("Squeeze", side), 1)
    tent = g.cast(g("Min", g("Add", rising, 1), g("Sub", side, rising)), np.float32)
    tent = g("Unsqueeze", tent, [other for other in range(4) if other != axis])

    def weighted(index: str) -> list[str]:
        start = g("Div", g("Mul", spare, index), g("Max", gaps, 1))
        scores = scores_of(g("Slice", images, start, g("Add", start, side), [axis]))
        margins = g("Concat", start, g("Sub", spare, start), axis=0)
        return [g("Pad", term, margins, 0.0, [axis]) for term in (g("Mul", scores, tent), tent)]

    return g("Div", *g.sums(g("Squeeze", g("Add", gaps, 1)), weighted))


def _average_views(g: Graph, network: Any, images: str, views: Sequence[tuple[float, list[int]]]) -> str:
    """Logits, or with further `views` the mean probabilities. The views share a batch, so the network appears once."""
    if not views:
        return g.network(network, images)

    def flip(maps: str, axes: list[int]) -> str:
        return g("Slice", maps, [-1], [-(2**31)], axes, [-1]) if axes else maps

    size, count = g("Shape", images, start=2), g("Shape", images, end=1)
    sizes = [g.cast(g("Mul", g.cast(size, np.float64), np.array(scale)), np.int64) for scale, _ in views]
    batch = [images]
    for (_, axes), shrunk in zip(views, sizes, strict=True):
        margins = g("Concat", [0, 0], g("Sub", size, shrunk), axis=0)
        batch.append(g("Pad", _resize(g, flip(images, axes), shrunk), margins, FILL / 255, [2, 3]))
    together = g("Softmax", g.network(network, g("Concat", *batch, axis=0)), axis=1)
    total, *others = (g("Slice", together, g("Mul", count, k), g("Mul", count, k + 1), [0]) for k in range(len(batch)))
    for (_, axes), shrunk, view in zip(views, sizes, others, strict=True):
        total = g("Add", total, flip(_resize(g, g("Slice", view, [0, 0], shrunk, [2, 3]), size), axes))
    return g("Div", total, float(len(batch)))


def _check(file: OnnxFile, reference: Segmenter, trials: list[tuple[int, Size]]) -> float:
    """Rounding decides between classes whose scores tie, so only the other differences are faults."""
    equal = []
    for count, size in trials:
        images, scores = file.trial(count, size)
        labels = np.stack([reference(image) for image in images])
        shortfall = scores.max(1) - np.take_along_axis(scores, labels[:, None], 1)[:, 0]
        if (share := (shortfall <= _TIE * abs(scores).max()).mean()) < _MIN_AGREEMENT:
            raise disagreement(f"on a trial image of {size[1]}x{size[0]}, {1 - share:.2%} of the pixels differ")
        equal.append((scores.argmax(1) == labels).ravel())
    return float(np.concatenate(equal).mean())
