"""The zero level set of a field as a welded mesh, one block of the lattice at a time."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
import trimesh
from accelerate import Accelerator
from numpy.typing import ArrayLike
from scipy import sparse
from skimage.measure import marching_cubes
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.common.progress_bars import if_slow
from toolkit.common.sharing import gather_parts, place_among_processes
from toolkit.meshes.settings import MAX_RESOLUTION

_BLOCK = 64  # cells per side
_COARSEST_STRIDE = 8
# A point is evaluated if its interpolated distance is below this many coarser cells. An exact SDF needs
# √3/2; the rest allows for a learned one that is steeper.
_REACH = 1.5


def extract_mesh(
    sdf: Callable[[Tensor], Tensor],
    resolution: int = 128,
    box: ArrayLike = ((-1, -1, -1), (1, 1, 1)),
    device: torch.device | str = "cpu",
    is_distance: bool = False,
) -> trimesh.Trimesh:
    """The zero level set of any function from points (N, 3) on `device` to values (N,) that are positive outside.

    `box` (2, 3) has `resolution` cells along its longest side. If the function `is_distance`, and so changes by
    about a unit per unit of length, it is evaluated only near its surface, which is far quicker.
    """
    corners = np.asarray(box, float)
    if corners.shape != (2, 3) or not (corners[0] < corners[1]).all() or not 0 < resolution <= MAX_RESOLUTION:
        raise InputError(f"extract_mesh takes a box's low and high corner, and a resolution up to {MAX_RESOLUTION}.")
    return extract_surface(sdf, corners, resolution, torch.device(device), reach=_REACH if is_distance else math.inf)


@torch.no_grad()
def extract_surface(
    sdf: Callable[[Tensor], Tensor],
    box: np.ndarray,
    resolution: int,
    device: torch.device,
    accelerator: Accelerator | None = None,
    reach: float = _REACH,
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
    blocks = gather_parts(accelerator, _march(sdf, origin, spacing, cells, layers, reach) if layers else [])
    if not blocks:
        return trimesh.Trimesh()
    offsets = np.cumsum([0, *(len(vertices) for vertices, _ in blocks[:-1])])
    faces = np.concatenate([faces + int(offset) for (_, faces), offset in zip(blocks, offsets, strict=True)])
    welded, welded_faces = _weld(np.concatenate([vertices for vertices, _ in blocks]), faces)
    return trimesh.Trimesh(box[0] + spacing * welded, welded_faces, process=False)


def _march(
    sdf: Callable[[Tensor], Tensor], origin: Tensor, spacing: float, cells: np.ndarray, layers: list[int], reach: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The vertices, in cells, and the faces of each block that starts at one of these x."""
    shared_faces: dict[tuple[int, ...], np.ndarray] = {}
    first = max(layers[0] - _BLOCK, 0)  # the layer before another process's slab is evaluated again, for its faces
    starts = range(first, layers[-1] + 1, _BLOCK), range(0, cells[1], _BLOCK), range(0, cells[2], _BLOCK)
    for corner in if_slow(itertools.product(*starts), "meshing", math.prod(map(len, starts))):
        values = _evaluate_block(sdf, origin, corner, spacing, reach)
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
            vertices, faces, _, _ = marching_cubes(values, 0.0, mask=_near_crossings(values))
            yield vertices.astype(np.float64) + corner, faces


def _evaluate_block(
    sdf: Callable[[Tensor], Tensor], origin: Tensor, corner: tuple[int, ...], spacing: float, reach: float
) -> np.ndarray:
    """(65, 65, 65) values: exact near the surface, interpolated from a coarser lattice elsewhere."""

    def evaluate(indices: np.ndarray, side: int) -> np.ndarray:
        """At flat indices (N,) into a lattice of side³ points over the block."""
        rows = indices // side
        places = zip(corner, (rows // side, rows % side, indices - rows * side), strict=True)
        cells = np.stack([start + _BLOCK // (side - 1) * place for start, place in places], 1, dtype=np.float32)
        return sdf(origin + spacing * torch.from_numpy(cells).to(origin.device)).flatten().float().cpu().numpy()

    stride, side = _COARSEST_STRIDE, _BLOCK // _COARSEST_STRIDE + 1
    values = evaluate(np.arange(side**3), side).reshape(side, side, side)
    while stride > 1:
        values = _upsampled(values)
        near = np.abs(values) < reach * stride * spacing
        near[::2, ::2, ::2] = False
        stride //= 2
        if len(indices := np.flatnonzero(near)):
            values.ravel()[indices] = evaluate(indices, len(values))
    # A value of zero would put several vertices on one lattice point, and triangles of no area between them.
    values[np.abs(values) < 1e-3 * spacing] = 1e-3 * spacing
    return values


def _upsampled(values: np.ndarray) -> np.ndarray:
    """With the mean of each two neighbours between them, along all three axes."""
    for axis in (2, 1, 0):  # the last axis is the slowest to fill, so it goes first, while there are few values
        coarse, shape = np.moveaxis(values, axis, 0), list(values.shape)
        shape[axis] = 2 * shape[axis] - 1
        values = np.empty(shape, values.dtype)
        fine = np.moveaxis(values, axis, 0)
        fine[::2], fine[1::2] = coarse, (coarse[:-1] + coarse[1:]) / 2
    return values


def _near_crossings(values: np.ndarray) -> np.ndarray:
    """True at least at all corners of the cells whose signs differ. Marching cubes is slow to pass over the others."""
    near_solid, near_free = values <= 0, values > 0
    for near in (near_solid, near_free):
        flat = near.reshape(-1)
        for step in near.strides:  # what wraps around a row only marks a few more
            flat[:-step] |= flat[step:].copy()
            flat[step:] |= flat[:-step].copy()
    return near_solid & near_free


def _weld(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Only vertices on block faces can repeat, so this sorts a twentieth of what trimesh's merging would."""
    x, y, z = (np.rint(vertices / _BLOCK) * _BLOCK == vertices).T
    on_seam = np.flatnonzero(x | y | z)
    rows = vertices[on_seam].view(f"V{3 * vertices.itemsize}")  # as bytes, which sort faster than fields
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    twin = np.arange(len(vertices))
    twin[on_seam] = on_seam[first[inverse.ravel()]]
    kept = twin == np.arange(len(vertices))
    return vertices[kept], (np.cumsum(kept) - 1)[twin][faces]


def corners_among(faces: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """(F,): how many of each face's vertices are `marked` (V,). A sum along so short an axis would be slow."""
    a, b, c = marked.view(np.uint8).take(faces).T
    return a + b + c


def keep_faces(mesh: trimesh.Trimesh, kept: np.ndarray) -> trimesh.Trimesh:
    """A new mesh of the faces where `kept` (F,) is true, and their vertices."""
    faces = np.asarray(mesh.faces).compress(kept, 0)
    used = np.zeros(len(mesh.vertices), dtype=bool)
    used[faces] = True
    return trimesh.Trimesh(np.asarray(mesh.vertices).compress(used, 0), (np.cumsum(used) - 1)[faces], process=False)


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
