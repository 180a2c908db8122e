"""What a fit starts from, as chosen for its scene, and what the user should know of that."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from toolkit.common.errors import InputError
from toolkit.scenes.fusion.tsdf import Lattice
from toolkit.scenes.scene import Scene
from toolkit.surface.cameras.views import Views
from toolkit.surface.fields.fused_start import FusedField
from toolkit.surface.fields.hash_grid import HashGrid
from toolkit.surface.fields.sdf import SignedDistanceField
from toolkit.surface.fitting.alignment import align_depth_priors
from toolkit.surface.settings import GridSettings, SdfSettings


def make_sdf(settings: SdfSettings, grid: GridSettings, scene: Scene) -> tuple[SignedDistanceField, int]:
    """A hollow sphere for a room or a solid one for an object, and how many cameras it had to be moved clear of.

    A prepared scene's fused start replaces the sphere, and the grid then follows its cells.
    """
    indoors = scene.mode == "room"
    automatic = {"radius": scene.initial_radius, "share_grid": not indoors, "hollow": indoors}
    options: dict[str, Any] = automatic | settings.model_dump(exclude_none=True)
    if scene.cell is None:
        sdf = SignedDistanceField(HashGrid(**dict(grid)), **options)
    else:
        finer: dict[str, Any] = {"finest": int(np.clip(round(2 / scene.cell), grid.finest, 2**16))}
        sdf = FusedField(Lattice.over(scene.box, scene.cell), HashGrid(**dict(grid) | finer), **options)
    buried = sdf.clear_space_around(torch.tensor(scene.camera_centres, dtype=torch.float32))
    if scene.start and isinstance(sdf, FusedField):
        sdf.start_from(scene.start, np.stack([frame.camera_to_world for frame in scene.training_frames]))
    return sdf, 0 if scene.start else buried


def training_views(
    scene: Scene, device: torch.device, backdrop: float | None, stream: bool | None, rays_per_image: int, align: bool
) -> Views:
    """The training frames as `Views`. With `align`, depth priors are aligned across views unless there is a sensor."""
    if scene.priors_corrected:  # the training frames alone have gained these
        scene = replace(scene, maps=scene.maps | {"prior_depth", "prior_mask", "depth_confidence", "prior_normal"})
    views = Views(scene, scene.training_frames, device, backdrop, stream)
    if rays_per_image > views.fewest_pixels:
        raise InputError(f"rays_per_image exceeds an image's pixels. Set it to at most {views.fewest_pixels}.")
    if align and scene.priors_corrected:
        views.depth_fits = torch.tensor([0.0, 1.0], device=device).repeat(len(views), 1)
    elif align and {"prior_depth", "prior_normal"} <= scene.maps and "sensor_depth" not in scene.maps:
        views.depth_fits = align_depth_priors(views)
    return views


def describe_start(scene: Scene, views: Views, sdf: SignedDistanceField, buried_cameras: int, compiles: bool) -> str:
    """What the log says before the first step."""
    lines = [scene.describe(), f"Grid kernels: {sdf.grid.describe_backend()}"]
    if views.device.type == "cpu" and not sdf.tiled:
        lines.append("An SDF network of this shape has no kernel, so it runs as plain PyTorch (docs/speed.md).")
    if views.depth_fits is not None and not scene.priors_corrected:
        lines.append(f"The depth priors of {int(views.depth_fits.any(1).sum())} of {len(views)} views were aligned.")
    if views.storage.type != views.device.type:
        lines.append("The pixels stream from the host's memory, so each step waits for the device.")
    if compiles:
        lines.append("Compiling can take minutes: in the first step, and again when the guidance starts.")
    if buried_cameras:
        lines.append(f"{buried_cameras} cameras would start in solid space, so the first surface is moved.")
    return "\n".join(lines)
