"""The zero level set of a field as a welded mesh, one block of the lattice at a time."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
import trimesh
from accelerate import Accelerator
from scipy import sparse
from skimage.measure import marching_cubes
from torch import Tensor

from toolkit.common.sharing import gather_parts, place_among_processes

_BLOCK = 64  # cells per side
_COARSEST_STRIDE = 8
# A point is evaluated if its interpolated distance is below this many coarser cells. An exact SDF needs
# √3/2; the rest allows for a learned one that is steeper.
_REACH = 1.5


@torch.no_grad()
def extract_surface(
    sdf: Callable[[Tensor], Tensor],
    box: np.ndarray,
    resolution: int,
    device: torch.device,
    accelerator: Accelerator | None = None,
) -> trimesh.Trimesh:
    """Marching cubes over `box` (2, 3), with `resolution` cells along its longest side.

    Faces turn towards positive values. Beyond the mesh, memory holds one block and one layer of block faces.
    The processes of an `accelerator` each take a slab of blocks, and all return the whole mesh.
    """
    spacing = float((box[1] - box[0]).max()) / resolution
    cells = np.ceil((box[1] - box[0]) / spacing - 1e-6).astype(int)
    origin = torch.tensor(box[0], dtype=torch.float32, device=device)
    rank, processes = place_among_processes(accelerator)
    layers = np.array_split(np.arange(0, cells[0], _BLOCK), processes)[rank].tolist()
    blocks = gather_parts(accelerator, _march(sdf, origin, spacing, cells, layers) if layers else [])
    if not blocks:
        return trimesh.Trimesh()
    offsets = np.cumsum([0, *(len(vertices) for vertices, _ in blocks[:-1])])
    faces = np.concatenate([faces + int(offset) for (_, faces), offset in zip(blocks, offsets, strict=True)])
    welded, welded_faces = _weld(np.concatenate([vertices for vertices, _ in blocks]), faces)
    return trimesh.Trimesh(box[0] + spacing * welded, welded_faces, process=False)


def _march(
    sdf: Callable[[Tensor], Tensor], origin: Tensor, spacing: float, cells: np.ndarray, layers: list[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The vertices, in cells, and the faces of each block that starts at one of these x."""
    shared_faces: dict[tuple[int, ...], np.ndarray] = {}
    first = max(layers[0] - _BLOCK, 0)  # the layer before another process's slab is evaluated again, for its faces
    starts = range(first, layers[-1] + 1, _BLOCK), range(0, cells[1], _BLOCK), range(0, cells[2], _BLOCK)
    for corner in itertools.product(*starts):
        values = _evaluate_block(sdf, origin, corner, spacing).cpu().numpy()
        # Two blocks may round their common face differently, which would leave cracks. The first one's counts.
        for axis in range(3):
            planes = np.moveaxis(values, axis, 0)
            if corner[axis] > starts[axis][0]:
                planes[0] = shared_faces.pop((axis, *corner))
        for axis in range(3):
            following = [start + _BLOCK * (index == axis) for index, start in enumerate(corner)]
            if following[axis] < cells[axis]:
                shared_faces[(axis, *following)] = values.take(-1, axis)
        values = values[tuple(slice(count - start + 1) for start, count in zip(corner, cells, strict=True))]
        if corner[0] >= layers[0] and values.min() < 0 < values.max():
            vertices, faces, _, _ = marching_cubes(values, 0.0)
            yield vertices.astype(np.float64) + corner, faces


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


def component_labels(mesh: trimesh.Trimesh) -> np.ndarray:
    """(F,): each face's connected part. trimesh's own split takes several times the mesh's memory."""
    faces = np.asarray(mesh.faces)
    edges = faces[:, :2].astype(np.int32).ravel(), faces[:, 1:].astype(np.int32).ravel()
    graph = sparse.coo_array((np.ones(len(edges[0]), dtype=bool), edges), shape=(len(mesh.vertices),) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1][faces[:, 0]]


def in_largest_components(mesh: trimesh.Trimesh, count: int) -> np.ndarray:
    """(F,) bool"""
    vertices, faces, labels = np.asarray(mesh.vertices), np.asarray(mesh.faces), component_labels(mesh)
    areas = [trimesh.triangles.area(vertices[part]) for part in np.array_split(faces, len(faces) // 2**18 + 1)]
    return np.isin(labels, np.bincount(labels, np.concatenate(areas)).argsort()[-count:])
