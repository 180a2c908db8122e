"""A scene's depth from its photos: poses that are good to a pixel, the matching, and what a network's depth adds."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from toolkit.scenes.depth_maps import normals_from_depth
from toolkit.scenes.frames import Frame, Maps, resize_map
from toolkit.scenes.poses import with_poses
from toolkit.scenes.priors import matching
from toolkit.scenes.priors.bundle_adjustment import Anchors, triangulate
from toolkit.scenes.priors.correction import SEARCH_RADII, Correction, is_worth_moving
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import SceneSettings
from toolkit.scenes.stereo.pairs import points_in_view, points_of_depth
from toolkit.scenes.stereo.pyramid import Depths, enlarged, interpolated, match_views
from toolkit.scenes.stereo.sharing import Workers
from toolkit.scenes.stereo.triangulation import triangulate_points
from toolkit.scenes.stereo.trust import is_trustworthy
from toolkit.scenes.thumbnails import LONGEST_SIDE, Thumbnails, at, overlapping_views, padded

NORMAL_BLUR = 1.5  # in stereo's pixels
_ROUGH_SIDE, _ROUGH_NEIGHBOURS = 128, 4
_MIN_SHARE = 0.1  # of the usable pixels, below which a sphere is the better start
_PIXEL_ERROR = 0.75  # the standard deviation of a match in pixels, with that of the poses
_SURE = 0.005  # stereo with a smaller error overrules any prior
_STEREO_WEIGHT = 2.0  # beside priors, whose agreement with each other hides the errors that they share


class Measurement(NamedTuple):
    views: Thumbnails  # with the depth, its confidence and the poses that they go with
    noise: float  # a typical pixel's standard deviation, as a share of its depth
    stereo_noise: float  # the same before priors were joined, which are smooth and add no detail
    notes: tuple[str, ...]


def measure_depth(
    scene: Scene, settings: SceneSettings, correction: Correction | None, workers: Workers
) -> Measurement | None:
    """Of the training frames. None if the photos match too little. A `correction` of the priors gives the poses."""
    frames = scene.training_frames
    notes: list[str] = []
    if len(frames) < 2:
        return None
    sizes = np.array([frame.size for frame in frames])
    side = 1000 * np.sqrt(settings.stereo.megapixels / (sizes.min(1) / sizes.max(1)).sum())
    views = Thumbnails.of(frames, False, max(side, LONGEST_SIDE))
    if correction:
        priors = correction.applied(views.shrunk(LONGEST_SIDE))
        views, points = replace(views, poses=priors.poses), points_of_depth(priors, priors.depth)
    elif sparse := scene.points or triangulate_points(frames):
        small, points = views.shrunk(LONGEST_SIDE), points_in_view(views, sparse.positions)
        if not (found := adjusted(small, points, settings.priors.adjust_poses, workers)):
            return None
        poses, points, notes = found
        views = replace(views, poses=poses)
    else:
        return None
    depths = match_views(views, points, settings.stereo.neighbours, workers, settings.stereo.planes and not correction)
    if (share := np.count_nonzero(depths.inverse) / max(views.usable.sum(), 1)) < _MIN_SHARE:
        return None
    height, width = views.sizes[0]
    notes.append(f"Stereo at {width}x{height} gives {share:.0%} of the pixels a depth.")
    depth = depths.z()
    errors = _PIXEL_ERROR * depths.spread * depth  # as shares of the depth
    noise = stereo_noise = float(np.median(errors[depth > 0][::7]))
    if correction:
        depth, errors = _joined(views, depth, errors, correction)
        noise = float(np.median(errors[depth > 0][::7]))
    confidence = (depth > 0) * (noise / errors.clip(min=noise)) ** 2
    return Measurement(replace(views, depth=depth, weights=confidence), noise, stereo_noise, tuple(notes))


def with_measured_depth(scene: Scene, views: Thumbnails) -> Scene:
    """The training frames carry it as a depth prior that needs no scale, and its normals if they have none."""

    def load(image: int, frame: Frame) -> Maps:
        maps, depth = frame.load(), views.own(views.depth, image)
        confidence = resize_map(views.own(views.weights, image), frame.size, True)
        if "prior_normal" not in scene.maps:
            normals, smooth = normals_from_depth(depth, views.intrinsics[image], NORMAL_BLUR)
            maps = maps._replace(prior_normal=resize_map(normals * smooth[..., None], frame.size, True))
        depth = enlarged(depth, frame.size, 0.01 * float(np.median(depth[::8, ::8])))
        return maps._replace(prior_depth=depth, prior_mask=depth > 0, depth_confidence=confidence)

    scene = with_poses(scene, views.poses)
    frames = [replace(frame, load=partial(load, image, frame)) for image, frame in enumerate(scene.training_frames)]
    return replace(scene, training_frames=frames, priors_corrected=True, points=None)  # points would pockmark it


def adjusted(
    views: Thumbnails, points: list[np.ndarray], adjust: bool, workers: Workers
) -> tuple[np.ndarray, list[np.ndarray], list[str]] | None:
    """The poses, each view's own points, and notes; or None if stereo does not suit these photos.

    Small pictures forgive poor poses, and their depth guides the matching of corners.
    """
    given, grey = views.poses, matching.grey_images(views, 0.7)
    errors: list[float] = []
    corners = matching.find_corners(replace(views, weights=views.usable), grey, 300)
    for radius in SEARCH_RADII:
        rough = views.shrunk(_ROUGH_SIDE)
        depths = match_views(rough, points, _ROUGH_NEIGHBOURS, workers)
        points = points_of_depth(rough, depths.z() * (depths.spread < depths.inverse / 2))
        if not adjust:
            break
        whole = padded([interpolated(rough.own(depths.inverse, image)) for image in range(len(views))])
        depth = Depths(rough.resize(whole, views.sizes, False), whole).z()
        views = replace(views, depth=depth, weights=depth > 0)
        matches = matching.match_corners(views, grey, corners, overlapping_views(views, 8), radius)
        if len(matches.corners) < 10 * len(views):
            break
        depths_at = at(depth, *corners).astype(float)
        errors = errors or [triangulate(views, corners, depths_at, matches).error]
        if not is_worth_moving(errors[0], 0):
            break
        if not is_worth_moving(errors[0], (found := triangulate(views, corners, depths_at, matches, given)).error):
            break
        views, errors = replace(views, poses=found.poses), [errors[0], found.error]
    if not is_trustworthy(rough, depths.inverse > 0):
        return None
    note = "Adjusting the poses took the corners' error from {:.2f} to {:.2f} pixels."
    return views.poses, points, [note.format(*errors)] if len(errors) > 1 else []


def _joined(
    views: Thumbnails, depth: np.ndarray, errors: np.ndarray, correction: Correction
) -> tuple[np.ndarray, np.ndarray]:
    """Depths and their errors (I, H, W). The priors are bent onto stereo's depth, and each counts by its variance."""
    priors = views.shrunk(LONGEST_SIDE)
    surer = (depth > 0) & (errors < correction.noise)  # the others would bend the priors to stereo's mistakes
    images, pixels = replace(views, weights=surer * views.weights).lattice(40)
    places = pixels * priors.sizes[images, ::-1] / views.sizes[images, ::-1]
    anchors = Anchors(images, places, at(depth, images, pixels).astype(float), at(errors, images, pixels))
    correction = correction.anchored(priors, anchors)
    prior = correction.warps.applied(views).depth
    trust = priors.resize(correction.applied(priors).weights, views.sizes, False) * (prior > 0) / correction.noise**2
    weights = _STEREO_WEIGHT * (depth > 0) / errors.clip(min=1e-6) ** 2
    weights *= (errors < max(2 * correction.noise, _SURE)) | (trust == 0)  # its rough pixels hold gross mistakes too
    # Where the two show different surfaces, one is taken alone. A network may err alike in all views.
    apart = (np.abs(depth - prior) > 3 * np.hypot(errors, correction.noise) * prior) & (trust * weights > 0)
    wins = (weights >= trust) | (errors < _SURE)
    weights, trust = weights * (wins | ~apart), trust * ~(wins & apart)
    total = (weights + trust).clip(min=1e-6).astype(np.float32)
    return (weights * depth + trust * prior).astype(np.float32) / total, total**-0.5
