"""The loss terms that ND-SDF lacks. B images, R rays per image."""

import math
from typing import Any

from torch import Tensor

from toolkit.surface.cameras.rays import Rays
from toolkit.surface.fields.sdf import SignedDistanceField
from toolkit.surface.fitting.losses import depth_trust, mask_error, masked_mean, sensor_errors
from toolkit.training.settings import Settings
from toolkit.training.step.schedules import Weight


class AddedWeights(Settings):
    """The weights of `added_losses`. A recipe's loss settings extend them."""

    mask: Weight = 0.1
    """Weight of the binary cross-entropy between rendered opacity and the object masks."""
    enclosure: Weight = 0.2
    """Weight of the hinge that makes a room's ray end in solid if it crosses no surface. It acts from a sphere."""
    thin_parts: Weight = 2.0
    """Weight of the hinge that keeps the thin parts of a fused start solid."""
    drift: Weight = 10.0
    """Weight of the hinge that keeps the surface near the sensor's fused depth: the nearer, the more views saw it."""
    sensor_depth: Weight = 1.0
    """Weight of the L1 error between rendered and measured depth."""
    free_space: Weight = 1.0
    """Weight of the hinge on negative SDF values in front of a measured surface."""
    near_surface: Weight = 1.0
    """Weight of the term that bounds the SDF by the measured depth, for samples within sensor_band of it."""
    aligned_depth: Weight = (0.05, 0.15, 1.0, 0.1)
    """Weight of the three sensor terms on depth priors aligned across views, in a scene without sensor depth."""


def depth_doubt(doubt: Tensor | float, depth: Tensor, rays: Rays, sdf: SignedDistanceField) -> Tensor | float:
    """1 − (1 − ω) · `depth_trust`, (B, R): other views, and a fused start, can cast doubt on a ray's depth too."""
    if not sdf.has_start and rays.depth_confidence is None:
        return doubt
    return 1 - (1 - doubt) * depth_trust(depth, rays, sdf.cell)


def added_losses(
    render: Any,
    rays: Rays,
    coverage: dict[str, Tensor],
    doubt: Tensor | float,
    sdf: SignedDistanceField,
    band: float,
    closed: bool,
) -> dict[str, Tensor]:
    """Scalar terms, named like `AddedWeights`: for object masks, a `closed` room, measured depth and a fused start.

    `render` has opacity, depth and foreground (B, R), samples, sdf (B, R, S) and start_errors. `doubt` is
    `depth_doubt`'s, and `band` is `sensor_errors`'.
    """
    terms = dict(render.start_errors or {})  # the depth that missed a thin part would wear it away again
    if rays.sensor_distance is None:  # photos improve on fused priors, but rarely on what a sensor measured
        terms.pop("drift", None)
    if rays.object_mask is not None:
        terms["mask"] = masked_mean(mask_error(render.opacity, rays.object_mask), rays.usable, coverage["usable"])
    # A ray that crosses no surface gets no prior, so a wall that left the bounds would never return. A fused start
    # has its walls, and there the hinge would only grow blobs in its openings.
    if closed and not sdf.has_start:
        escaping = rays.prior_mask & ~render.foreground
        terms["enclosure"] = masked_mean(render.sdf[..., -1].relu(), escaping, coverage["prior"])
    if (expected := rays.expected_distance) is not None:  # from the sensor, or from the aligned depth priors
        known, within_bounds = expected > 0, (expected > rays.near) & (expected < rays.far)
        depth = (render.depth - expected * rays.depth_per_distance).abs() * within_bounds
        free, near = sensor_errors(render.sdf, render.samples.distances, expected, min(band, 2 * sdf.cell))
        if rays.sensor_distance is None:
            terms["aligned_depth"] = masked_mean((1 - doubt) * (depth + free + near), known, coverage["prior"])
        else:
            trust = 1 - doubt if sdf.has_start else depth_trust(render.depth, rays, math.inf)
            terms["sensor_depth"] = masked_mean(trust * depth, known, coverage["sensor"])
            terms["free_space"] = masked_mean(trust * free, known, coverage["sensor"])
            terms["near_surface"] = masked_mean(trust * near, known, coverage["sensor"])
    return terms
