"""The zero level set of a field as a welded mesh, one block of the lattice at a time."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
import trimesh
from scipy import sparse
from skimage.measure import marching_cubes
from torch import Tensor

_BLOCK = 64  # cells per side
_COARSEST_STRIDE = 8
# A point is evaluated if its interpolated distance is below this many coarser cells. An exact SDF needs
# √3/2; the rest allows for a learned one that is steeper.
_REACH = 1.5


@torch.no_grad()
def extract_surface(
    sdf: Callable[[Tensor], Tensor], box: np.ndarray, resolution: int, device: torch.device
) -> trimesh.Trimesh:
    """Marching cubes over `box` (2, 3), with `resolution` cells along its longest side.

    Faces turn towards positive values. Beyond the mesh, memory holds one block and one layer of block faces.
    """
    spacing = float((box[1] - box[0]).max()) / resolution
    cells = np.ceil((box[1] - box[0]) / spacing - 1e-6).astype(int)
    origin = torch.tensor(box[0], dtype=torch.float32, device=device)
    shared_faces: dict[tuple[int, ...], np.ndarray] = {}
    vertices, faces, vertex_count = [], [], 0
    for corner in itertools.product(*(range(0, count, _BLOCK) for count in cells)):
        values = _evaluate_block(sdf, origin, corner, spacing).cpu().numpy()
        # Two blocks may round their common face differently, which would leave cracks. The first one's counts.
        for axis in range(3):
            planes = np.moveaxis(values, axis, 0)
            if corner[axis]:
                planes[0] = shared_faces.pop((axis, *corner))
        for axis in range(3):
            following = [start + _BLOCK * (index == axis) for index, start in enumerate(corner)]
            if following[axis] < cells[axis]:
                shared_faces[(axis, *following)] = values.take(-1, axis)
        values = values[tuple(slice(count - start + 1) for start, count in zip(corner, cells, strict=True))]
        if values.min() < 0 < values.max():
            block_vertices, block_faces, _, _ = marching_cubes(values, 0.0)
            vertices.append(block_vertices.astype(np.float64) + corner)
            faces.append(block_faces + vertex_count)
            vertex_count += len(block_vertices)
    if not vertices:
        return trimesh.Trimesh()
    welded, welded_faces = _weld(np.concatenate(vertices), np.concatenate(faces))
    return trimesh.Trimesh(box[0] + spacing * welded, welded_faces, process=False)


def _evaluate_block(sdf: Callable[[Tensor], Tensor], origin: Tensor, corner: tuple[int, ...], spacing: float) -> Tensor:
    """(65, 65, 65) values: exact near the surface, interpolated from a coarser lattice elsewhere."""
    first = torch.tensor(corner, device=origin.device)
    stride = _COARSEST_STRIDE
    steps = torch.arange(0, _BLOCK + 1, stride, device=origin.device)
    values = sdf(origin + spacing * (first + torch.cartesian_prod(steps, steps, steps))).view((len(steps),) * 3)
    while stride > 1:
        values = F.interpolate(values[None, None], 2 * len(values) - 1, mode="trilinear", align_corners=True)[0, 0]
        near = values.abs() < _REACH * stride * spacing
        near[::2, ::2, ::2] = False
        stride //= 2
        if len(indices := near.nonzero()):
            values[near] = sdf(origin + spacing * (first + stride * indices))
    # A value of zero would put several vertices on one lattice point, and triangles of no area between them.
    return torch.where(values.abs() < 1e-3 * spacing, 1e-3 * spacing, values)


def _weld(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Only vertices on block faces can repeat, so this sorts a twentieth of what trimesh's merging would."""
    on_seam = np.flatnonzero((vertices % _BLOCK == 0).any(1))
    _, first, inverse = np.unique(vertices[on_seam], axis=0, return_index=True, return_inverse=True)
    twin = np.arange(len(vertices))
    twin[on_seam] = on_seam[first[inverse.ravel()]]
    kept = twin == np.arange(len(vertices))
    return vertices[kept], (np.cumsum(kept) - 1)[twin][faces]


def keep_faces(mesh: trimesh.Trimesh, kept: np.ndarray) -> trimesh.Trimesh:
    """A new mesh of the faces where `kept` (F,) is true, and their vertices."""
    faces = np.asarray(mesh.faces)[kept]
    used = np.zeros(len(mesh.vertices), dtype=bool)
    used[faces] = True
    return trimesh.Trimesh(np.asarray(mesh.vertices)[used], (np.cumsum(used) - 1)[faces], process=False)


def in_largest_components(mesh: trimesh.Trimesh, count: int) -> np.ndarray:
    """(F,) bool. trimesh's own split builds tables of edges that take several times the mesh's memory."""
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    edges = faces[:, :2].astype(np.int32).ravel(), faces[:, 1:].astype(np.int32).ravel()
    graph = sparse.coo_array((np.ones(len(edges[0]), dtype=bool), edges), shape=(len(vertices),) * 2)
    labels = sparse.csgraph.connected_components(graph, directed=False)[1][faces[:, 0]]
    areas = [trimesh.triangles.area(vertices[part]) for part in np.array_split(faces, len(faces) // 2**18 + 1)]
    return np.isin(labels, np.bincount(labels, np.concatenate(areas)).argsort()[-count:])
