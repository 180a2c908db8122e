"""Pictures that show how a reconstruction is going."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

from toolkit.common.sharing import on_main_process
from toolkit.images import psnr, save_panels
from toolkit.images.figures import false_color
from toolkit.scenes.scene import Scene
from toolkit.surface.cameras.views import Views
from toolkit.surface.fitting.losses import fit_scale_shift
from toolkit.surface.rendering.deflection import deflect
from toolkit.surface.rendering.render import Renderer, render_view
from toolkit.training.run.run import Run

_LONGEST_SIDE = 640
Pictures = dict[str, np.ndarray]


class Previews:
    """Renders of the held-out views during training, or of the first frame if the scene holds none out.

    A last row shows further `fields` of the render, (B, R) or (B, R, C), beside the scene's own further maps. Integers
    are drawn as classes, three channels within ±1 as colours, and other channels as the class of the largest.
    """

    def __init__(
        self,
        scene: Scene,
        backdrop: float | None,
        downscale: int | None,
        accelerator: Accelerator,
        fields: Sequence[str] = (),
    ) -> None:
        self._fields = fields
        self._backdrop, self._downscale, self._accelerator = backdrop, downscale, accelerator
        self._scene, self._views = scene, self._views_of(scene)
        self.score = "val_psnr" if scene.held_out_frames else "training_view_psnr"

    def _views_of(self, scene: Scene) -> Views:
        return Views(scene, scene.held_out_frames or scene.frames[:1], self._accelerator.device, self._backdrop)

    def report(self, run: Run, renderer: Renderer, scene: Scene | None = None) -> None:
        """Call it on all processes, with the `scene` if its poses have been refined since.

        The run gets the views' mean PSNR as `score`, and the picture as its preview.
        """
        views = self._views if scene is None or scene is self._scene else self._views_of(scene)
        mean_psnr = preview_views(run.preview_path, renderer, views, self._downscale, self._accelerator, self._fields)
        run.report(**{self.score: mean_psnr})
        run.show(run.preview_path)


def preview_views(
    path: Path,
    renderer: Renderer,
    views: Views,
    downscale: int | None = None,
    accelerator: Accelerator | None = None,
    fields: Sequence[str] = (),
) -> float:
    """Render the views, write rows of panels for each, and return the mean PSNR. An `accelerator` shares the work."""
    rows, scores = [], []
    for index, frame in enumerate(views.frames):
        stride = downscale or math.ceil(max(frame.size) / _LONGEST_SIDE)
        maps = render_view(renderer, views, index, stride, accelerator, fields)
        scores.append(psnr(maps["rgb"], maps["photo"], maps["usable"]))
        rotation = frame.camera_to_world[:3, :3]
        pictures = {f"photo {frame.name}": maps["photo"], f"render, {scores[-1]:.1f} dB": maps["rgb"]}
        rows.append(pictures | _geometry_panels(maps, rotation))
        if "quaternion" in maps:
            rows.append(_deflection_panels(maps, rotation))
        if further := [name for name in maps if name in fields or name.endswith(", given")]:
            rows.append({name: _any_panel(maps[name]) for name in further})
    on_main_process(accelerator, lambda: save_panels(path, rows))
    return float(np.mean(scores))


def direction_colors(directions: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """World directions (H, W, 3) as colours, where blue faces the camera that has this rotation."""
    return (1 - directions @ rotation) / 2


def _any_panel(values: np.ndarray) -> np.ndarray:
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        if values.ndim == 2:
            return false_color(values, min(values.min(), 0), max(values.max(), 1e-6), "viridis")
        if values.shape[2] == 3 and np.abs(values).max() <= 1.001:
            return values if values.min() >= 0 else (values + 1) / 2
    labels = values.argmax(-1) if values.ndim == 3 else values.astype(int)
    return np.where(labels[..., None] < 0, 1, false_color(labels % 10 + 0.5, 0, 10, "tab10"))


def _geometry_panels(maps: Pictures, rotation: np.ndarray) -> Pictures:
    solid = (maps["opacity"] > 0.5)[..., None]
    depth = maps["depth"]
    limits = np.quantile(depth[solid[..., 0]], [0, 1]) if solid.any() else (0, 1)
    panels = {
        "error, 0 to 0.3": false_color(np.abs(maps["rgb"] - maps["photo"]).mean(-1) * maps["usable"], 0, 0.3),
        "depth": np.where(solid, false_color(depth, limits[0], limits[1], "viridis"), 1),
    }
    if "prior_depth" in maps:
        flat = (torch.from_numpy(maps[name]).view(1, -1) for name in ("prior_depth", "depth", "prior_mask"))
        scale, shift = map(float, fit_scale_shift(*flat))
        aligned = false_color(scale * maps["prior_depth"] + shift, limits[0], limits[1], "viridis")
        panels["depth prior, aligned"] = np.where(maps["prior_mask"][..., None], aligned, 1)
    panels["normal"] = np.where(solid, direction_colors(maps["normal"], rotation), 1)
    if "prior_normal" in maps:
        panels["normal prior"] = np.where(
            maps["prior_mask"][..., None], direction_colors(maps["prior_normal"], rotation), 1
        )
    return panels


def _deflection_panels(maps: Pictures, rotation: np.ndarray) -> Pictures:
    quaternions, degrees = maps["quaternion"], np.degrees(maps["angle"])
    sine = np.linalg.norm(quaternions[..., 1:], axis=-1)
    inverse = torch.from_numpy(quaternions * np.array([1, -1, -1, -1], np.float32))
    panels = {"deflected normal": direction_colors(maps["deflected_normal"], rotation)}
    if "prior_normal" in maps:  # only training frames have derived ones
        corrected = deflect(torch.from_numpy(maps["prior_normal"]), inverse, 1).numpy()
        panels["corrected prior"] = np.where(maps["prior_mask"][..., None], direction_colors(corrected, rotation), 1)
    return panels | {
        "rotation axis": direction_colors(quaternions[..., 1:] / (sine[..., None] + 1e-6), rotation),
        "half rotation, 0 to 180 degrees": false_color(np.arctan2(sine, quaternions[..., 0]), 0, np.pi),
        "angle, 0 to 60 degrees": false_color(degrees, 0, 60),
        "angle below 5 degrees": false_color(1.0 * (degrees < 5), 0, 1, "gray"),
        "angle above 30 degrees": false_color(1.0 * (degrees > 30), 0, 1, "gray"),
    }
