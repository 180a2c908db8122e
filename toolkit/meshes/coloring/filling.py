"""Plain colours for what no photo saw, by pull-push (Gortler et al. 1996) along a mesh's edges.

Vertices merge only where edges join them, so no colour crosses the air. The wider a gap, the wider the surroundings
that it takes the mean of, as the colours on its very rim are the least sure. V vertices.
"""

import numpy as np
import trimesh
from scipy import sparse

_SMOOTHING_PASSES, _SETTLING_PASSES = 6, 12
_SETTLED = 0.3, 0.55  # the mean trust nearby, between which a vertex's own rises


def _edges(mesh: trimesh.Trimesh) -> sparse.csr_array:
    """(V, V) bool"""
    faces = np.asarray(mesh.faces, np.int32)
    ends = faces.ravel(), np.roll(faces, 1, 1).ravel()
    edges = sparse.csr_array((np.ones(faces.size, bool), ends), shape=(len(mesh.vertices),) * 2)
    return edges + edges.T


def settled(mesh: trimesh.Trimesh, trust: np.ndarray) -> np.ndarray:
    """(V,) without specks and slivers: a side is filled as a whole or not at all. A trust of 0 stays."""
    edges, nearby = _edges(mesh).astype(np.float32), trust
    counts = np.diff(edges.indptr).astype(np.float32) + 1
    for _ in range(_SETTLING_PASSES):
        nearby = (edges @ nearby + nearby) / counts
    return np.interp(nearby, _SETTLED, [0, 1]) * (trust > 0)


def filled(mesh: trimesh.Trimesh, colors: np.ndarray, trust: np.ndarray, cell: float) -> np.ndarray:
    """Each of `colors` (V, 3) stays by its share `trust` (V,). A loose part without any takes its own mean."""
    positions = (mesh.vertices - mesh.vertices.min(0)) / cell
    return _pull_push(_edges(mesh), positions, colors, trust + 1e-9, np.ones(len(colors)), 1.0)


def _pull_push(
    edges: sparse.csr_array, positions: np.ndarray, colors: np.ndarray, seen: np.ndarray, sizes: np.ndarray, full: float
) -> np.ndarray:
    """A node stands for `sizes` vertices, `seen` of them trusted. If that share is `full`, it keeps its colour."""
    shares = (seen / (full * sizes)).clip(max=1)[:, None]
    if not edges.nnz or not len(gaps := np.flatnonzero(shares < 1)):
        return colors
    first, second = edges.tocoo().coords
    cubes = np.ravel_multi_index(tuple((positions // 3).astype(int).T), (positions.max(0) // 3).astype(int) + 1)
    inner = cubes[first] == cubes[second]
    joined = sparse.coo_array((np.ones(inner.sum(), bool), (first[inner], second[inner])), shape=edges.shape)
    count, groups = sparse.csgraph.connected_components(joined, directed=False)
    between = sparse.csr_array(
        (np.ones((~inner).sum(), bool), (groups[first[~inner]], groups[second[~inner]])), (count,) * 2
    )

    def means(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        sums = np.column_stack([np.bincount(groups, weights * column) for column in values.T])
        return sums / np.bincount(groups, weights)[:, None]

    totals = np.bincount(groups, seen), np.bincount(groups, sizes)
    coarse = _pull_push(between, means(positions, sizes) / 2, means(colors, seen), *totals, 0.8)
    result, own, shares = colors.astype(np.float32), (shares * colors)[gaps], shares[gaps]
    around = edges[gaps].astype(np.float32)
    result[gaps] = own + (1 - shares) * coarse[groups[gaps]]
    for _ in range(_SMOOTHING_PASSES):
        result[gaps] = own + (1 - shares) * (around @ result + result[gaps]) / (np.diff(around.indptr)[:, None] + 1)
    return result
