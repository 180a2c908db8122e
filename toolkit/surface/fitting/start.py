"""What a fit starts from, as chosen for its scene, and what the user should know of that."""

from typing import Any

import torch

from toolkit.common.errors import InputError
from toolkit.surface.cameras.views import Views
from toolkit.surface.fields.hash_grid import HashGrid
from toolkit.surface.fields.sdf import SignedDistanceField
from toolkit.surface.priors.alignment import align_depth_priors
from toolkit.surface.scenes.scene import Scene
from toolkit.surface.settings import GridSettings, SdfSettings


def make_sdf(settings: SdfSettings, grid: GridSettings, scene: Scene) -> tuple[SignedDistanceField, int]:
    """A hollow sphere for a room or a solid one for an object, and how many cameras it had to be moved clear of."""
    indoors = scene.mode == "room"
    automatic = {"radius": scene.initial_radius, "share_grid": not indoors, "hollow": indoors}
    options: dict[str, Any] = automatic | settings.model_dump(exclude_none=True)
    sdf = SignedDistanceField(HashGrid(**dict(grid)), **options)
    return sdf, sdf.clear_space_around(torch.tensor(scene.camera_centres, dtype=torch.float32))


def training_views(
    scene: Scene, device: torch.device, backdrop: float | None, stream: bool | None, rays_per_image: int, align: bool
) -> Views:
    """The training frames as `Views`. With `align`, depth priors are aligned across views unless there is a sensor."""
    views = Views(scene, scene.training_frames, device, backdrop, stream)
    if rays_per_image > views.fewest_pixels:
        raise InputError(f"rays_per_image exceeds an image's pixels. Set it to at most {views.fewest_pixels}.")
    if align and {"prior_depth", "prior_normal"} <= scene.maps and "sensor_depth" not in scene.maps:
        views.depth_fits = align_depth_priors(views)
    return views


def describe_start(scene: Scene, views: Views, grid: HashGrid, buried_cameras: int, compiles: bool) -> str:
    lines = [scene.describe(), f"Grid kernels: {grid.describe_backend()}"]
    if views.depth_fits is not None:
        lines.append(f"The depth priors of {int(views.depth_fits.any(1).sum())} of {len(views)} views were aligned.")
    if views.storage.type != views.device.type:
        lines.append("The pixels stream from the host's memory, so each step waits for the device.")
    if compiles:
        lines.append("Compiling can take minutes: in the first step, and again when the guidance starts.")
    if buried_cameras:
        lines.append(f"{buried_cameras} cameras would start in solid space, so the first surface is moved.")
    return "\n".join(lines)
