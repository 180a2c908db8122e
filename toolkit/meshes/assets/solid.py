"""A closed body behind the kept surface: what that surface wraps, and a thin wall where it wraps nothing.

The SDF gives the seen sides, and keeps the body out of the space that cameras saw through. Far behind the surface it is
only a guess, so there the generalised winding number (Jacobson et al. 2013) decides.
"""

import numpy as np
import trimesh
from scipy import fft, ndimage
from scipy.spatial import KDTree
from torch import Tensor

from toolkit.common.errors import InputError
from toolkit.meshes.assets.decimation import decimate
from toolkit.meshes.extraction import component_labels, extract_surface, keep_faces
from toolkit.meshes.field import Field

_VOXELS, _PADDING = 96, 32  # of the winding number: along the longest side, and around the surface
_SAMPLES = 600_000
_WALL_CELLS = 1.8  # over √3, so that marching cubes finds no hole in it
_HIDDEN_CELLS = 6
_SURE_WINDING = 0.85
_FEWEST_CELLS = 48  # along the body


def solid_mesh(
    kept: trimesh.Trimesh,
    field: Field,
    planes: np.ndarray,
    cell: float,
    sunk: float = 0.0,
    wall: float = 0.0,
    faces: int | None = None,
) -> trimesh.Trimesh:
    """At least `wall` thick, and flat at the `planes` (P, 4). What the last one cuts goes straight on by `sunk`.

    Marching cubes always closes a surface, and collapsing edges may pinch it. So the cells grow to meet `faces`,
    but only so far, as the walls thicken with them.
    """
    winding, origin, voxel = _winding_numbers(kept, planes)
    # A voxel more makes up for the blur, which would leave a gap behind the wall.
    wrapped, core = _distances(winding > 0.5) - 1, _distances(winding > _SURE_WINDING) + 2
    tree, ends = KDTree(kept.vertices), planes.copy()
    ends[-1:, 3] += sunk
    if field.start:  # a leg goes on where the seat hides it
        thin = field.start.thin.cpu().numpy()
        thin = thin[trimesh.bounds.contains(kept.bounds, thin)]
        tree = KDTree(
            np.vstack([tree.data, thin[tree.query(thin, distance_upper_bound=_HIDDEN_CELLS * cell)[0] < np.inf]])
        )

    def distance(queries: Tensor) -> Tensor:
        points, thickness = queries.cpu().numpy().astype(float), max(wall, voxel, _WALL_CELLS * max(cell, spacing))
        beyond = -(points @ ends[:, :3].T + ends[:, 3]).min(1, initial=np.inf)
        for plane in planes[-1:]:
            points -= (points @ plane[:3] + plane[3]).clip(max=0)[:, None] * plane[:3]
        near, within = (
            voxel * ndimage.map_coordinates(values, (points - origin).T / voxel, order=1, mode="nearest")
            for values in (wrapped, core)
        )
        seen = field.distance(queries.new_tensor(points)).flatten().cpu().numpy()
        away = tree.query(points[asked := near > seen], distance_upper_bound=thickness + 4 * spacing)[0]
        near[asked] = np.minimum(near[asked], (away - thickness).clip(max=4 * spacing))
        return queries.new_tensor(np.maximum(np.minimum(np.maximum(seen, near), within), beyond))

    widest = max(cell, kept.extents.max() / _FEWEST_CELLS)
    spacing = np.clip(np.sqrt(4 * kept.area / faces), cell / 2, widest) if faces else cell
    while True:
        box = kept.bounds + (max(wall, 2 * voxel) + sunk + 3 * max(cell, spacing)) * np.array([[-1], [1]])
        body = extract_surface(distance, box, max(round(np.ptp(box, axis=0).max() / spacing), 8), field.device)
        if not len(body.faces):
            return body
        body = _without_cavities_and_crumbs(body)
        if not faces or len(body.faces) <= faces:
            return body
        if spacing == widest:
            if (fewer := decimate(body, faces, spacing)).is_volume:
                return fewer
            raise InputError(f"A watertight body of this shape needs export.faces={len(body.faces)} or more.")
        spacing = min(spacing * 1.03 * np.sqrt(len(body.faces) / faces), widest)


def _winding_numbers(mesh: trimesh.Trimesh, planes: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """(X, Y, Z), with the first voxel's position and the voxels' side. It solves ∇²w = −∇·n for the normals n.

    w is 1 within a closed surface, and ½ across the mouth of an open one, or just behind a flat sheet.
    """
    voxel = mesh.extents.max() / _VOXELS
    origin, vertices = mesh.bounds[0] - _PADDING * voxel, np.array(mesh.vertices)
    shape = [fft.next_fast_len(int(side / voxel) + 2 * _PADDING + 2) - 1 for side in mesh.extents]
    for plane in planes:  # a cone closes each cut, so that the body is full up to it
        if (rim := mesh.vertices @ plane[:3] + plane[3] < 1e-3 * voxel).any():
            vertices[rim] = mesh.vertices[rim].mean(0) - 0.75 * _PADDING * voxel * plane[:3]
    longer = trimesh.Trimesh(vertices, mesh.faces, process=False)
    points, faces = trimesh.sample.sample_surface(longer, _SAMPLES, seed=0)[:2]
    voxels = np.ravel_multi_index(tuple(np.rint((points - origin) / voxel).astype(int).T), shape, mode="clip")
    divergence = np.zeros(shape, np.float32)
    for axis, normals in enumerate(longer.face_normals[faces].T * longer.area / (_SAMPLES * voxel**2)):
        divergence += np.gradient(np.bincount(voxels, normals, divergence.size).reshape(shape), axis=axis)
    # Sines are the eigenvectors of −∇² where w is 0 around the box.
    eigenvalues = sum(np.ix_(*(2 - 2 * np.cos(np.pi * np.arange(1, side + 1) / (side + 1)) for side in shape)))
    return fft.idstn(fft.dstn(divergence, 1) / np.float32(eigenvalues), 1), origin, voxel


def _distances(inside: np.ndarray) -> np.ndarray:
    """Signed, smooth and in voxels, up to 4."""
    return ndimage.gaussian_filter(np.where(inside, np.float32(-4), np.float32(4)), 1.5)


def _without_cavities_and_crumbs(body: trimesh.Trimesh) -> trimesh.Trimesh:
    """A cavity's volume is negative. So is that of a room seen from all sides, which is no crumb of a cavity."""
    labels, corners = component_labels(body), np.asarray(body.triangles)
    volumes = np.bincount(labels, np.linalg.det(corners - corners.mean((0, 1))))
    return keep_faces(body, ((volumes > 0.002 * volumes.max()) | (volumes < -0.5 * volumes.max()))[labels])
