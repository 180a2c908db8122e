"""An upright mesh from above, with a scale bar."""

from pathlib import Path

import numpy as np
import trimesh

from toolkit.meshes.raster import rasterize
from toolkit.meshes.visibility import colors_at

_PIXELS = 1200
_CUT_HEIGHT = 1.2  # metres, as architects cut a plan


def save_floor_plan(path: Path, mesh: trimesh.Trimesh, room: bool, scale_is_guessed: bool) -> None:
    """A room of full height is cut open, and its walls are drawn where they are cut."""
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    (left, bottom, far), (right, top, near) = mesh.bounds
    pixel = max(right - left, near - far) / _PIXELS
    size = int((near - far) / pixel) + 1, int((right - left) / pixel) + 1
    x, y, z = np.asarray(mesh.vertices).T
    depth = 100 * mesh.extents.max() + top - y  # multiplying by it undoes the perspective
    projected = np.column_stack([(x - left) / pixel * depth, (z - far) / pixel * depth, depth])
    cut = _CUT_HEIGHT if room and bottom < _CUT_HEIGHT and top > 1.5 * _CUT_HEIGHT else np.inf
    faces = np.flatnonzero(y[mesh.faces].min(1) < cut)
    nearest = rasterize(projected, np.asarray(mesh.faces)[faces], *size, False)[1]
    picture = colors_at(mesh, projected, np.where(nearest < 0, -1, faces[nearest]))

    figure = Figure(figsize=(10, np.clip(10 * size[0] / size[1], 2, 10) + 1), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.imshow(picture, extent=(left, left + size[1] * pixel, far + size[0] * pixel, far))
    if np.isfinite(cut):
        walls = trimesh.intersections.mesh_plane(mesh, [0, 1, 0], [0, cut, 0])
        axes.add_collection(LineCollection(list(np.asarray(walls)[..., ::2]), colors="black", linewidths=1.5))
    margin, length = 40 * pixel, _round_length(max(right - left, 200 * pixel) / 3)
    axes.plot([left, left + length], [near + 1.5 * margin] * 2, "k|-", linewidth=3, markersize=10)
    label = f"  {'about ' * scale_is_guessed}{length:g} m"
    axes.text(left + length, near + 1.5 * margin, label, verticalalignment="center", fontsize=12)
    axes.set(
        xlim=(left - margin, right + margin), ylim=(near + 3 * margin, far - margin), xlabel="x (m)", ylabel="z (m)"
    )
    axes.set_title(f"From above, cut at a height of {cut:.2g} m" if np.isfinite(cut) else "From above")
    figure.savefig(path, pil_kwargs={"compress_level": 1})


def _round_length(most: float) -> float:
    decade = 10.0 ** np.floor(np.log10(most))
    return float(max(step * decade for step in (1, 2, 5) if step * decade <= most or step == 1))
