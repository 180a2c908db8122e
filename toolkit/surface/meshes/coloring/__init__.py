"""Colours for points of a mesh, from the photos that see them. Mesh and frames share their coordinates."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import trimesh
from scipy.spatial import KDTree

from toolkit.common.progress_bars import progress_bar
from toolkit.images.threads import read_ahead
from toolkit.surface.kernels.painting import add_photo
from toolkit.surface.meshes.coloring.agreement import make_agree
from toolkit.surface.meshes.coloring.photos import Photo, look_at
from toolkit.surface.scenes.frames import Frame, resize_map

MAX_PHOTOS = 300
_FITTED_POINTS = 100_000
_BLUR = 1.2  # of the small copies by which outliers are found, in their pixels
_NO_COLORS = np.empty((0, 3), np.float32)


class Painter:
    """`cell` is the mesh's resolution. With `align`, the photos are first warped onto it, which a texture needs."""

    def __init__(self, mesh: trimesh.Trimesh, frames: Sequence[Frame], cell: float, align: bool) -> None:
        chosen = np.linspace(0, len(frames) - 1, min(len(frames), MAX_PHOTOS)).round().astype(int)
        vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
        samples = min(_FITTED_POINTS // (1 if align else 3), len(vertices)) // len(chosen) + 1
        looks = read_ahead(partial(look_at, vertices, faces, samples=samples), [frames[index] for index in chosen])
        self.photos, points, seen_faces = zip(*looks, strict=True)
        self.cell, self._distance = cell, float(np.median([photo.distance for photo in self.photos]))
        normals = mesh.vertex_normals[faces[np.concatenate(seen_faces), 0]]
        make_agree(self.photos, _floats(np.concatenate(points)), _floats(normals), cell, align)

    def pixel_sizes(self, points: np.ndarray) -> np.ndarray:
        """(N,): the side of a full-size photo's pixel at each point, from the nearest camera."""
        focal_length = np.median([_focal_length(photo.frame) for photo in self.photos])
        distances = KDTree([photo.sight.centre for photo in self.photos]).query(points)[0]
        return distances.clip(min=self._distance / 2) / focal_length

    def paint(
        self, points: np.ndarray, normals: np.ndarray, spacing: float, selectivity: int, error: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Colours (N, 3) from 0 to 255, and whether any photo saw each point (N,).

        The points lie `spacing` apart, and up to `error` off the mesh. A `selectivity` of 1 blends all photos, and a
        higher one prefers the best.
        """
        points, normals, threads = _floats(points), _floats(normals), torch.get_num_threads()
        focal_length = float(np.median([_focal_length(photo.frame) for photo in self.photos]))
        parts = [slice(start, start + 2**16) for start in range(0, len(points), 2**16)]

        def blend(expected: np.ndarray, power: int) -> tuple[np.ndarray, np.ndarray]:
            def read(photo: Photo) -> tuple[Photo, np.ndarray, np.ndarray]:
                blurred = photo.blurred(_BLUR)
                return photo, blurred, _pixels(photo, spacing) if len(expected) else blurred

            def add(photo: Photo, blurred: np.ndarray, pixels: np.ndarray, part: slice) -> None:
                quality = photo.sharpness * (self._distance * _focal_length(photo.frame) / focal_length) ** 2
                where = sums[part], points[part], normals[part], expected[part], photo.sight, self.cell + error
                add_photo(*where, photo.corrections, blurred, pixels, quality, power)

            sums = np.zeros((len(points), 4))
            with ThreadPoolExecutor(threads) as pool:
                pictures = read_ahead(read, self.photos)
                for pictured in progress_bar(pictures, "colours", total=len(self.photos), leave=False):
                    list(pool.map(partial(add, *pictured), parts))
            colors = np.empty((len(points), 3), np.float32)
            np.divide(sums[:, :3], sums[:, 3:].clip(min=1e-300), out=colors, casting="same_kind")
            return colors, sums[:, 3] > 0

        return blend(blend(_NO_COLORS, 1)[0], selectivity)


def color_vertices(mesh: trimesh.Trimesh, painter: Painter) -> None:
    """Replace the mesh's colours. Where no photo saw it they stay, tinted to match their neighbours."""
    vertices, own = np.asarray(mesh.vertices), mesh.visual.vertex_colors[:, :3]  # type: ignore[union-attr]
    colors, seen = painter.paint(vertices, mesh.vertex_normals, painter.cell, selectivity=2)
    if not seen.any():
        return
    if not seen.all():
        known = np.flatnonzero(seen)
        tree = KDTree(vertices[known], balanced_tree=False, compact_nodes=False)
        nearest = known[tree.query(vertices[~seen], np.arange(min(8, len(known))) + 1, eps=0.5)[1]]
        colors[~seen] = own[~seen] + (colors[nearest] - own[nearest]).mean(1)
    mesh.visual.vertex_colors = np.rint(colors.clip(0, 255)).astype(np.uint8)  # type: ignore[union-attr]


def _focal_length(frame: Frame) -> float:
    return float(frame.intrinsics[0, 0] * frame.downscale)


def _pixels(photo: Photo, spacing: float) -> np.ndarray:
    """The photo with about one pixel between points, as more would alias."""
    frame, pixels = photo.frame, photo.rgb
    zoom = photo.distance / (spacing * frame.intrinsics[0, 0])
    size = max(round(zoom * frame.size[0]), 2), max(round(zoom * frame.size[1]), 2)
    if min(size[0], 0.99 * frame.size[0] * frame.downscale) > len(pixels):
        pixels = frame.load_photo() if frame.load_photo else frame.load().rgb
    return np.require(resize_map(pixels, size, False) if size[0] < 0.8 * len(pixels) else pixels, requirements="CW")


def _floats(values: np.ndarray) -> np.ndarray:
    return np.require(values, np.float32, "CWE")
