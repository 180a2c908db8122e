"""All that is worked out from a scene's depth before training: corrections, stereo, the fusion, and thin parts."""

from dataclasses import replace

from toolkit.scenes.frames import evenly_spaced
from toolkit.scenes.fusion.carving import within_masks
from toolkit.scenes.fusion.ray_casting import fused_depths
from toolkit.scenes.fusion.thin_parts import find_thin_parts
from toolkit.scenes.fusion.tsdf import DepthMaps, Lattice
from toolkit.scenes.fusion.volume import build_volume, with_thin_parts
from toolkit.scenes.poses import carried_over, poses_of, with_poses
from toolkit.scenes.priors.corrected_scene import with_corrected_priors, with_scaled_sensor
from toolkit.scenes.priors.correction import correct_priors
from toolkit.scenes.priors.registration import register_sensor
from toolkit.scenes.resolution import stereo_cell
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import SceneSettings
from toolkit.scenes.stereo.gaps import with_gaps_filled
from toolkit.scenes.stereo.measuring import NORMAL_BLUR, measure_depth, with_measured_depth
from toolkit.scenes.stereo.sharing import Workers
from toolkit.scenes.thumbnails import LONGEST_SIDE, Thumbnails

_SENSOR_NOISE = 0.007  # as a share of the depth
_MAX_SENSOR_FRAMES = 600  # with a photo, and as many without
_UNCORRECTED = (
    "warning: the depth priors could not be made to agree, so they are not fused. The photos may overlap too "
    "little or lack texture, or the priors or the poses may be wrong. The inspect verb shows them."
)
_UNMATCHED = (
    "warning: stereo finds too little that the photos agree on, so the SDF starts from a sphere. They may overlap too "
    "little or lack texture, or the poses may be wrong. The inspect verb shows them."
)
_UNFUSED = (
    "warning: the depth gives no surface within the box in cells of {}, so the SDF starts from a sphere. "
    "data.fusion.cell_size is in the input's units."
)


def fuse_scene(scene: Scene, settings: SceneSettings, workers: Workers | None = None) -> Scene:
    """With its training frames' depth and poses put right, and its start. `workers` share the stereo."""
    frames, given, fitted, blur = scene.training_frames, poses_of(scene.training_frames), scene, None
    if "sensor_depth" in scene.maps:
        if not scene.cell:
            return scene
        frames = list(evenly_spaced(frames, _MAX_SENSOR_FRAMES))
        without_photo = evenly_spaced(scene.depth_frames, _MAX_SENSOR_FRAMES) if scene.depth_frames else ()
        print(f"Fusing the depth of {len(frames) + len(without_photo)} frames", flush=True)
        views, noise = Thumbnails.of([*frames, *without_photo], sensor=True), _SENSOR_NOISE
        if settings.priors.adjust_poses and (registration := register_sensor(views, len(frames))):
            views = registration.applied(views)
            poses = views.poses[: len(frames)]
            poses = carried_over(poses_of(frames), poses, given) if len(frames) < len(given) else poses
            fitted = with_scaled_sensor(with_poses(scene, poses), registration.depth_factor)
            fitted = _noted(fitted, registration.describe())
        views = with_gaps_filled(views, len(frames), settings, workers or Workers())
    else:
        correction = measured = None
        if corrects := "prior_depth" in scene.maps and settings.priors.correct:
            print(f"Correcting the depth priors of {len(frames)} frames", flush=True)
            priors, points = Thumbnails.of(frames, sensor=False), scene.points and scene.points.positions
            correction = correct_priors(priors, points, settings.priors.adjust_poses and scene.cell is not None)
            fitted = _noted(scene, correction.describe() if correction else _UNCORRECTED)
        if matches := settings.uses_stereo(scene.maps) and scene.cell is not None:
            print(f"Finding the depth of {len(frames)} photos by stereo", flush=True)
            measured = measure_depth(scene, settings, correction, workers or Workers())
        if measured:
            views, noise, blur = measured.views, measured.noise, NORMAL_BLUR
            fitted = _noted(with_measured_depth(fitted, views), *measured.notes)
            if scene.cell and scene.cell_is_guess:  # rough stereo must not cost priors their detail
                finest = stereo_cell(scene, views, measured.stereo_noise, settings.fusion)
                fitted = replace(fitted, cell=min(finest, scene.cell) if correction else finest)
        elif correction:
            views, noise = correction.applied(priors), correction.noise
            fitted = with_corrected_priors(with_poses(fitted, correction.poses), correction)
        else:
            return _noted(fitted, _UNMATCHED) if matches and not corrects else fitted
    if (cell := fitted.cell) is None:
        return fitted

    maps = DepthMaps(views, Lattice.over(scene.box, cell), noise, blur)
    volume = build_volume(maps, settings.fusion.planes, scene.up)
    del maps  # they are large
    if volume is None:
        return _noted(scene, _UNFUSED.format(scene.in_units(cell)))
    if "object_mask" in scene.maps and "sensor_depth" not in scene.maps:
        volume = within_masks(volume, fitted.training_frames)
    note = f"The SDF starts from the fused depth of {len(views)} views, in cells of {scene.in_units(cell)}."
    fitted = _noted(fitted, note)
    if settings.fusion.thin_parts:
        photos = views.take(slice(len(frames))).shrunk(LONGEST_SIDE)
        points = find_thin_parts(replace(photos, depth=fused_depths(volume, photos)), cell, noise, volume)
        if len(points := points[((points > scene.box[0]) & (points < scene.box[1])).all(1)]):
            volume = with_thin_parts(volume, points)
            fitted = _noted(fitted, f"The photos add {len(points)} cells of thin parts that the depth lacks.")
    return replace(fitted, start=volume)


def _noted(scene: Scene, *notes: str) -> Scene:
    return replace(scene, notes=(*scene.notes, *notes))
