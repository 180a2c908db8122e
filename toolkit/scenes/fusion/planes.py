"""Walls, floors and table tops among the fused surface's points, and how far they go on where nothing was measured.

N points, K blocks. A plane is made of U x V square tiles.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull, KDTree, QhullError

from toolkit.scenes.fusion.tsdf import BLOCK, DepthMaps

_TILE = BLOCK // 2  # in cells, like the spacing of the points
_ATTEMPTS, _TRIALS, _SCORED = 40, 200, 4000
_MIN_SIDE, _MARGIN = 0.15, 0.15  # in viewing distances: of the smallest plane, and around a floor or a wall
_MIN_COSINE = 0.85  # between a point's normal and its plane's
_LEVEL = 0.6  # the same between up and a floor's normal
_SEEN_THROUGH = 2.0  # the views that it takes to end a plane
_SHADOW = 8  # in tolerances: how far behind a known surface no plane goes on
_BAND = 5  # in cells: how far from itself a plane moves the distances
_PLANE_VIEWS, _FLATTENING = 2.0, 8.0
_AROUND = np.ones((3, 3), bool)


class Plane(NamedTuple):
    axes: np.ndarray  # (3, 3) rows: two along it, and its normal
    origin: np.ndarray  # (3,) the centre of its first tile
    side: float  # of a tile
    bounding: bool  # whether nothing lies behind it, as with a floor or a wall
    measured: np.ndarray  # (U, V) bool: where points lie on it
    tiles: np.ndarray  # the same, with where it goes on
    sure: np.ndarray  # the same, with where it is taken to go on even if no camera sees it

    def points(self, tiles: np.ndarray) -> np.ndarray:
        return self.origin + self.side * np.argwhere(tiles) @ self.axes[:2]


def find_planes(
    points: np.ndarray, normals: np.ndarray, maps: DepthMaps, up: np.ndarray | None
) -> tuple[list[Plane], np.ndarray, np.ndarray]:
    """The planes; and the points (N, 3) and their unit normals, followed by those that the planes add."""
    up = -maps.views.poses[:, :3, 1].mean(0) if up is None else up
    planes: list[Plane] = []
    for axes, own in _flat_parts(points, normals, maps):
        heights = (points - own.mean(0)) @ axes[2] / _tolerance(maps)
        twin = any(plane.bounding and plane.axes[2] @ axes[2] > 0.9 for plane in planes)
        facing_up = axes[2] @ up / max(np.linalg.norm(up), 1e-9)
        bounding = (heights < -4).mean() < 0.02 and not twin and facing_up > -_LEVEL  # a shelf is no ceiling
        standing = points[(heights > -1) & (heights < 1 + 2 * _TILE * maps.lattice.cell / _tolerance(maps))]
        if plane := _outlined(axes, own, standing if bounding else None, maps):
            if bounding and facing_up <= _LEVEL:  # above a wall there may be sky
                plane.tiles[plane.tiles] = plane.points(plane.tiles) @ up <= (plane.points(plane.measured) @ up).max()
            is_floor = bounding and facing_up > _LEVEL
            planes.append(plane if is_floor else plane._replace(sure=ndimage.binary_fill_holes(plane.measured)))
    for index, plane in enumerate(planes):
        planes[index] = plane = _cut_back(_within(plane, planes), points, normals, maps)
        added = plane.points(plane.tiles & ~plane.measured)
        points, normals = np.vstack([points, added]), np.vstack([normals, np.tile(plane.axes[2], (len(added), 1))])
    return planes, points, normals


def _tolerance(maps: DepthMaps) -> float:
    """How far a point of a plane may lie from it."""
    return max(maps.lattice.cell, 1.5 * maps.deviation)


def _flat_parts(points: np.ndarray, normals: np.ndarray, maps: DepthMaps) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each plane's axes and points, the largest first, by RANSAC."""
    side, tolerance = _TILE * maps.lattice.cell, _tolerance(maps)
    fewest = max((_MIN_SIDE * maps.typical_depth / side) ** 2, 25)
    tree, rng, left = KDTree(points), np.random.default_rng(0), np.ones(len(points), bool)
    for _ in range(_ATTEMPTS):
        if len(rest := np.flatnonzero(left)) < fewest:
            return
        seeds, scored = points[rng.choice(rest, _TRIALS)], rng.choice(rest, _SCORED)
        directions = normals[tree.query(seeds, 16)[1]].sum(1)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(min=1e-9)
        heights = directions @ points[scored].T - (directions * seeds).sum(1, keepdims=True)
        best = ((np.abs(heights) < tolerance) & (directions @ normals[scored].T > _MIN_COSINE)).sum(1).argmax()
        normal, middle = directions[best], seeds[best]
        for _ in range(4):
            near = rest[(np.abs((points[rest] - middle) @ normal) < tolerance) & (normals[rest] @ normal > _MIN_COSINE)]
            if len(near) < fewest:
                break
            middle, axes = points[near].mean(0), np.linalg.eigh(np.cov(points[near].T))[1].T[::-1]
            normal = axes[2] = axes[2] * np.sign(axes[2] @ normal)
        else:  # clutter touches any plane here and there, so only large patches count
            places = points[near] @ axes[:2].T / (1.5 * side)
            places = (places - places.min(0)).astype(int).T
            covered = np.zeros(places.max(1) + 1, bool)
            covered[*places] = True
            patches = ndimage.label(covered, _AROUND)[0][*places]
            if (sizes := np.bincount(patches)).max() >= fewest:
                yield axes, points[near[sizes[patches] >= fewest / 4]]
        left[near] = False


def _outlined(axes: np.ndarray, own: np.ndarray, standing: np.ndarray | None, maps: DepthMaps) -> Plane | None:
    """The plane between its `own` points. A floor or a wall also reaches all that is `standing` on it, and beyond."""
    side, bounding = _TILE * maps.lattice.cell, standing is not None
    margin = int(bounding * _MARGIN * maps.typical_depth / side)
    places = (own if standing is None else np.vstack([own, standing])) @ axes[:2].T / side
    places -= (low := places.min(0) - margin - 2)
    measured = np.zeros(places.max(0).astype(int) + margin + 4, bool)
    measured[*np.rint(places[: len(own)]).astype(int).T] = True
    measured = ndimage.binary_closing(measured, _AROUND)
    try:
        edges = ConvexHull(places).equations
    except QhullError:  # they lie on a line
        return None
    outside = (np.tensordot(edges[:, :2], np.indices(measured.shape), 1) + edges[:, 2, None, None]).max(0)
    tiles, sure = outside < margin + 0.5, outside < 0.5
    if not bounding:
        tiles &= ndimage.distance_transform_edt(~measured) < np.sqrt(measured.sum()) / 2
    origin = np.append(side * low, own.mean(0) @ axes[2]) @ axes
    return Plane(axes, origin, side, bounding, measured, tiles | measured, sure)


def _within(plane: Plane, planes: list[Plane]) -> Plane:
    """Without the guessed tiles behind the floors and walls that cross it."""
    tiles = plane.tiles.copy()
    for other in planes:
        if other.bounding and abs(other.axes[2] @ plane.axes[2]) < _MIN_COSINE:
            tiles[tiles] = (plane.points(tiles) - other.origin) @ other.axes[2] > -plane.side / 2
    return plane._replace(tiles=tiles | plane.measured)


def _cut_back(plane: Plane, points: np.ndarray, normals: np.ndarray, maps: DepthMaps) -> Plane:
    """Without the tiles that views looked through, and those behind a known surface."""
    tolerance, measured, guessed = _tolerance(maps), plane.measured, plane.tiles & ~plane.measured
    candidates, (crossed, buried, doubled) = plane.points(guessed), np.zeros((3, *guessed.shape), bool)
    distances, weights, _ = maps.fuse(candidates, 1, 0.0)
    crossed[guessed] = ((weights > _SEEN_THROUGH) & (distances > min(1.5 * tolerance, 2.5 * maps.lattice.cell))).ravel()
    if plane.bounding:  # a stray depth opens no floor
        crossed = ndimage.binary_dilation(ndimage.binary_opening(crossed), iterations=2)
    elif crossed.any():  # its edge lies halfway
        crossed = ndimage.distance_transform_edt(~crossed) <= ndimage.distance_transform_edt(~measured)

    close = np.flatnonzero(np.abs((points - plane.origin) @ plane.axes[2]) < _SHADOW * tolerance)
    offsets, nearest = KDTree(points[close]).query(candidates, distance_upper_bound=_SHADOW * tolerance)
    nearest = close[nearest.clip(max=len(close) - 1)]
    heights = ((candidates - points[nearest]) * normals[nearest]).sum(1) / tolerance * (offsets < np.inf)
    alike = normals[nearest] @ plane.axes[2] > 0.7
    heights *= ~alike | (np.abs((points[nearest] - plane.origin) @ plane.axes[2]) > tolerance)  # a rim's normals lean
    buried[guessed], doubled[guessed] = heights < -1, alike & (np.abs(heights) > 1)

    clear = guessed & ~crossed & ~doubled
    tiles = ndimage.binary_propagation(measured, mask=measured | (clear & ~buried))
    # It does go on under what it surrounds, such as legs.
    closed = ndimage.binary_closing(np.pad(tiles, 4), iterations=4 if plane.bounding else 1)[4:-4, 4:-4]
    tiles |= clear & ndimage.binary_fill_holes(closed)
    return plane._replace(tiles=tiles, sure=plane.sure & tiles)


def flattened(
    distances: np.ndarray, weights: np.ndarray, blocks: np.ndarray, planes: list[Plane], maps: DepthMaps
) -> np.ndarray:
    """Distances (K, 9, 9, 9) that views of these `weights` gave, drawn towards the heights above the planes.

    A plane counts as a few more views, and outweighs any number within their noise. It yields to other surfaces.
    """
    band = np.float32(_BAND * maps.lattice.cell)
    heights = _heights(planes, maps.lattice.origin + BLOCK * maps.lattice.cell * blocks, maps.lattice.cell)
    near, flat = np.abs(heights) < band, distances.copy()
    heights, weights = heights[near], weights[near]
    misses = distances[near] - heights
    wide, narrow = (1 / (1 + np.square(misses / np.float32(x))) for x in (_tolerance(maps), maps.deviation / 2))
    pull = _PLANE_VIEWS * wide * wide + _FLATTENING * weights * narrow * narrow * narrow
    flat[near] -= misses * pull / (weights + pull) * (2 - 2 * np.abs(heights) / band).clip(max=1)
    return flat


def _heights(planes: list[Plane], firsts: np.ndarray, cell: float) -> np.ndarray:
    """(K, 9, 9, 9): above the nearest plane, or infinite, for the blocks that start at `firsts` (K, 3)."""
    offsets = cell * np.argwhere(np.ones((BLOCK + 1,) * 3))
    nearest, lowest = np.full((2, len(firsts), len(offsets)), np.inf, np.float32)
    for plane in planes:
        to_tiles = plane.axes.T / [plane.side, plane.side, 1]
        starts, steps = ((x @ to_tiles).astype(np.float32) for x in (firsts - plane.origin, offsets))
        near = np.flatnonzero(np.abs(starts[:, 2] + steps[:, 2].mean()) < _BAND * cell + np.ptp(steps[:, 2]) / 2)
        u, v, heights = (starts[near, axis, None] + steps[:, axis] for axis in range(3))
        # The outermost tiles are empty.
        u, v = ((x + 0.5).clip(0, side - 1).astype(np.int32) for x, side in zip((u, v), plane.tiles.shape, strict=True))
        heights = np.where(plane.tiles[u, v], heights, np.inf)
        nearest[near] = np.where(np.abs(heights) < np.abs(nearest[near]), heights, nearest[near])
        if plane.bounding:  # what lies behind a wall is solid, even just above the floor
            lowest[near] = np.minimum(lowest[near], heights)
    return np.minimum(nearest, lowest).reshape(-1, *(BLOCK + 1,) * 3)
