"""Mesh files with their colours, which keep their precision far from the origin.

In UTM coordinates float32 has steps of half a metre.
"""

from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from numpy.typing import ArrayLike
from trimesh.exchange.gltf import export_glb

from toolkit.common.errors import InputError
from toolkit.common.results import Results

FORMATS = (".ply", ".obj", ".glb")
_MAX_ROUNDING = 1e-5  # of the mesh's size
_UNLIT = "KHR_materials_unlit"


def guarded(folder: Path, kind: str, has_photos: bool) -> Results:
    """What is made without the photos must not replace what was made with them, as that cannot be made again."""
    lesser = f"{kind} without photos"
    return Results(folder, kind, lesser=lesser) if has_photos else Results(folder, lesser)


def save_mesh(path: Path | str, mesh: trimesh.Trimesh, with_photos: bool = True) -> None:
    """Write .ply, .obj or .glb, with any vertex colours. It replaces only an unedited mesh that it wrote."""
    with check_mesh_path(path := Path(path), with_photos).writing(path) as partial:
        write_mesh(partial, mesh)


def check_mesh_path(path: Path, has_photos: bool) -> Results:
    if path.suffix.lower() not in FORMATS or path.is_dir():
        raise InputError(f"Cannot write a mesh as {path}. Name a file that ends in {', '.join(FORMATS)}.")
    (results := guarded(path.parent, "mesh", has_photos)).check(path)
    return results


def write_points(path: Path, points: np.ndarray, normals: np.ndarray, colors: np.ndarray) -> None:
    """A PLY cloud of points (N, 3) with their normals and RGB bytes."""
    rgba = np.pad(colors, [(0, 0), (0, 1)], constant_values=255)
    _write_ply_of_doubles(path, points, normals, rgba, np.zeros((0, 3)))


def write_mesh(path: Path, mesh: trimesh.Trimesh) -> None:
    """With vertex colours and normals, in the format that the suffix names. OBJ is text, and has digits enough.

    PLY and GLB also hold the vertex attribute `guessed`, if the mesh has it.
    """
    if path.suffix.lower() == ".glb":
        path.write_bytes(as_glb(mesh))
    elif path.suffix.lower() == ".ply" and not fits_float32(mesh):
        rgba, guessed = mesh.visual.vertex_colors, mesh.vertex_attributes.get("guessed")  # type: ignore[union-attr]
        _write_ply_of_doubles(path, mesh.vertices, mesh.vertex_normals, rgba, mesh.faces, guessed)
    else:
        mesh.export(path)


def fits_float32(mesh: trimesh.Trimesh) -> bool:
    return bool(np.spacing(np.float32(np.abs(mesh.bounds).max())) <= _MAX_ROUNDING * mesh.extents.max())


def as_glb(mesh: trimesh.Trimesh, unlit: bool = False) -> bytes:
    """With the mesh's texture or its vertex colours. Without a material, glTF would make it a metal."""
    offset = np.zeros(3) if fits_float32(mesh) else mesh.bounds.mean(0)  # buffers have no doubles, but a node is JSON
    stored = trimesh.Trimesh(mesh.vertices - offset, mesh.faces, process=False)
    normals = np.asarray(mesh.vertex_normals)
    stored.vertex_normals = np.where(normals.any(1, keepdims=True), normals, [0, 1, 0])  # type: ignore[method-assign]
    if isinstance(mesh.visual, trimesh.visual.TextureVisuals):
        stored.visual = trimesh.visual.TextureVisuals(mesh.visual.uv, mesh.visual.material)
    else:  # as floats, since bytes of linear light would band in the shadows
        stored.vertex_attributes["_LINEAR"] = _to_linear(mesh.visual.vertex_colors[:, :3])  # type: ignore[union-attr]
    if "guessed" in mesh.vertex_attributes:  # as floats, since glTF aligns each vertex's value to four bytes
        stored.vertex_attributes["_GUESSED"] = np.asarray(mesh.vertex_attributes["guessed"], np.float32)

    def complete(tree: dict[str, Any]) -> None:
        (primitive,) = tree["meshes"][0]["primitives"]
        material: dict[str, Any] = {"pbrMetallicRoughness": {"metallicFactor": 0.0, "roughnessFactor": 1.0}}
        if "_LINEAR" in primitive["attributes"]:
            primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop("_LINEAR")
        else:
            material["pbrMetallicRoughness"]["baseColorTexture"] = {"index": 0}
        if unlit:
            material["extensions"], tree["extensionsUsed"] = {_UNLIT: {}}, [_UNLIT]
        primitive["material"], tree["materials"] = 0, [material]

    scene = trimesh.Scene()
    scene.add_geometry(stored, "surface", "surface", transform=trimesh.transformations.translation_matrix(offset))
    return export_glb(scene, include_normals=True, tree_postprocessor=complete)


def _to_linear(srgb: np.ndarray) -> np.ndarray:
    levels = np.arange(256) / 255
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4).astype(np.float32)[srgb]


def _write_ply_of_doubles(
    path: Path,
    positions: np.ndarray,
    normals: np.ndarray,
    rgba: np.ndarray,
    triangles: np.ndarray,
    guessed: ArrayLike | None = None,
) -> None:
    """trimesh reads them, but writes float32 alone."""
    paint, mark = (rgba, "") if guessed is None else (np.column_stack([rgba, guessed]), " guessed")
    vertices = np.empty(len(positions), [("position", "<f8", 3), ("normal", "<f4", 3), ("paint", "u1", paint.shape[1])])
    vertices["position"], vertices["normal"], vertices["paint"] = positions, normals, paint
    faces = np.empty(len(triangles), [("corners", "u1"), ("indices", "<i4", 3)])
    faces["corners"], faces["indices"] = 3, triangles
    columns = {"double": "x y z", "float": "nx ny nz", "uchar": f"red green blue alpha{mark}"}
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *(f"property {kind} {name}" for kind, names in columns.items() for name in names.split()),
        *[f"element face {len(faces)}", "property list uchar int vertex_indices"] * bool(len(faces)),
        "end_header\n",
    ]
    with path.open("wb") as file:
        file.writelines(["\n".join(header).encode(), vertices.data, faces.data])
