"""Fewer faces, by collapsing the edges with the least quadric error. Flat walls go first and thin parts last."""

import numpy as np
import trimesh

from toolkit.common.errors import import_extra
from toolkit.meshes.extraction import keep_faces


def decimate(mesh: trimesh.Trimesh, faces: int, cell: float) -> trimesh.Trimesh:
    """At most so many faces, without colours. `cell` is about the length of the mesh's edges."""
    vertices, kept = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    if len(kept) > faces:
        simplify = import_extra("fast_simplification", "export").simplify
        # Its thresholds are absolute, and rise in steps. In these units the first ones take only what is flat.
        unit = 20 * cell
        vertices, kept = simplify(vertices / unit, kept, target_count=faces, agg=5)
        while len(kept) > faces:
            unit, before = 10 * unit, len(kept)
            vertices, kept = simplify(vertices / 10, kept, target_count=faces)
            if len(kept) == before:
                break
        vertices = unit * vertices
    fewer = trimesh.Trimesh(vertices, kept, process=False)
    # A thin part may collapse into two faces back to back. Both go, and slivers stay, so that no crack opens.
    single = trimesh.grouping.group_rows(np.sort(kept, 1), require_count=1)
    return keep_faces(fewer, np.isin(np.arange(len(kept)), single))
