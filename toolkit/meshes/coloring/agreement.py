"""Making photos agree on a surface: in exposure and white balance, and in where they show each point.

As in Zhou and Koltun's colour map optimisation (2014), each photo's smooth warp is fitted in turn to the mean of all.
That takes up errors of the pose, the lens, the shutter and the mesh alike. P photos and N points, M of them in a photo.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from toolkit.common.progress_bars import if_slow
from toolkit.images.threads import in_threads, read_ahead
from toolkit.meshes.coloring.photos import Photo
from toolkit.meshes.painting import WHITE, look_up, observe
from toolkit.scenes.filters import blurred

_BLURS = (0.012, 0.008, 0.005, 0.003, 0.002)  # of each round, as shares of a photo's longer side
_STEPS_PER_BLUR = 2
_SIGHTINGS = 6000  # points in a photo: about 50 for each cell of its corrections
_DARK = 8.0  # added to levels of 255 before a logarithm, below which noise would decide
_GAIN_STIFFNESS, _WARP_STIFFNESS, _WARP_PRIOR = 0.5, 0.4, 0.02  # against the data of an average cell
# Pulls towards no gain. Without them, small errors add up along a chain of photos, and tint a room's far end.
_EXPOSURE_PRIOR, _TINT_PRIOR = 0.01, 0.2
_MAX_GAIN = np.log(4)


class _Sightings(NamedTuple):
    points: np.ndarray  # (M,) indices
    positions: np.ndarray  # (M, 2) u and v
    weights: np.ndarray  # (M,)
    cells: np.ndarray  # (M,) of the photo's corrections


def make_agree(photos: Sequence[Photo], points: np.ndarray, normals: np.ndarray, tolerance: float, align: bool) -> None:
    """Set the photos' gains and sharpness, and with `align` their shifts, by the colours of these surface points."""
    # Where many photos see each point, a part of the points is enough.
    few = points[::20].copy(), normals[::20].copy()
    usual = 20 * np.median([np.count_nonzero(observe(*few, photo.sight, tolerance)[:, 2]) for photo in photos[::4]])
    stride = max(round(usual / (_SIGHTINGS if align else _SIGHTINGS / 2)), 1)
    points, normals = points[::stride].copy(), normals[::stride].copy()
    found = in_threads(lambda photo: _sightings(photo, points, normals, tolerance), photos, "comparing photos")
    pairs = [(photo, seen) for photo, seen in zip(photos, found, strict=True) if len(seen.points) >= 20]
    if len(pairs) < 2:
        return
    photos, sightings = zip(*pairs, strict=True)
    _even_exposures(photos, sightings, len(points))
    for blur in if_slow(_BLURS if align else (), "aligning photos"):
        slopes = list(read_ahead(functools.partial(_grey_and_slopes, blur=blur), photos))
        for _ in range(_STEPS_PER_BLUR):
            _align(photos, sightings, slopes, len(points))
        if blur == _BLURS[1]:
            _level(photos, sightings, len(points))
    for stage in if_slow((_level, _level, _rate_sharpness), "evening photos"):
        stage(photos, sightings, len(points))


def _sightings(photo: Photo, points: np.ndarray, normals: np.ndarray, tolerance: float) -> _Sightings:
    found = observe(points, normals, photo.sight, tolerance)
    indices = np.flatnonzero(found[:, 2])
    positions = np.ascontiguousarray(found[indices, :2])
    weights = np.sqrt(found[indices, 2]) * look_up(photo.usability, positions)[:, 0] / 255
    indices, positions, weights = (values[weights > 0] for values in (indices, positions, weights))
    height, width = photo.shifts.shape[:2]
    columns, rows = (positions * [width, height]).astype(np.int32).clip(max=[width - 1, height - 1]).T
    return _Sightings(indices, positions, weights, rows * width + columns)


def _shown(image: np.ndarray, photo: Photo, seen: _Sightings) -> np.ndarray:
    return look_up(image, seen.positions + look_up(photo.shifts, seen.positions))


def _means(values: Sequence[np.ndarray], sightings: Sequence[_Sightings], count: int) -> np.ndarray:
    """(N, C) from each photo's (M, C)."""
    points, weights = (np.concatenate([seen[part] for seen in sightings]) for part in (0, 2))
    sums = [np.bincount(points, weights * channel, count) for channel in np.concatenate(values).T]
    return (np.column_stack(sums) / np.bincount(points, weights, count).clip(min=1e-20)[:, None]).astype(np.float32)


def _log_colors(photo: Photo, seen: _Sightings) -> np.ndarray:
    """(M, 3): the logarithm of the light, before the camera's shoulder and after the photo's gains."""
    levels = _shown(photo.rgb, photo, seen)
    shoulder = np.log1p(-np.square(np.square(levels / np.float32(WHITE)))) / 4
    return np.log(levels + _DARK) - shoulder + look_up(photo.log_gains, seen.positions)


def _trust(gaps: np.ndarray) -> np.ndarray:
    """Cauchy's weights for differences (M, 3) of log colours."""
    return 1 / (1 + np.einsum("mc,mc->m", gaps, gaps) / (3 * 0.12**2))


def _unclipped(photo: Photo, seen: _Sightings) -> np.ndarray:
    """A blown-out pixel says nothing of the exposure."""
    red, green, blue = _shown(photo.rgb, photo, seen).T
    return np.where(np.maximum(np.maximum(red, green), blue) < 250, 1, 0.01)


def _even_exposures(photos: Sequence[Photo], sightings: Sequence[_Sightings], count: int) -> None:
    """One gain per photo and channel, by least squares on logarithms. Their mean is 1, so the average look stays."""
    few = [_Sightings(*(values[seen.points % 5 == 0] for values in seen)) for seen in sightings]
    few = [
        seen._replace(weights=seen.weights * _unclipped(photo, seen)) for photo, seen in zip(photos, few, strict=True)
    ]
    owners = np.repeat(np.arange(len(few)), [len(seen.points) for seen in few])
    points, given = (np.concatenate([seen[part] for seen in few]) for part in (0, 2))
    logs, trust = np.concatenate(list(map(_log_colors, photos, few))), np.ones(len(owners))
    for _ in range(3):
        weights = given * trust
        shares = weights / np.bincount(points, weights, count)[points]
        by_photo = sparse.csr_array((weights, (owners, points)), (len(photos), count))
        mean_of = sparse.csr_array((shares, (points, np.arange(len(points)))), (count, len(points)))
        # Σ w (log c + g − the point's mean of that)², with the means eliminated.
        overlaps = (by_photo @ sparse.csr_array((shares, (points, owners)), (count, len(photos)))).toarray()
        laplacian = np.diag(overlaps.sum(1)) - overlaps
        pulls = [np.bincount(owners, weights * gap, len(photos)) for gap in ((mean_of @ logs)[points] - logs).T]
        exposure, prior = np.mean(pulls, 0), (overlaps.sum(1).mean() + 1e-9) * np.eye(len(photos))
        gains = np.linalg.solve(laplacian + _EXPOSURE_PRIOR * prior, exposure)[:, None]
        gains = gains + np.linalg.solve(laplacian + _TINT_PRIOR * prior, (pulls - exposure).T)
        gains = gains.clip(-_MAX_GAIN, _MAX_GAIN)
        evened = logs + gains[owners]
        trust = _trust(evened - (mean_of @ evened)[points])
    for photo, gain in zip(photos, gains, strict=True):
        photo.log_gains[:] = gain


def _level(photos: Sequence[Photo], sightings: Sequence[_Sightings], count: int) -> None:
    """Smooth gains across each photo, for vignetting and sheen. Then no step shows where one photo gives way."""
    pairs = list(zip(photos, sightings, strict=True))
    logs = list(read_ahead(lambda pair: _log_colors(*pair), pairs))
    means = _means(logs, sightings, count)
    # Outliers must count as little in the means as in the gains, or a dark one would darken all photos.
    trusts = [_trust(means[seen.points] - own) for seen, own in zip(sightings, logs, strict=True)]
    means = _means(logs, [seen._replace(weights=trust) for seen, trust in zip(sightings, trusts, strict=True)], count)

    def step(index: int) -> None:
        (photo, seen), own, trust = pairs[index], logs[index], trusts[index]
        gaps, cells = means[seen.points] - own, photo.log_gains[..., 0].size
        totals = np.bincount(seen.cells, trust, cells)
        pulls = np.column_stack([np.bincount(seen.cells, trust * gap, cells) for gap in gaps.T])
        stiffness = _GAIN_STIFFNESS * totals.mean() * _membrane(*photo.log_gains.shape[:2])
        pulls -= stiffness @ photo.log_gains.reshape(cells, 3)
        photo.log_gains += np.linalg.solve(np.diag(totals) + stiffness, pulls).reshape(photo.log_gains.shape)

    list(read_ahead(step, range(len(photos))))


def _grey_and_slopes(photo: Photo, blur: float) -> np.ndarray:
    """(H, W, 3): the blurred grey level, and its change along u and v. A stronger blur takes fewer pixels."""
    grey = photo.rgb @ np.full(3, 1 / 3, np.float32)
    pixels = blur * max(grey.shape)
    if pixels > 1.8 and not (grey.shape[0] % 2 or grey.shape[1] % 2):
        grey, pixels = (grey[::2, ::2] + grey[1::2, ::2] + grey[::2, 1::2] + grey[1::2, 1::2]) / 4, pixels / 2
    grey = blurred(grey, max(pixels, 0.6), truncate=2.5)
    along_v, along_u = np.gradient(grey, 1 / grey.shape[0], 1 / grey.shape[1])
    return np.stack([grey, along_u, along_v], -1).astype(np.float32)


def _align(photos: Sequence[Photo], sightings: Sequence[_Sightings], slopes: Sequence[np.ndarray], count: int) -> None:
    """One Gauss-Newton step of each photo's shifts."""

    def shown(index: int) -> np.ndarray:
        photo, seen = photos[index], sightings[index]
        gains = look_up(np.exp(photo.log_gains.mean(-1, keepdims=True)), seen.positions)
        return _shown(slopes[index], photo, seen) * gains

    values = list(read_ahead(shown, range(len(photos))))
    means = _means([each[:, :1] for each in values], sightings, count)[:, 0]

    def step(index: int) -> None:
        photo, seen, (grey, along_u, along_v) = photos[index], sightings[index], values[index].T
        gaps, cells = means[seen.points] - grey, photo.shifts[..., 0].size
        trust = 1 / (1 + np.square(gaps / 20))
        products = along_u * along_u, along_u * along_v, along_v * along_v, along_u * gaps, along_v * gaps
        uu, uv, vv, *pulls = (np.bincount(seen.cells, trust * product, cells) for product in products)
        # Without the constant, a photo of a bare wall would follow its noise.
        data = (uu + vv).mean() / 2 + 150**2 * len(gaps) / cells
        springs = _membrane(*photo.shifts.shape[:2]) + _WARP_PRIOR * np.eye(cells)
        stiffness = _WARP_STIFFNESS * data * np.kron(np.eye(2), springs)
        system = np.block([[np.diag(uu), np.diag(uv)], [np.diag(uv), np.diag(vv)]]) + stiffness
        shifts = np.moveaxis(photo.shifts, -1, 0)
        shifts += np.linalg.solve(system, np.concatenate(pulls) - stiffness @ shifts.ravel()).reshape(shifts.shape)

    list(read_ahead(step, range(len(photos))))


def _rate_sharpness(photos: Sequence[Photo], sightings: Sequence[_Sightings], count: int) -> None:
    def slopes(pair: tuple[Photo, _Sightings]) -> np.ndarray:
        photo, seen = pair
        _, along_u, along_v = _shown(_grey_and_slopes(photo, 0), photo, seen).T
        height, width = photo.rgb.shape[:2]
        return (np.square(along_u / width) + np.square(along_v / height))[:, None] * np.exp(2 * photo.log_gains.mean())

    energies = list(read_ahead(slopes, zip(photos, sightings, strict=True)))
    means = _means(energies, sightings, count)
    for photo, seen, own in zip(photos, sightings, energies, strict=True):
        photo.sharpness = float(np.clip((own.mean() + 1) / (means[seen.points].mean() + 1), 0.25, 2))


@functools.cache
def _membrane(height: int, width: int) -> np.ndarray:
    """The matrix of Σ (a − b)² over a grid's neighbouring cells."""
    rows, columns = (np.diff(np.eye(side), axis=0) for side in (height, width))
    return np.kron(rows.T @ rows, np.eye(width)) + np.kron(np.eye(height), columns.T @ columns)
