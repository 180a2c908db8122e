"""The side of the cells in which a scene's depth is fused. Lengths are in the cube's units."""

from collections.abc import Sequence

import numpy as np

from toolkit.common.errors import InputError
from toolkit.scenes.checking.depth_samples import DepthSample
from toolkit.scenes.layout import without_margin
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import FusionSettings, SceneSettings
from toolkit.scenes.thumbnails import Thumbnails, at

# Phones' and networks' depth holds no detail below about half a degree, whatever its pixel count.
_CELLS_PER_DISTANCE = 128
_STEREO_CELL = 1.5  # in pixels, or in standard deviations of the depth
_EMPTY_CELLS_PER_CELL = 512  # of the box, per cell of surface: empty space is stored in blocks of 8³
MAX_CELLS = 20_000_000


def choose_cell(scene: Scene, samples: Sequence[DepthSample], scale: float, settings: SceneSettings) -> float | None:
    """As fine as the depth can support and `max_cells` allows. None if there is nothing to fuse.

    The `samples` are in the poses' units, of which `scale` make one of the cube's.
    """
    has_depth = scene.maps & {"sensor_depth", "prior_depth"} or settings.uses_stereo(scene.maps)
    if not (settings.fusion.enabled and has_depth):
        return None
    if samples:
        distance = float(np.median(np.concatenate([sample.measurements() for sample in samples]))) / scale
        area = _area(np.concatenate([sample.points() for sample in samples]) / scale, distance / 16)
    else:
        distance, area = _guessed(scene)
    focal_length = np.median([frame.intrinsics[0, 0] for frame in scene.frames])
    return _within_budget(scene, distance / min(_CELLS_PER_DISTANCE, focal_length), area, settings.fusion)


def stereo_cell(scene: Scene, views: Thumbnails, noise: float, settings: FusionSettings) -> float:
    """The same for the depth that stereo found within the box, with `noise` as a share of it."""
    images, pixels = views.lattice(100)
    depths = at(views.depth, images, pixels)
    points = views.centres[images] + depths[:, None] * views.directions(images, pixels)
    counted = (np.abs(points) < scene.box[1]).all(1) & (at(views.weights, images, pixels) > 0.1)
    distance = float(np.median(depths[counted] if counted.any() else depths))
    focal_length = np.median(views.intrinsics[:, 0, 0])
    finest = distance * _STEREO_CELL * max(1 / focal_length, noise)
    return _within_budget(scene, finest, _area(points[counted], distance / 32), settings)


def _within_budget(scene: Scene, finest: float, area: float, settings: FusionSettings) -> float:
    def fitting(cells: int) -> float:
        return max(np.sqrt(area / cells), np.cbrt(np.ptp(scene.box, axis=0).prod() / _EMPTY_CELLS_PER_CELL / cells))

    if settings.cell_size is not None:
        if settings.cell_size < (smallest := fitting(MAX_CELLS)) * scene.scale:
            raise InputError(
                f"data.fusion.cell_size={settings.cell_size} would give this scene over {MAX_CELLS:,} cells of "
                f"surface. Set it to {scene.in_units(1.1 * smallest)} or more."
            )
        return settings.cell_size / scene.scale
    # Stored distances depend on the cell, so it is rounded beyond the digits that differ between machines.
    return float(f"{min(max(finest, fitting(settings.max_cells)), 0.05) * scene.scale:.2g}") / scene.scale


def _area(points: np.ndarray, side: float) -> float:
    """Of the surface that points (N, 3) lie on, by the voxels of this side that hold some."""
    counts = np.unique(np.floor(points / side) @ [1, 2.0**17, 2.0**34], return_counts=True)[1]
    # A slanted, noisy surface passes through about two voxels for each voxel face of its area.
    return float((counts > 1).sum() * side**2 / 2)


def _guessed(scene: Scene) -> tuple[float, float]:
    """The typical viewing distance and the surface's area, from the box."""
    sides = np.ptp(without_margin(scene.box), axis=0).clip(min=0)
    centres = scene.camera_centres
    if scene.points is not None:
        offsets = scene.points.positions[:: len(scene.points.positions) // 500 + 1, None] - centres
        distance = np.median(np.quantile(np.linalg.norm(offsets, axis=-1), 0.25, axis=0))
    else:
        distance = np.sort(sides)[1] / 2 if scene.mode == "room" else np.median(np.linalg.norm(centres, axis=1))
    return float(distance), float(sides @ np.roll(sides, 1))
