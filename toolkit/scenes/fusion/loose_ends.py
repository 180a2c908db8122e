"""A thin part's last stretch to what it stands on, where too few views differ enough for the search to find it.

From each end, straight lines fan out. One is taken if it meets a surface or another part, and the photos show the
part along it. So a part that is seen to end in the air stays as it is. N points, D lines, V views.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from toolkit.scenes.fusion.tsdf import BLOCK
from toolkit.scenes.fusion.volume import Volume
from toolkit.scenes.thumbnails import Thumbnails, at

_LINK, _CLEARANCE = 1.8, 3  # in cells: between points that touch, and around a free part
_MAX_GAP, _MAX_JOINT = 24, 10  # in cells: to a surface, and to another part
_LINKS, _MIN_POINTS = 8, 5  # of the stretch that gives an end its direction
_ELONGATION = 1.5  # of that stretch, as a ratio of standard deviations
_FAN, _LINES = np.radians(35), 400
_MAX_VIEWS, _MIN_AGREEMENT = 40, 0.6
_UNSHOWN = 6  # cells of a line, besides half of the rest, may be hidden, or so near a surface that it explains them


class _End(NamedTuple):
    part: np.ndarray  # (N, 3) the points near it
    tip: np.ndarray  # (3,)
    axes: np.ndarray  # (3, 3) rows, of which the last points out of it
    radius: float


def joined_ends(views: Thumbnails, unexplained: np.ndarray, volume: Volume, points: np.ndarray) -> np.ndarray:
    """(N, 3) further points for the parts made of `points`, and for the volume's own. `unexplained` is (I, H, W)."""
    known, cell = np.concatenate([points, volume.thin]), volume.lattice.cell
    pairs = KDTree(known).query_pairs(_LINK * cell, output_type="ndarray")
    links = sparse.csr_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(known),) * 2)
    near = sparse.linalg.matrix_power(links + links.T + sparse.eye_array(len(known), dtype=bool), _LINKS)
    chosen = np.flatnonzero(np.diff(near.indptr) >= _MIN_POINTS)
    ends = (_end(known[n], known[near.indices[near.indptr[n] : near.indptr[n + 1]]], cell) for n in chosen)
    best_line = partial(_best_line, views, unexplained, volume, volume.slots(), KDTree(known[chosen]))
    return np.concatenate([points[:0], *(best_line(end) for end in ends if end)])


def _end(point: np.ndarray, part: np.ndarray, cell: float) -> _End | None:
    """If the `point` is the last one of a long `part`."""
    if np.linalg.norm(outwards := point - part.mean(0)) < 1.5 * cell:
        return None
    spreads, axes = np.linalg.eigh(np.cov(part.T))
    axes = axes.T * np.sign(outwards @ axes[:, 2])
    behind = (point - part) @ axes[2]
    if behind.min() < 0 or spreads[2] < _ELONGATION**2 * spreads[1]:
        return None
    return _End(part, part[behind < 2 * cell].mean(0), axes, np.sqrt(np.clip(spreads[0] / cell**2, 0.1, 1)) * cell)


def _best_line(
    views: Thumbnails, unexplained: np.ndarray, volume: Volume, slots: np.ndarray, parts: KDTree, end: _End
) -> np.ndarray:
    """Points (N, 3) around it, or none."""
    cell, tip = volume.lattice.cell, end.tip
    sides = np.concatenate([end.axes[:2], -end.axes[:2]])
    if (_distances(volume, slots, end.part.mean(0) + _CLEARANCE * cell * sides) < 0).any():  # a rim or a crease
        return end.part[:0]
    images = np.flatnonzero(views.project(np.arange(len(views)), np.tile(tip, (len(views), 1)))[2])
    images = images[:: len(images) // _MAX_VIEWS + 1]

    def look(points: np.ndarray) -> tuple[np.ndarray, ...]:
        """(N, V, ...): whether each view sees each point, its colour there, and whether that is unexplained."""
        each = np.tile(images, len(points))
        pixels, z, inside = views.project(each, points.repeat(len(images), 0))
        found = (
            inside & (z < at(views.depth, each, pixels) + 2 * cell),
            at(views.rgb, each, pixels),
            at(unexplained, each, pixels),
        )
        return tuple(values.reshape(len(points), len(images), *values.shape[1:]) for values in found)

    sees, colors, odd = look(end.part)
    if not (sees & odd).any():
        return end.part[:0]
    color = np.median(colors[sees], 0)
    tolerance = np.clip(2 * np.median(np.abs(colors[sees] - color).max(1)), 30, 60)
    # A Fibonacci spiral, from the middle outwards.
    tilts, turns = _FAN * np.sqrt(np.arange(_LINES) / _LINES), np.pi * (3 - np.sqrt(5)) * np.arange(_LINES)
    directions = (
        np.column_stack([np.sin(tilts) * np.cos(turns), np.sin(tilts) * np.sin(turns), np.cos(tilts)]) @ end.axes
    )
    live, best, line = np.arange(_LINES), 0.0, end.part[:0]
    votes, opposed, shown = np.zeros((3, _LINES))  # summed over the steps
    for step in range(1, _MAX_GAP + 1):
        sees, colors, odd = look(points := tip + step * cell * directions[live])
        agrees, count = sees & (np.abs(colors - color).max(-1) < tolerance), sees.sum(1)
        votes[live] += (agrees.sum(1) + 0.5) / (count + 1)
        shown[live] += (agrees & odd).sum(1) >= np.maximum(count / 3, 2)
        away, nearest = parts.query(points, distance_upper_bound=cell)
        arrived = (
            (step <= _MAX_JOINT) & (away < cell) & ((parts.data[nearest % parts.n] - tip) @ end.axes[2] > 2 * cell)
        )
        arrived |= _distances(volume, slots, points + cell * directions[live]) < -cell / 2  # a wisp holds nothing
        # Of lines that the photos cannot tell apart, the straightest wins.
        scores = (votes[live] / step - 0.1 * live / _LINES) * arrived * (2 * shown[live] >= step - _UNSHOWN)
        if scores.max() > best:
            best, line = scores.max(), tip + cell * np.arange(step + 2)[:, None] * directions[live[scores.argmax()]]
        opposed[live] += agrees.sum(1) < _MIN_AGREEMENT * count
        if not len(live := live[~arrived & (opposed[live] <= 1 + step // 10)]):
            break
    return (line[:, None] + end.radius * sides).reshape(-1, 3)


def _distances(volume: Volume, slots: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(N,) at the nearest voxels. A block without fine values counts as free."""
    voxels = np.rint((points - volume.lattice.origin) / volume.lattice.cell).astype(int)
    blocks, within = np.divmod(voxels.clip(0, BLOCK * np.array(slots.shape) - 1).T, BLOCK)
    return np.where(slots[*blocks] < 0, np.inf, volume.fine[slots[*blocks], *within])
