"""Colours for points of a mesh, from the photos that see them. Mesh and frames share their coordinates."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import trimesh
from scipy.spatial import KDTree

from toolkit.common.progress_bars import progress_bar
from toolkit.images.threads import in_threads, read_ahead
from toolkit.meshes.coloring.agreement import make_agree
from toolkit.meshes.coloring.filling import filled, settled
from toolkit.meshes.coloring.photos import Photo, look_at
from toolkit.meshes.painting import add_photo, add_verdicts, judge
from toolkit.scenes.frames import Frame, resize_map

MAX_PHOTOS = 300
_FITTED_POINTS = 100_000
_OUTLIER = 30.0  # of 255: a colour this far from the photos' mean counts half
_NEGLIGIBLE = 1e-3  # of the best photo's share


class Painter:
    """`cell` is the mesh's resolution. With `align`, the photos are first warped onto it, which a texture needs.

    Beyond the planes (P, 4) of an object's `ground`, the photos show that and not the object.
    """

    def __init__(
        self,
        mesh: trimesh.Trimesh,
        frames: Sequence[Frame],
        cell: float,
        align: bool,
        ground: Sequence[np.ndarray] | np.ndarray = (),
    ) -> None:
        self._ground = ground
        chosen = np.linspace(0, len(frames) - 1, min(len(frames), MAX_PHOTOS)).round().astype(int)
        vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
        samples = min(_FITTED_POINTS // (1 if align else 3), len(vertices)) // len(chosen) + 1
        look = partial(look_at, vertices, faces, samples=samples)
        looks = in_threads(look, [frames[index] for index in chosen], "reading photos")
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
        self,
        points: np.ndarray,
        normals: np.ndarray,
        spacing: float,
        selectivity: int,
        error: float = 0.0,
        starts: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Colours (N, 3) from 0 to 255, and the trust (N,) in each: 0 where no photo saw it, and low if all grazed it.

        The points lie `spacing` apart, and up to `error` off the mesh. A photo counts by its weight to the power of
        `selectivity`. If the points come in small patches, which begin at `starts` (G,), each is weighed as one.
        """
        points, starts = _floats(points), np.arange(len(points)) if starts is None else starts
        spans = np.column_stack([starts, np.append(starts[1:], len(points))])
        middles = spans.sum(1) // 2
        judged = partial(self._judged, points[middles], _floats(normals[middles]), self.cell + error)

        sums, largest = np.zeros((len(spans), 4)), np.zeros((2, len(spans)), np.float32)
        for patches, found in in_threads(judged, self.photos, "judging photos"):
            add_verdicts(sums, largest, patches, found)
        best, trust = largest[0], largest[1].clip(min=_NEGLIGIBLE)
        for plane in self._ground:
            trust *= points[middles] @ plane[:3] + plane[3] > -self.cell / 4
        expected = (sums[:, :3] / sums[:, 3:].clip(min=1e-300)).astype(np.float32)

        def read(photo: Photo) -> tuple[Photo, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
            patches, found = judged(photo)
            good = found[:, 0] > _NEGLIGIBLE ** (1 / selectivity) * best[patches]
            patches, found = patches[good], found.compress(good, 0)
            # A photo that differs from the others shows something else there: a reflection, or what the mesh lacks.
            misses = found[:, 1:4] - expected.take(patches, 0)
            doubt = 1 + np.einsum("mc,mc->m", misses, misses) / (3 * _OUTLIER**2)
            weights = (found[:, 0] / best[patches] / doubt) ** selectivity
            return photo, patches, weights, found[:, 4:9].copy(), _pixels(photo, spacing)

        colors, totals = np.zeros((len(points), 3), np.float32), np.zeros(len(spans), np.float32)
        pictures = progress_bar(read_ahead(read, self.photos), "colours", total=len(self.photos), leave=False)
        for photo, patches, weights, corrections, pixels in pictures:
            add_photo(colors, points, spans.take(patches, 0), weights, corrections, photo.sight.projection, pixels)
            totals[patches] += weights
        trust, totals = np.repeat([trust * (totals > 0), totals], spans[:, 1] - spans[:, 0], axis=1)
        colors /= totals[:, None].clip(min=1e-37)
        return colors, trust

    def _judged(
        self, points: np.ndarray, normals: np.ndarray, tolerance: float, photo: Photo
    ) -> tuple[np.ndarray, np.ndarray]:
        indices, found = judge(points, normals, photo.sight, tolerance, self.cell, photo.corrections, photo.blurred)
        found[:, 0] *= photo.sharpness * (_focal_length(photo.frame) / 1000) ** 2
        return indices, found


def color_vertices(mesh: trimesh.Trimesh, painter: Painter) -> np.ndarray:
    """Replace the mesh's colours, and return the photos' share (V,) in them. The rest is a plain fill."""
    vertices, own = np.asarray(mesh.vertices), mesh.visual.vertex_colors[:, :3]  # type: ignore[union-attr]
    colors, trust = painter.paint(vertices, mesh.vertex_normals, painter.cell, selectivity=2)
    colors = filled(mesh, np.where(trust[:, None] > 0, colors, own), shares := settled(mesh, trust), painter.cell)
    mesh.visual.vertex_colors = np.rint(colors.clip(0, 255)).astype(np.uint8)  # type: ignore[union-attr]
    return shares


def _focal_length(frame: Frame) -> float:
    return float(frame.intrinsics[0, 0] * frame.downscale)


def _pixels(photo: Photo, spacing: float) -> np.ndarray:
    """The photo with about one pixel between points, as more would alias."""
    frame, pixels = photo.frame, photo.rgb
    zoom = photo.distance / (spacing * frame.intrinsics[0, 0])
    size = max(round(zoom * frame.size[0]), 2), max(round(zoom * frame.size[1]), 2)
    if min(size[0], 0.99 * frame.size[0] * frame.downscale) > len(pixels):
        downscale = max(int(frame.downscale / max(zoom, 1)), 1)
        pixels = frame.load_photo(downscale) if zoom > 1 and frame.load_photo else frame.load().rgb
    return np.require(
        resize_map(pixels, size, False) if size[0] < 0.8 * len(pixels) else pixels, requirements=["C", "W"]
    )


def _floats(values: np.ndarray) -> np.ndarray:
    return np.require(values, np.float32, ["C", "W", "E"])
