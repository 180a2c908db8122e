"""Points that are known before training, and the SDF's error at them. B images, R points per image."""

import math
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from toolkit.common.randomness import Noise
from toolkit.scenes.scene import Scene
from toolkit.surface.fields.encodings import unit
from toolkit.surface.fields.sdf import SignedDistanceField
from toolkit.surface.fitting.losses import normal_error
from toolkit.surface.kernels.noise import rand

if TYPE_CHECKING:
    from toolkit.surface.fields.fused_start import DistanceLattice

_SLACK_CELLS, _CORE_CELLS = 0.3, 0.8


class Landmarks(NamedTuple):
    """A scene's sparse points on the training device."""

    positions: Tensor  # (..., 3)
    normals: Tensor  # (..., 3), towards a camera
    confidences: Tensor  # (...)

    @classmethod
    def of(cls, scene: Scene, device: torch.device) -> "Landmarks | None":
        """All of the scene's, or None if it has none."""
        if (points := scene.points) is None:
            return None
        from toolkit.scenes.sparse_points import oriented_normals  # SciPy is slow to import

        arrays = points.positions, oriented_normals(points, scene.camera_centres), points.confidences
        return cls(*(torch.tensor(array, dtype=torch.float32, device=device) for array in arrays))

    def draw(self, count: int, noise: Noise) -> "Landmarks":
        """(B, count) of them, with replacement."""
        chosen = _draw("landmarks", len(self.confidences), count, noise)
        return Landmarks(*(values[chosen] for values in self))

    def errors(self, sdf: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """The distance and normal terms, from the SDF (B, R) and its gradient at drawn points."""
        shares = self.confidences / self.confidences.sum(-1, keepdim=True)
        turned = normal_error(unit(gradients), self.normals)
        return (shares * sdf.abs()).sum(-1).mean(), (shares * turned).sum(-1).mean()


def start_errors(sdf: SignedDistanceField, count: int, noise: Noise) -> dict[str, Tensor]:
    """How far f has left a fused start f₀, each as a mean over (B, count) points. A start may lack either kind.

    drift       max(0, |f − f₀| − σ), on the measured surface, whose deviation σ there is 0.3 cells or more;
                and a tenth of |f − f₀| where planes go on unmeasured
    thin_parts  max(0, f − max(f₀, −0.8 cells)), within thin parts
    """
    if sdf.cell == math.inf:
        return {}
    start = cast("DistanceLattice", sdf.start)
    known = {"drift": start.surface, "thin_parts": start.thin, "planes": start.planar}
    drawn = {name: _draw(name, len(points), count, noise) for name, points in known.items() if len(points)}
    points = torch.stack([known[name][chosen] for name, chosen in drawn.items()]).flatten(1, 2)
    if "planes" in drawn:  # they lie 4 cells apart, and nothing else holds the surface between them
        points[-1] += 4 * sdf.cell * (rand(noise, "between planes", count, 3).flatten(0, 1) - 0.5)
    now, before = sdf.distance(points).unbind(), start(points.flatten(0, 1))[0].view(points.shape[:2])
    slack = start.slack[drawn["drift"]].flatten().clamp(min=_SLACK_CELLS) if len(start.slack) else _SLACK_CELLS
    errors = {"drift": ((now[0] - before[0]).abs() - slack * sdf.cell).relu().mean()}
    if "planes" in drawn:
        errors["drift"] = errors["drift"] + 0.1 * (now[-1] - before[-1]).abs().mean()
    if "thin_parts" in drawn:
        errors["thin_parts"] = (now[1] - before[1].clamp(min=-_CORE_CELLS * sdf.cell)).relu().mean()
    return errors


def _draw(name: str, total: int, count: int, noise: Noise) -> Tensor:
    return (rand(noise, name.replace("_", " "), count) * total).long().clamp(max=total - 1)
