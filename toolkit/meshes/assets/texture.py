"""A texture from the full-size photos, for a decimated mesh."""

import numpy as np
import trimesh
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from toolkit.meshes.assets.atlas import unwrap
from toolkit.meshes.coloring import Painter, color_vertices
from toolkit.meshes.extraction import component_labels
from toolkit.meshes.raster import interpolate, rasterize

_TEXELS_PER_PIXEL = 1.3
_SELECTIVITY = 4
_TILE = 3  # texels along the side of a patch that takes one mix of photos
_JPEG = {"quality": 92, "subsampling": 0}  # halved chroma would bleed between charts


def textured(mesh: trimesh.Trimesh, dense: trimesh.Trimesh, painter: Painter, longest_side: int) -> trimesh.Trimesh:
    """`mesh` with its vertices split along the charts. Its `dense` original is painted too, for the plain fill."""
    shares = color_vertices(dense, painter)
    atlas = unwrap(mesh, painter.pixel_sizes(mesh.triangles_center) / _TEXELS_PER_PIXEL, longest_side)
    vertices, normals = mesh.vertices[atlas.originals], mesh.vertex_normals[atlas.originals]
    flat = np.column_stack([atlas.positions, np.ones(len(vertices))])
    owners = rasterize(flat, atlas.faces, *atlas.size, True)[1]
    # A face may be smaller than a texel, and cover no texel's centre.
    columns, rows = atlas.positions[atlas.faces].mean(1).astype(int).clip(0, np.array(atlas.size[::-1]) - 1).T
    missed = np.flatnonzero(owners[rows, columns] < 0)
    owners[rows[missed], columns[missed]] = missed

    order, starts = _patches(owners, component_labels(trimesh.Trimesh(flat, atlas.faces, process=False)))
    points, directions = (interpolate(flat, atlas.faces, owners, np.asarray(v))[order] for v in (vertices, normals))
    tree = KDTree(dense.vertices, balanced_tree=False, compact_nodes=False)
    error = np.quantile(tree.query(points[:: len(points) // 5000 + 1])[0], 0.98)
    spacing = 0.35 * np.sqrt(mesh.area / len(points))  # near the cameras, texels are smaller than on average
    colors, trust = painter.paint(points, directions, spacing, _SELECTIVITY, error, starts)
    unsure = shares[tree.query(points[starts], eps=1)[1]] < 1
    gaps = np.repeat(unsure, np.diff(starts, append=len(points))) | (trust == 0)
    plain = _blended(np.column_stack([dense.visual.vertex_colors[:, :3], shares]), tree, points[gaps])  # type: ignore[union-attr]
    colors[gaps] = plain[:, :3] + plain[:, 3:] * (trust[gaps, None] > 0) * (colors[gaps] - plain[:, :3])

    texels = np.zeros((*atlas.size, 3), np.uint8)
    texels.reshape(-1, 3)[np.flatnonzero(owners >= 0)[order]] = np.rint(colors.clip(0, 255, out=colors), out=colors)
    # Each chart's rim is continued into the gaps, so that filtering and mipmaps find no foreign colour there.
    nearest = ndimage.distance_transform_cdt(owners < 0, return_distances=False, return_indices=True)
    image = Image.fromarray(texels[nearest[0], nearest[1]])
    image.format, image.encoderinfo = "JPEG", dict(_JPEG)  # as which trimesh saves it
    uv = [0, 1] + atlas.positions / atlas.size[::-1] * [1, -1]
    visual = trimesh.visual.TextureVisuals(uv, trimesh.visual.material.PBRMaterial(baseColorTexture=image))
    return trimesh.Trimesh(vertices, atlas.faces, vertex_normals=normals, visual=visual, process=False)


def vertex_colored(mesh: trimesh.Trimesh, dense: trimesh.Trimesh) -> trimesh.Trimesh:
    colors = _blended(dense.visual.vertex_colors[:, :3], KDTree(dense.vertices), mesh.vertices)  # type: ignore[union-attr]
    normals = mesh.vertex_normals
    return trimesh.Trimesh(
        mesh.vertices, mesh.faces, None, normals, vertex_colors=colors.round().astype("u1"), process=False
    )


def _patches(owners: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order of the covered texels that keeps each tile of a chart together, and where each tile begins."""
    rows, columns = np.nonzero(owners >= 0)
    keys = (rows // _TILE * owners.shape[1] + columns // _TILE) * (charts.max() + 1) + charts[owners[rows, columns]]
    order = keys.argsort(kind="stable")
    return order, np.flatnonzero(np.diff(keys[order], prepend=-1))


def _blended(colors: np.ndarray, tree: KDTree, points: np.ndarray) -> np.ndarray:
    distances, nearest = tree.query(points, 3, eps=0.3)
    weights = 1 / np.square(distances + 1e-9)
    return np.einsum("nk,nkc->nc", weights / weights.sum(1, keepdims=True), colors[nearest])
