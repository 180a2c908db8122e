"""The parts of a mesh that fusion made up to close the surface where no view measured it."""

import numpy as np
import torch
import trimesh
from scipy import sparse
from scipy.spatial import KDTree

from toolkit.meshes.field import FusedStart

_REACH = 3.0  # in cells; the measured points lie about 4 apart
_MAX_HOLE = 20, 0.1  # the side of the largest hole that stays closed: in cells, or else in viewing distances


def is_guessed(points: np.ndarray, start: FusedStart) -> np.ndarray:
    """(N,) bool: points (N, 3) of the surface that are far from all that was measured."""
    tree = KDTree(torch.cat([start.surface, start.thin]).cpu().numpy())
    return np.isinf(tree.query(points, distance_upper_bound=_REACH * start.cell, workers=torch.get_num_threads())[0])


def guessed_faces(mesh: trimesh.Trimesh, start: FusedStart, camera_centres: np.ndarray) -> np.ndarray:
    """(F,) bool: large patches that are far from all that was measured, and that training did not grow."""
    vertices, faces, reach = np.asarray(mesh.vertices), np.asarray(mesh.faces), _REACH * start.cell
    tree = KDTree(torch.cat([start.surface, start.thin]).cpu().numpy())
    far = np.isinf(tree.query(vertices, distance_upper_bound=reach, workers=torch.get_num_threads())[0])
    at_start = start(torch.tensor(vertices[far], dtype=torch.float32, device=start.surface.device))[0]
    far[far] = (at_start.abs() < reach).cpu()
    guessed = far[faces].any(1)
    patches = faces[guessed]
    edges = patches[:, :2].ravel(), patches[:, 1:].ravel()
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(vertices),) * 2)
    labels = sparse.csgraph.connected_components(graph, directed=False)[1][patches[:, 0]]
    distance = np.median(KDTree(camera_centres).query(tree.data[:: len(tree.data) // 500 + 1])[0])
    largest = max(_MAX_HOLE[0] * start.cell, _MAX_HOLE[1] * distance) ** 2
    guessed[guessed] = np.bincount(labels, trimesh.triangles.area(vertices[patches]))[labels] > largest
    return guessed
