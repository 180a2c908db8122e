"""How close a mesh is to reference points."""

import numpy as np
import trimesh
from scipy.spatial import KDTree


def score_mesh(
    mesh: trimesh.Trimesh, reference_points: np.ndarray, threshold: float = 0.05, samples: int = 200_000
) -> dict[str, float]:
    """Precision, recall and F-score at `threshold`, and the Chamfer distance, in the mesh's units."""
    points = trimesh.sample.sample_surface(mesh, samples, seed=0)[0]
    to_reference = _nearest_distances(points, reference_points)
    to_mesh = _nearest_distances(reference_points, points)
    precision, recall = float((to_reference < threshold).mean()), float((to_mesh < threshold).mean())
    return {
        "fscore": 2 * precision * recall / (precision + recall) if precision + recall else 0.0,
        "precision": precision,
        "recall": recall,
        "chamfer": float(to_reference.mean() + to_mesh.mean()) / 2,
    }


def _nearest_distances(queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    # SciPy's default tree is many times slower for queries far from a flat cloud, as from a poor mesh to a wall.
    return KDTree(targets, compact_nodes=False, balanced_tree=False).query(queries)[0]
