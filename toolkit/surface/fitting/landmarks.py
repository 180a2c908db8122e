"""Points that are known before training, and the SDF's error at them. B images, R points per image."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.common.randomness import Noise
from toolkit.surface.fields.fused_start import FusedField
from toolkit.surface.fields.sdf import SignedDistanceField
from toolkit.surface.fitting.losses import normal_error
from toolkit.surface.scenes.scene import Scene
from toolkit.surface.scenes.sparse_points import oriented_normals

_CORE_CELLS = 0.8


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
        arrays = points.positions, oriented_normals(points, scene.camera_centres), points.confidences
        return cls(*(torch.tensor(array, dtype=torch.float32, device=device) for array in arrays))

    def draw(self, count: int, noise: Noise) -> "Landmarks":
        """(B, count) of them, with replacement."""
        total = len(self.confidences)
        chosen = (noise.rand("landmarks", count) * total).long().clamp(max=total - 1)
        return Landmarks(*(values[chosen] for values in self))

    def errors(self, sdf: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
        """The distance and normal terms, from the SDF (B, R) and its gradient at drawn points."""
        shares = self.confidences / self.confidences.sum(-1, keepdim=True)
        turned = normal_error(F.normalize(gradients, dim=-1), self.normals)
        return (shares * sdf.abs()).sum(-1).mean(), (shares * turned).sum(-1).mean()


def erosion(sdf: SignedDistanceField, count: int, noise: Noise) -> Tensor | None:
    """The mean of max(0, f − max(f₀, −0.8 cells)) at (B, count) points in the thin parts of a fused start f₀."""
    if not isinstance(sdf, FusedField) or not (total := len(sdf.start.thin)):
        return None
    chosen = (noise.rand("thin parts", count) * total).long().clamp(max=total - 1)
    points = sdf.start.thin[chosen.flatten()]
    return (sdf.distance(points) - sdf.start(points)[0].clamp(min=-_CORE_CELLS * sdf.cell)).relu().mean()
