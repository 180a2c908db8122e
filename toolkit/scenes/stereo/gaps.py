"""Depth where a sensor gave none. Each kind of fill weighs less than the sensor, so that other views overrule it."""

from dataclasses import replace

import numpy as np

from toolkit.images.threads import in_threads
from toolkit.scenes.filters import blurred
from toolkit.scenes.settings import SceneSettings
from toolkit.scenes.stereo.measuring import adjusted
from toolkit.scenes.stereo.pairs import points_of_depth
from toolkit.scenes.stereo.planes import fill_with_planes
from toolkit.scenes.stereo.pyramid import match_views
from toolkit.scenes.stereo.sharing import Workers
from toolkit.scenes.thumbnails import Thumbnails

_BRIDGE_WEIGHT, _PLANE_WEIGHT, _STEREO_WEIGHT = 0.4, 0.1, 0.15
_DARK = 0.7  # of the picture's median brightness
_LONGEST_BRIDGE, _STEEPEST_BRIDGE = 0.1, 6.0  # in picture sides, and as the depth's relative change over one
_PLANE_TOLERANCE = 0.015  # as a share of the depth
_MIN_GAPS = 0.02  # of the usable pixels, below which stereo is not worth its time
_BENDING_BLUR = 12  # in pixels


def with_gaps_filled(views: Thumbnails, photos: int, settings: SceneSettings, workers: Workers) -> Thumbnails:
    """The first `photos` views have one. Black things get a bridge, regions of one colour a plane, the rest stereo."""
    gaps = np.count_nonzero((views.usable & (views.depth == 0))[:photos]) / max(views.usable[:photos].sum(), 1)
    stereo, most = settings.stereo, max(int(settings.stereo.megapixels * 1e6 / views.depth[0].size), 2)
    chosen = np.unique(np.linspace(0, photos - 1, min(photos, most)).round().astype(int))
    matches = stereo.enabled and stereo.gaps and gaps > _MIN_GAPS and len(chosen) > 1
    matched = _stereo(views.take(chosen), settings, workers) if matches else []
    by_image = dict(zip(chosen.tolist(), matched, strict=False))
    depth, weights = views.depth.copy(), views.weights.copy()

    def fill(image: int) -> None:
        sensor, rgb = views.own(views.depth, image), views.own(views.rgb, image)
        if not sensor.any():
            return
        inverse, brightness = _inverted(sensor), rgb.max(-1)
        fills: list[tuple[np.ndarray, np.ndarray | float]] = []
        if settings.fusion.planes:
            fills.append((_inverted(_bridged(inverse)) * (brightness < _DARK * np.median(brightness)), _BRIDGE_WEIGHT))
        if image in by_image:
            if stereo.planes:
                tolerance = _PLANE_TOLERANCE * np.median(inverse[inverse > 0])
                fills.append((_inverted(fill_with_planes(rgb, inverse, tolerance)), _PLANE_WEIGHT))
            fills.append((_bent_onto(sensor, by_image[image][0]), _STEREO_WEIGHT * by_image[image][1]))
        own = np.s_[image, : sensor.shape[0], : sensor.shape[1]]
        for values, weight in fills:
            taken = (depth[own] == 0) & (values > 0) & views.usable[own]
            depth[own], weights[own] = np.where(taken, values, depth[own]), np.where(taken, weight, weights[own])

    list(in_threads(fill, range(photos), "filling gaps"))
    return replace(views, depth=depth, weights=weights)


def _stereo(views: Thumbnails, settings: SceneSettings, workers: Workers) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each view's z-depth and its confidence, or none. Poses that suit the sensor need not suit the photos."""
    points = points_of_depth(views, views.depth)
    if not (found := adjusted(views, points, settings.priors.adjust_poses, workers)):
        return []
    stereo = settings.stereo
    depths = match_views(replace(views, poses=found[0]), points, stereo.neighbours, workers, stereo.planes)
    if not (depth := depths.z()).any():
        return []
    errors = depths.spread * depth
    typical = np.median(errors[depth > 0][::7])
    confidence = (typical / errors.clip(min=typical)) ** 2
    return [(views.own(depth, image), views.own(confidence, image)) for image in range(len(views))]


def _bent_onto(sensor: np.ndarray, stereo: np.ndarray) -> np.ndarray:
    """Stereo's depth (H, W) times its smoothed ratio to the sensor's, so that it meets that at each gap's rim."""
    ratios = sensor * _inverted(stereo)
    if np.count_nonzero(ratios) < 100:
        return np.zeros_like(stereo)
    usual = np.median(ratios[ratios > 0])
    agreeing = (np.abs(ratios / usual - 1) < 0.1).astype(np.float32)
    sums, counts = (blurred(values, _BENDING_BLUR) for values in (ratios * agreeing, agreeing))
    return stereo * (sums + 1e-3 * usual) / (counts + 1e-3)


def _bridged(inverse: np.ndarray) -> np.ndarray:
    """Inverse depths (H, W) along straight lines across narrow gaps, which is exact on a plane; or else 0."""
    sums, totals = np.zeros((2, *inverse.shape), np.float32)
    for values, own_sums, own_totals in ((inverse, sums, totals), (inverse.T, sums.T, totals.T)):
        places = np.arange(count := values.shape[1])
        before = np.maximum.accumulate(np.where(values > 0, places, 0), 1)
        after = np.minimum.accumulate(np.where(values > 0, places, count - 1)[:, ::-1], 1)[:, ::-1]
        first, last = np.take_along_axis(values, before, 1), np.take_along_axis(values, after, 1)
        pixels = (after - before).clip(min=1).astype(np.float32)
        span = pixels / max(inverse.shape)
        gentle = np.abs(last - first) < _STEEPEST_BRIDGE * span * np.minimum(first, last)  # no step between objects
        weights = (gentle & (span < _LONGEST_BRIDGE)) / pixels**2
        own_sums += weights * (first + (last - first) * (places - before) / pixels)
        own_totals += weights
    return sums * _inverted(totals)


def _inverted(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)
