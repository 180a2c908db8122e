"""All views' depth, from coarse to fine. Each level keeps what other views confirm, and guesses the rest for the next.

Depths are inverse, and 0 where unknown. I images.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from toolkit.images.threads import in_threads
from toolkit.scenes.filters import LUMA, blurred
from toolkit.scenes.frames import resize_map
from toolkit.scenes.stereo.agreement import agreeing_views
from toolkit.scenes.stereo.costs import packed
from toolkit.scenes.stereo.pairs import Pairs, choose_neighbours, pair_up
from toolkit.scenes.stereo.planes import fill_with_planes
from toolkit.scenes.stereo.searching import Search
from toolkit.scenes.stereo.sharing import Workers
from toolkit.scenes.thumbnails import Thumbnails, padded

_SWEPT_SIDE, _PLANE_SIDE = 400, 320  # the longest sides at which planes are swept, and fitted
# In degrees. Near views are alike, which finds the surface; far ones then place it exactly.
_FIRST_ANGLE, _LATER_ANGLE = 7, 14
_WITNESSES = 6  # further views that may confirm a depth, beyond those that are matched
_BARE, _FAINT = 2.0, 4.0  # the variances of grey levels below which a match says nothing, and holds no plane
_PLANE_TOLERANCE, _PLANE_SPREAD = 0.7, 1.5  # in pixels of parallax


class Depths(NamedTuple):
    """(I, H, W), or one view's (H, W)."""

    inverse: np.ndarray
    spread: np.ndarray  # its uncertainty: a pixel of parallax, if two views confirm it

    def z(self) -> np.ndarray:
        return np.divide(1, self.inverse, out=np.zeros_like(self.inverse), where=self.inverse > 0)


class _Level(NamedTuple):
    views: Thumbnails
    grey: np.ndarray  # (I, H, W)
    pairs: Pairs
    found: np.ndarray  # (I, H, W) each pixel's best depth
    matched: np.ndarray  # the same, but 0 where the other views show something else
    coarser: Sequence[Depths]  # what the level before knew of each view


def match_views(
    views: Thumbnails, points: Sequence[np.ndarray], count: int, workers: Workers, planes: bool = False
) -> Depths:
    """Match each view with `count` others. `points` are some (N, 3) of each view's surfaces."""
    sides = [float(views.sizes.max())]
    while sides[0] > (_SWEPT_SIDE if sides[1:] else _SWEPT_SIDE / 2):
        sides.insert(0, sides[0] / 2)
    known: Sequence[Depths] = ()
    guesses: Sequence[np.ndarray] = ()
    for index, side in enumerate(sides):
        shrunk, last = views.shrunk(side), index == len(sides) - 1
        if index < 2:
            neighbours = choose_neighbours(views, points, count + _WITNESSES, _LATER_ANGLE if index else _FIRST_ANGLE)
        pairs = pair_up(shrunk, neighbours, points)
        grey = np.where(shrunk.usable, shrunk.rgb @ LUMA, np.float32(128))
        starts = [resize_map(guess, tuple(size), False) for guess, size in zip(guesses, shrunk.sizes, strict=False)]
        partners = neighbours[:, :count], pairs.transfers[:, :count], pairs.steps, pairs.nearest
        search = Search(*partners, shrunk.sizes, grey, packed(grey), padded(starts) if starts else np.zeros(0))
        found = padded(workers.map(search, f"matching at {side:.0f} pixels"))
        level = _Level(shrunk, grey, pairs, np.abs(found), found.clip(min=0) * shrunk.usable, known)
        settle = partial(_settle, level, planes and (last or index == 0), last)
        known, guesses = zip(*in_threads(settle, range(len(views)), "checking depth"), strict=True)
    return Depths(*(padded(maps) * views.usable for maps in zip(*known, strict=True)))


def _settle(level: _Level, with_planes: bool, last: bool, image: int) -> tuple[Depths, np.ndarray]:
    """What is known of a view after this level, and a whole map for the next to start from."""
    views, pairs = level.views, level.pairs
    depth, grey, step = views.own(level.found, image), views.own(level.grey, image), pairs.steps[image]
    others = pairs.neighbours[image], pairs.transfers[image]
    agreeing = agreeing_views(image, level.matched, views.sizes, *others, pairs.steps)
    confirmed = agreeing >= (1 if level.coarser else min(2, len(views) - 1))  # a sweep has more ways to err
    texture = blurred(grey * grey, 1.2, 2) - blurred(grey, 1.2, 2) ** 2
    before = spread = np.zeros_like(depth)
    if level.coarser:  # its larger windows may have found texture where these find none
        spread = resize_map(level.coarser[image].spread, depth.shape, True)
        before = enlarged(level.coarser[image].inverse, depth.shape, spread)
        before = before * (np.abs(before - depth) < 2 * spread)
    taken = confirmed & ((texture > _BARE) | (before > 0))
    own_spread = np.where(texture > _BARE, step, 2 * step) * np.sqrt(2 / agreeing.clip(min=1))
    known = Depths(np.where(taken, depth, before), np.where(taken, own_spread, spread))
    guess = np.where(confirmed, depth, known.inverse)
    if with_planes:
        zoom = min(_PLANE_SIDE / max(depth.shape), 1)
        size = max(round(depth.shape[0] * zoom), 1), max(round(depth.shape[1] * zoom), 1)
        sure = known.inverse * (texture > _FAINT * zoom)
        small = resize_map(views.own(views.rgb, image), size, False), resize_map(sure, size, True)
        planes = enlarged(fill_with_planes(*small, _PLANE_TOLERANCE * step / zoom), depth.shape, step)
        guess, filled = np.where(planes > 0, planes, guess), (planes > 0) & (sure == 0) & last
        known = Depths(np.where(filled, planes, known.inverse), np.where(filled, _PLANE_SPREAD * step, known.spread))
    return known, guess if last else interpolated(guess)


def enlarged(values: np.ndarray, size: tuple[int, ...], tolerance: np.ndarray | float) -> np.ndarray:
    """Bilinear, except across gaps and edges, where that is further than `tolerance` from the nearest value."""
    nearest, blended = (resize_map(values, (size[0], size[1]), exact) for exact in (True, False))
    return np.where((np.abs(blended - nearest) < tolerance) & (nearest > 0), blended, nearest)


def interpolated(values: np.ndarray) -> np.ndarray:
    """(H, W) with its zeros filled from ever smaller copies."""
    known = (values > 0).astype(np.float32)
    if known.all() or max(values.shape) == 1:
        return values
    half = (values.shape[0] + 1) // 2, (values.shape[1] + 1) // 2
    shares = resize_map(known, half, False)
    smaller = resize_map(values, half, False) / shares.clip(min=1e-6) * (shares > 0.05)
    return np.where(known, values, resize_map(interpolated(smaller), values.shape, False))
