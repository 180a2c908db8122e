"""A `Segmenter` as one ONNX graph, from (B, H, W, channels) raw pixels to (B, classes, H, W) logits."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.common.errors import InputError
from toolkit.images.intensity import Intensity
from toolkit.images.onnx_files import ConversionError, OnnxFile, convert, disagreement
from toolkit.images.onnx_graph import Graph, raw_input, resize_like_pillow
from toolkit.segmentation.data.labels.classes import Classes
from toolkit.segmentation.data.volumes import PLANES
from toolkit.segmentation.geometry import FILL, MULTIPLE, Size, scaled
from toolkit.segmentation.inference import Segmenter
from toolkit.training.report.model_card import ModelCard

# Large enough that no map has a side of 1 or a pooled map's size, which would be traced as special cases; and odd
# multiples, so that a backbone of stride 64 is traced with its padding.
_TRACED_SIZE = 7 * MULTIPLE, 9 * MULTIPLE
_MIN_AGREEMENT, _TIE = 0.999, 1e-3
_PREPARATION = (
    "Give missing data, such as a GeoTIFF's nodata value, as NaN. Turn a NIfTI volume as in training, with "
    "`nibabel.as_closest_canonical(volume).get_fdata().T[::-1, ::-1, ::-1]`, and take slices along axis {axis}."
)


class _MainOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)[0]


def export_onnx(segmenter: Segmenter, run: Path, out: Path | None, best: bool = False) -> None:
    """Write the `run`'s segmenter into `out`, by default export-onnx/ in the run. Its model moves to the CPU."""
    card = ModelCard.of_run(run, best)
    intensity = Intensity.of_run(card.facts)
    names, preparation = Classes.from_json(card.facts["classes"]).names, ""
    if intensity:
        preparation = _PREPARATION.format(axis=PLANES.index(card.settings.get("data.plane", "axial")))
    file = OnnxFile(out or run / "export-onnx", names, intensity, preparation)
    plan, remarks = segmenter.plan, []
    if plan.tta:
        raise InputError("An ONNX export has no test-time augmentation. Set predict.tta=false.")
    reference = segmenter.in_one_pass_on_cpu()
    try:
        agreement = _assemble(file, segmenter, intensity, reference)
    except ConversionError:
        if plan.window is None:
            raise
        agreement = _assemble(file, segmenter, intensity, reference, scaled(plan.window, 1 / plan.scale))
        remarks.append("This network does not convert for other sizes, so the export takes single windows.")
    if plan.window:
        height, width = scaled(plan.window, 1 / plan.scale)
        remarks.append(
            f"The graph takes each image in one pass. Beyond {height} rows or {width} columns, predict and validation "
            "slide windows, so their masks and scores differ from the graph's."
        )
    check = f"On trial images, onnxruntime gave PyTorch's class at {agreement:.3%} of the pixels."
    file.write(card, "image-segmentation", check, *remarks)


def _assemble(
    file: OnnxFile, segmenter: Segmenter, intensity: Intensity | None, reference: Segmenter, only: Size | None = None
) -> float:
    """Build the graph, for any image size or `only` one, and return its agreement with the `reference`."""
    g, plan = Graph(), segmenter.plan
    images, size = raw_input(g, intensity)
    sides = g.cast(size, np.float64)  # as Python computes sizes; Round also rounds halves to even
    if plan.window is None:
        factor: Any = g("ReduceMin", g("Div", np.array(plan.size, np.float64), sides))
    else:
        factor = np.array(plan.scale, np.float64)
    content = g("Max", g.cast(g("Round", g("Mul", sides, factor)), np.int64), 1)
    if plan.window is None:
        margins = g("Sub", plan.size, content)
        before = g("Div", margins, 2)
    else:
        margins, before = g("Mod", g("Neg", content), MULTIPLE), g("Identity", [0, 0])
    resized = plan.window is None or plan.scale != 1
    if resized:
        images = resize_like_pillow(g, images, content, "lanczos", eight_bit=intensity is None)
    images = images if intensity else g("Div", images, 255.0)
    images = g("Pad", images, g("Concat", [0, 0], before, [0, 0], g("Sub", margins, before), axis=0), FILL / 255)

    axes: dict[int, Any] = {0: torch.export.Dim.DYNAMIC}
    canvas = plan.window or plan.size
    if plan.window and not only:
        canvas = _TRACED_SIZE
        axes |= {axis: MULTIPLE * torch.export.Dim(name, min=4) for axis, name in ((2, "rows"), (3, "columns"))}
    network = convert(_MainOutput(plan.model), [torch.zeros(2, file.channels, *canvas)], [axes])
    scores = g("Slice", g.network(network, images), before, g("Add", before, content), [2, 3])
    if resized:
        scores = g("Resize", scores, "", "", g("Concat", g("Shape", scores, end=2), size, axis=0), mode="linear")
    file.assemble(g, scores, only or ("height", "width"), True, "logits", network)

    usual = scaled(plan.window, 1 / plan.scale) if plan.window else plan.size
    sizes = [usual, (usual[0] * 5 // 4 + 1, usual[1] // 2 + 3), (usual[0] // 3 + 2, usual[1] * 3 // 4 + 1)]
    return _check(file, reference, [(1, only), (3, only)] if only else list(zip((1, 1, 3), sizes, strict=True)))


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
