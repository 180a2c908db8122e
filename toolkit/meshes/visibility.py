"""What the cameras see of a mesh. Mesh and frames share their coordinates."""

from collections.abc import Sequence

import numpy as np
import trimesh
from accelerate import Accelerator

from toolkit.common.numba_cache import cached_njit
from toolkit.common.sharing import gather_parts, place_among_processes
from toolkit.images.threads import in_threads
from toolkit.meshes.extraction import corners_among
from toolkit.meshes.painting import look_up
from toolkit.meshes.raster import NEAR, interpolate, rasterize
from toolkit.scenes.depth_maps import clay
from toolkit.scenes.filters import extreme_nearby
from toolkit.scenes.frames import Frame

_LONGEST_SIDE = 640


def seen_faces(
    mesh: trimesh.Trimesh,
    frames: Sequence[Frame],
    tolerance: float,
    accelerator: Accelerator | None = None,
    views: int = 1,
) -> np.ndarray:
    """(F,) bool: faces with a vertex that is in so many frames, and at most `tolerance` behind what they show."""
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    seen = np.zeros(len(vertices), dtype=np.int32)
    rank, processes = place_among_processes(accelerator)

    def look(frame: Frame) -> np.ndarray:
        intrinsics, (height, width) = _resized_camera(frame)
        projected = project(vertices, intrinsics, frame.camera_to_world)
        depth, _ = rasterize(projected, faces, height, width, True)
        # A slanted surface changes depth within a pixel, so the farthest depth nearby is what hides a vertex.
        return _unhidden(projected, extreme_nearby(depth, np.maximum), float(tolerance))

    for found in in_threads(look, frames[rank::processes], "culling"):
        seen += found
    return corners_among(faces, np.sum(gather_parts(accelerator, [seen]), axis=0) >= views) > 0


@cached_njit(nogil=True, error_model="numpy")
def _unhidden(projected: np.ndarray, depth: np.ndarray, tolerance: float) -> np.ndarray:
    """(V,) bool: vertices that are in view, and at most `tolerance` behind the `depth` (H, W)."""
    found, (height, width) = np.empty(len(projected), np.bool_), depth.shape
    for index in range(len(projected)):
        x, y, z = projected[index, 0], projected[index, 1], projected[index, 2]
        inside = z > NEAR and 0 <= x < width * z and 0 <= y < height * z
        found[index] = inside and z <= depth[min(int(y / z), height - 1), min(int(x / z), width - 1)] + tolerance
    return found


def shaded_view(
    mesh: trimesh.Trimesh, intrinsics: np.ndarray, camera_to_world: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Two (H, W, 3) pictures: the mesh as lit clay, and in its colours.

    Back faces are left out, which opens a room to a camera outside it.
    """
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    projected = project(vertices, intrinsics, camera_to_world)
    _, nearest = rasterize(projected, faces, *size, False)
    a, b, c = (vertices.take(corners, 0) for corners in np.moveaxis(faces.take(nearest, 0), 2, 0))  # (H, W, 3)
    normals = trimesh.unitize(np.cross(b - a, c - a).reshape(-1, 3) * 1e6).reshape(a.shape) @ camera_to_world[:3, :3]
    return np.where((nearest < 0)[..., None], 1.0, clay(normals, intrinsics)), colors_at(mesh, projected, nearest)


def colors_at(mesh: trimesh.Trimesh, projected: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """(H, W, 3) in [0, 1], on white: the vertex colours or the texture of the faces that `rasterize` found."""
    picture, faces = np.ones((*nearest.shape, 3)), np.asarray(mesh.faces)
    nearest = nearest.astype(np.int32)
    if isinstance(mesh.visual, trimesh.visual.TextureVisuals):
        positions = interpolate(projected, faces, nearest, [0, 1] + np.asarray(mesh.visual.uv) * [1, -1])
        picture[nearest >= 0] = look_up(np.array(mesh.visual.material.baseColorTexture), positions) / 255
    else:
        colors = np.asarray(mesh.visual.vertex_colors)[:, :3] / 255  # type: ignore[union-attr]
        picture[nearest >= 0] = interpolate(projected, faces, nearest, colors)
    return picture.clip(0, 1)


def _resized_camera(frame: Frame) -> tuple[np.ndarray, tuple[int, int]]:
    height, width = frame.size
    zoom = min(_LONGEST_SIDE / max(frame.size), 2)
    size = round(height * zoom), round(width * zoom)
    return frame.intrinsics * [[size[1] / width], [size[0] / height], [1]], size


def project(vertices: np.ndarray, intrinsics: np.ndarray, camera_to_world: np.ndarray) -> np.ndarray:
    projection = intrinsics @ np.linalg.inv(camera_to_world)[:3]
    return _transform(vertices, projection)


@cached_njit(nogil=True)
def _transform(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """BLAS is slow for so narrow a product."""
    moved = np.empty((len(points), 3))
    for index in range(len(points)):
        x, y, z = points[index, 0], points[index, 1], points[index, 2]
        for row in range(3):
            moved[index, row] = matrix[row, 0] * x + matrix[row, 1] * y + matrix[row, 2] * z + matrix[row, 3]
    return moved
