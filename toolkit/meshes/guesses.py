"""The parts of a mesh that nothing measured, and which of them it keeps. V vertices, F faces."""

from collections.abc import Callable

import numpy as np
import torch
import trimesh
from scipy.spatial import KDTree
from torch import Tensor

from toolkit.meshes.extraction import component_labels, corners_among
from toolkit.meshes.field import FusedStart

_REACH = 3.0  # in cells; the start's points lie about 4 apart
_MAX_HOLE = 20, 0.25  # the side of the largest hole that stays closed: in cells, or else in viewing distances


def is_guessed(points: np.ndarray, start: FusedStart) -> np.ndarray:
    """(N,) bool: points (N, 3) of the surface that are far from all that was measured."""
    return ~_is_near(points, torch.cat([start.surface, start.thin]), start.cell)


def supported_faces(
    mesh: trimesh.Trimesh,
    start: FusedStart,
    camera_centres: np.ndarray,
    are_seen: Callable[[trimesh.Trimesh], np.ndarray],
    whole: bool = False,
) -> np.ndarray:
    """(F,) bool: what cameras see of the measured surface and the planes; planes under furniture; enclosed holes.

    If the start is `whole`, as that of priors or masks, all of it counts as measured.
    """
    vertices, faces, cell = np.asarray(mesh.vertices), np.asarray(mesh.faces), start.cell
    distance = np.median(KDTree(camera_centres).query(start.surface[:: len(start.surface) // 500 + 1].cpu())[0])
    largest = max(_MAX_HOLE[0] * cell, _MAX_HOLE[1] * distance) ** 2
    kept = np.ones(len(faces), bool)
    if not whole:
        far = ~_is_near(vertices, torch.cat([start.surface, start.thin, start.planar]), cell)
        at_start = start(torch.tensor(vertices[far], dtype=torch.float32, device=start.surface.device))[0]
        far[far] = (at_start.abs() < _REACH * cell).cpu()  # what training has grown stays
        kept = corners_among(faces, far) == 0
        kept |= _enclosed(mesh, kept, largest, np.inf)
    kept[kept] = are_seen(trimesh.Trimesh(vertices, faces.compress(kept, 0), process=False))
    unseen = np.flatnonzero(~kept)
    kept[unseen] = _is_near(vertices[faces[unseen, 0]], start.hidden, cell)
    return kept | _enclosed(mesh, kept, largest, 0.5)


def _is_near(points: np.ndarray, known: Tensor, cell: float) -> np.ndarray:
    tree = KDTree(known.cpu().numpy())
    return tree.query(points, distance_upper_bound=_REACH * cell, workers=torch.get_num_threads())[0] < np.inf


def _enclosed(mesh: trimesh.Trimesh, kept: np.ndarray, largest: float, bulge: float) -> np.ndarray:
    """(F,) bool: small patches of the other faces. Within its rim, a disc has a `bulge` of ½, and a hemisphere of 1."""
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    others, touched, found = faces.compress(~kept, 0), np.zeros(len(vertices), bool), np.zeros(len(faces), bool)
    touched[faces.compress(kept, 0)] = True
    labels = component_labels(trimesh.Trimesh(vertices, others, process=False))
    area = trimesh.triangles.area(vertices[faces[:: len(faces) // 2000 + 1]]).mean()  # marching cubes' are alike
    # A face with two corners on the rim has about one side there.
    rims = np.bincount(labels, corners_among(others, touched) == 2) * np.sqrt(2 * area)
    at_bounds = np.logical_or.reduce([(along == along.min()) | (along == along.max()) for along in vertices.T])
    areas = np.bincount(labels, np.where(corners_among(others, at_bounds), largest, area))  # what the box cuts is open
    found[~kept] = ((areas < largest) & (2 * np.pi * areas / bulge < rims**2))[labels]
    return found
