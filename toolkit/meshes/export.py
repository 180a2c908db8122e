"""From a trained field to a mesh file in the input's coordinates."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import trimesh
from accelerate import Accelerator
from scipy.spatial import KDTree

from toolkit.common.errors import InputError
from toolkit.common.progress_bars import progress_bar
from toolkit.common.sharing import on_main_process, place_among_processes, share_work
from toolkit.meshes.coloring import Painter, color_vertices
from toolkit.meshes.drawing import save_mesh_views
from toolkit.meshes.extraction import corners_among, extract_surface, in_largest_components, keep_faces
from toolkit.meshes.field import Field
from toolkit.meshes.files import check_mesh_path, save_mesh
from toolkit.meshes.guesses import is_guessed, supported_faces
from toolkit.meshes.settings import MAX_RESOLUTION, MeshSettings
from toolkit.meshes.visibility import seen_faces
from toolkit.scenes.scene import Scene
from toolkit.training.report.mesh_view import read_mesh

_VERTICES_PER_CHUNK = 2**15


class NoSurfaceError(InputError):
    """The field has no surface to mesh, which early in a run is no reason to stop."""


def mesh_resolution(scene: Scene, settings: MeshSettings) -> int:
    """The mesh's cells along the longest side of the scene's box. Too many are refused."""
    side, cell_size = np.ptp(scene.box, axis=0).max(), settings.cell_size
    if cell_size is None or cell_size == "auto":
        return min(round(side / scene.cell), MAX_RESOLUTION) if cell_size and scene.cell else settings.resolution
    if (cells := max(round(side * scene.scale / cell_size), 8)) > MAX_RESOLUTION:
        raise InputError(
            f"mesh.cell_size gives {cells} cells along the scene, and the limit is {MAX_RESOLUTION}. "
            "It is in the input's units. Raise it."
        )
    return cells


@torch.no_grad()
def export_mesh(
    path: Path,
    field: Field,
    scene: Scene,
    settings: MeshSettings,
    views_path: Path | None = None,
    accelerator: Accelerator | None = None,
    earlier: Path | None = None,
) -> trimesh.Trimesh:
    """Write the surface with vertex colours and normals as PLY, OBJ or GLB, and return it.

    `views_path` also gets shaded views, with viewpoint.json beside it. Without the scene's photos, an `earlier` mesh
    gives the colours. With an `accelerator`, call it on all processes, which share the work.
    """
    on_main_process(accelerator, lambda: bool(check_mesh_path(path, scene.has_photos)))
    mesh, cell = seen_surface(field, scene, settings, accelerator)
    if scene.has_photos:
        mesh.visual.vertex_colors = on_main_process(accelerator, lambda: _photo_colors(mesh, cell, scene))  # type: ignore[union-attr]
    elif earlier is not None:
        take_colors(mesh, cell, earlier, scene)

    # `mesh.copy()` would also work out a colour for each face.
    colors = np.array(mesh.visual.vertex_colors)  # type: ignore[union-attr]
    placed = trimesh.Trimesh(np.array(mesh.vertices), np.array(mesh.faces), vertex_colors=colors, process=False)
    placed.vertex_attributes.update(mesh.vertex_attributes)
    placed.apply_transform(scene.to_world)
    placed.vertex_normals = trimesh.unitize(mesh.vertex_normals @ np.linalg.inv(scene.to_world[:3, :3]))  # type: ignore[method-assign]
    on_main_process(accelerator, lambda: save_mesh(path, placed, scene.has_photos))
    if views_path is not None:
        on_main_process(accelerator, lambda: save_mesh_views(views_path, mesh, scene))
    return placed


@torch.no_grad()
def seen_surface(
    field: Field, scene: Scene, settings: MeshSettings, accelerator: Accelerator | None
) -> tuple[trimesh.Trimesh, float]:
    """The mesh in the scene's cube, with the field's normals and colours; and its cell."""
    box, start = settings.bounds_scale * scene.box, field.start
    resolution = mesh_resolution(replace(scene, box=box, cell=start.cell if start else None), settings)
    mesh = extract_surface(field.distance, box, resolution, field.device, accelerator)
    if scene.sphere and len(mesh.faces):  # no ray has been outside it
        mesh = keep_faces(mesh, corners_among(mesh.faces, np.linalg.norm(mesh.vertices, axis=1) >= 1) == 0)
    if settings.cull and len(mesh.faces):
        views = settings.min_views or (2 if start and "sensor_depth" not in scene.maps else 1)  # one prior is unchecked
        are_seen = partial(
            seen_faces, frames=scene.frames, tolerance=2 / resolution, accelerator=accelerator, views=views
        )
        whole = "prior_depth" in scene.maps or ("object_mask" in scene.maps and "sensor_depth" not in scene.maps)
        kept = supported_faces(mesh, start, scene.camera_centres, are_seen, whole) if start else are_seen(mesh)
        mesh = keep_faces(mesh, kept)
    if start and not settings.guesses and len(mesh.faces):
        mesh = keep_faces(mesh, corners_among(mesh.faces, is_guessed(np.asarray(mesh.vertices), start)) == 0)
    if settings.components and len(mesh.faces):
        mesh = keep_faces(mesh, in_largest_components(mesh, settings.components))
    if not len(mesh.faces):
        raise NoSurfaceError(
            "The SDF crosses zero nowhere that a camera sees, so there is no mesh. "
            "Check the scene with the inspect verb, or start a run with more steps."
        )

    def shade(points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        bar.update(place_among_processes(accelerator)[1])
        colors, normals = field.shade(points.to(field.device))
        return (colors * 255).round().byte().cpu(), normals.cpu()

    chunks = torch.tensor(np.asarray(mesh.vertices), dtype=torch.float32).split(_VERTICES_PER_CHUNK)
    with progress_bar(title="shading", total=len(chunks), leave=False, delay=2) as bar:
        shaded = share_work(accelerator, shade, chunks)
    colors, normals = (torch.cat(parts).numpy() for parts in zip(*shaded, strict=True))
    mesh.visual.vertex_colors = colors  # type: ignore[union-attr]
    mesh.vertex_normals = normals  # type: ignore[method-assign]
    if start:
        mesh.vertex_attributes["guessed"] = is_guessed(np.asarray(mesh.vertices), start).astype(np.uint8)
    return mesh, float(np.ptp(box, axis=0).max() / resolution)


def take_colors(mesh: trimesh.Trimesh, cell: float, earlier: Path, scene: Scene) -> None:
    """From an earlier mesh of the run, wherever that is near. It may hold all that is left of the photos."""
    with suppress(InputError):  # it may have gone too
        vertices, _, colors, _ = read_mesh(earlier)
        spacing = np.median(KDTree(vertices).query(vertices[:: len(vertices) // 500 + 1], 2)[0][:, 1]) / scene.scale
        tree = KDTree(trimesh.transform_points(vertices, np.linalg.inv(scene.to_world)))
        distances, nearest = tree.query(mesh.vertices, distance_upper_bound=3 * max(cell, spacing))
        mesh.visual.vertex_colors[distances < np.inf, :3] = colors[nearest[distances < np.inf]]  # type: ignore[union-attr]


def _photo_colors(mesh: trimesh.Trimesh, cell: float, scene: Scene) -> np.ndarray:
    color_vertices(mesh, Painter(mesh, scene.frames, cell, align=False))
    return np.asarray(mesh.visual.vertex_colors)  # type: ignore[union-attr]
