"""From a run's coloured surface to its asset."""

from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree

from toolkit.common.errors import InputError
from toolkit.common.progress_bars import busy_with
from toolkit.meshes.assets.decimation import decimate
from toolkit.meshes.assets.files import AssetFiles
from toolkit.meshes.assets.floor_plan import save_floor_plan
from toolkit.meshes.assets.previews import show_in_report
from toolkit.meshes.assets.selection import box_planes, cut, looked_at_object, without_crumbs
from toolkit.meshes.assets.solid import solid_mesh
from toolkit.meshes.assets.texture import textured, vertex_colored
from toolkit.meshes.assets.upright import Placement, around_object, find_placement
from toolkit.meshes.coloring import Painter, color_vertices
from toolkit.meshes.coloring.filling import filled
from toolkit.meshes.field import Field
from toolkit.meshes.files import fits_float32
from toolkit.meshes.settings import ExportSettings
from toolkit.scenes.scene import Scene

_FOR_SLICERS = np.array([[1000.0, 0, 0, 0], [0, 0, -1000, 0], [0, 1000, 0, 0], [0, 0, 0, 1]])  # millimetres, +Z up
_WALL = 0.02  # behind a printed room's surface, as a share of its longest side


def export_asset(
    files: AssetFiles,
    whole: trimesh.Trimesh,
    cell: float,
    field: Field,
    scene: Scene,
    settings: ExportSettings,
    run_folder: Path | None,
    guesses: bool,
) -> list[str]:
    """Write the asset of the `whole` surface, which lies in the cube. Returns what to tell the user.

    Without `guesses`, only an STL is closed.
    """
    placement = find_placement(without_crumbs(whole, 20 * cell), scene, cell, settings)
    kept, planes = _cropped(whole, cell, placement, settings)
    ground, sunk, printed = planes[:0], 0.0, files.format == ".stl"
    if settings.object:
        kept, ground, sunk = looked_at_object(kept, scene.frames, cell)
        if kept.extents.max() > 0.8 * whole.extents.max() and "object_mask" not in scene.maps:
            print("note: the object spans the scene, so it may touch its surroundings. export.crop can cut it free.")
    kind, body = "object" if settings.object else scene.mode, kept
    if closed := printed or (settings.object and guesses):
        wall, faces = _WALL * kept.extents.max() * (kind == "room"), settings.faces if printed else None
        with busy_with("closing the surface"):
            body = solid_mesh(kept, field, np.concatenate([planes, ground]), cell, sunk, wall, faces)
    with busy_with("decimating"):
        asset = body if printed else decimate(body, settings.faces, cell)
    if len(asset.faces) < 4:
        raise InputError("Nothing is left to export. Raise export.faces, or enlarge export.crop.")
    if settings.object:
        placement = around_object(body, placement, ground)

    dense = _marked(body, kept, whole, cell) if closed else whole
    painter = Painter(whole, scene.frames, cell, not printed, ground) if scene.has_photos else None
    if painter and files.format in (".glb", ".obj") and settings.texture_size:
        with busy_with("texturing"):
            asset = textured(asset, dense, painter, settings.texture_size)
    else:
        if painter:
            color_vertices(dense, painter)
        asset = vertex_colored(asset, dense)
    if "guessed" in dense.vertex_attributes:
        nearest = KDTree(dense.vertices).query(asset.vertices)[1]
        asset.vertex_attributes["guessed"] = np.take(dense.vertex_attributes["guessed"], nearest)

    upright, to_file = _moved(asset, placement.from_cube), placement.from_cube
    if settings.frame == "input":
        to_file = scene.to_world
    elif printed:
        to_file = _FOR_SLICERS @ to_file
        to_file[2, 3] -= 1000 * upright.bounds[0, 1]  # onto the printer's bed
    placed = _moved(asset, to_file)
    if printed and not fits_float32(placed):
        raise InputError("The input's coordinates are too far from their origin for an STL. Use export.frame=upright.")

    from_input, guessed = np.linalg.inv(scene.to_world), placement.scale_from.startswith("a guess")
    matrices = {"input_to_file": to_file @ from_input, "input_to_upright": placement.from_cube @ from_input}
    sources = {"up_from": placement.up_from, "scale_from": placement.scale_from}
    transform = {name: each.tolist() for name, each in matrices.items()} | sources
    with busy_with("writing"):
        size = files.write(
            placed, settings.unlit, transform, lambda path: save_floor_plan(path, upright, kind == "room", guessed)
        )
        if run_folder:
            show_in_report(run_folder, upright, files, scene, placement)
    frame = ["The file itself has the input's axes and units."] * (settings.frame == "input")
    ends = [f"The floor plan is {files.plan}", f"The asset is {files.path}"]
    return [*_describe(upright, placement, size, guessed), *frame, *ends]


def _cropped(
    mesh: trimesh.Trimesh, cell: float, placement: Placement, settings: ExportSettings
) -> tuple[trimesh.Trimesh, np.ndarray]:
    """The surface without crumbs and within the crop box, and the planes (P, 4) at which it was cut."""
    planes = np.empty((0, 4))
    mesh = without_crumbs(mesh, settings.crumb_cells * cell)
    if settings.crop:
        planes, bounds = box_planes(settings.crop, placement.from_cube), _moved(mesh, placement.from_cube).bounds
        if not len((mesh := cut(mesh, planes)).faces):
            corners = bounds.ravel().round(2).tolist()
            raise InputError(f"export.crop holds none of the surface, which fills {corners} in metres.")
    return (without_crumbs(mesh, settings.crumb_cells * cell) if len(planes) else mesh), planes


def _marked(body: trimesh.Trimesh, kept: trimesh.Trimesh, whole: trimesh.Trimesh, cell: float) -> trimesh.Trimesh:
    """The closed `body` with the colours and the guesses of the `whole` surface. Off the `kept` one, it is a guess."""
    added = np.isinf(KDTree(kept.vertices).query(body.vertices, distance_upper_bound=cell)[0])
    nearest = KDTree(whole.vertices, balanced_tree=False, compact_nodes=False).query(body.vertices, eps=0.3)[1]
    body.visual.vertex_colors = filled(body, whole.visual.vertex_colors[nearest, :3], ~added, cell).round().astype("u1")  # type: ignore[union-attr]
    guessed = whole.vertex_attributes.get("guessed", np.zeros(len(whole.vertices), np.uint8))
    body.vertex_attributes["guessed"] = np.take(guessed, nearest) | added
    return body


def _moved(mesh: trimesh.Trimesh, similarity: np.ndarray) -> trimesh.Trimesh:
    """trimesh's own copy would lose how the texture is to be saved."""
    linear = similarity[:3, :3]
    vertices, normals = mesh.vertices @ linear.T + similarity[:3, 3], trimesh.unitize(mesh.vertex_normals @ linear.T)
    faces = mesh.faces if np.linalg.det(linear) > 0 else mesh.faces[:, ::-1]
    moved = trimesh.Trimesh(vertices, faces, vertex_normals=normals, process=False)
    if isinstance(mesh.visual, trimesh.visual.TextureVisuals):
        moved.visual = trimesh.visual.TextureVisuals(mesh.visual.uv, mesh.visual.material)
    else:
        moved.visual.vertex_colors = mesh.visual.vertex_colors  # type: ignore[union-attr]
    moved.vertex_attributes.update(mesh.vertex_attributes)
    return moved


def _describe(upright: trimesh.Trimesh, placement: Placement, size: int, guessed: bool) -> list[str]:
    width, height, depth = upright.extents
    has_texture = isinstance(upright.visual, trimesh.visual.TextureVisuals)
    texture = " and a texture of {}x{}".format(*upright.visual.material.baseColorTexture.size) if has_texture else ""  # type: ignore[union-attr]
    lines = [
        f"{len(upright.faces):,} faces{texture}, in {size / 1e6:.1f} MB",
        f"{width:.3g} m wide, {height:.3g} m high and {depth:.3g} m deep",
        f"Up comes from {placement.up_from}, and the scale from {placement.scale_from}.",
    ]
    if (marks := upright.vertex_attributes.get("guessed")) is not None:
        share = np.average(np.asarray(marks)[upright.faces].mean(1), weights=upright.area_faces)
        lines.append(f"{share:.0%} of its area is guessed.")
    if guessed:
        lines.append(
            "note: to correct the scale, measure a length in this asset and set export.known_length=[that,true]."
        )
    return lines
