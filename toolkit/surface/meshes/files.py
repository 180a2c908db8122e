"""Mesh files that keep their precision far from the origin. In UTM coordinates float32 has steps of half a metre."""

from pathlib import Path

import numpy as np
import trimesh

FORMATS = (".ply", ".obj", ".glb")
_MAX_ROUNDING = 1e-5  # of the mesh's size


def write_mesh(path: Path, mesh: trimesh.Trimesh) -> None:
    """With vertex colours and normals, in the format that the suffix names. OBJ is text, and has digits enough."""
    suffix, step = path.suffix.lower(), np.spacing(np.float32(np.abs(mesh.bounds).max()))
    if step <= _MAX_ROUNDING * mesh.extents.max() or suffix == ".obj":
        mesh.export(path)
    elif suffix == ".ply":
        _write_ply_of_doubles(path, mesh)
    else:  # glTF has no doubles in its buffers, but a node's transform is JSON
        centre = mesh.bounds.mean(0)
        centred = mesh.copy().apply_translation(-centre)
        centred.vertex_normals = mesh.vertex_normals  # type: ignore[method-assign]
        scene = trimesh.Scene()
        scene.add_geometry(centred, transform=trimesh.transformations.translation_matrix(centre))
        scene.export(path)


def _write_ply_of_doubles(path: Path, mesh: trimesh.Trimesh) -> None:
    """trimesh reads them, but writes float32 alone."""
    vertices = np.empty(len(mesh.vertices), [("position", "<f8", 3), ("normal", "<f4", 3), ("color", "u1", 4)])
    vertices["position"], vertices["normal"] = mesh.vertices, mesh.vertex_normals
    vertices["color"] = mesh.visual.vertex_colors  # type: ignore[union-attr]
    faces = np.empty(len(mesh.faces), [("corners", "u1"), ("indices", "<i4", 3)])
    faces["corners"], faces["indices"] = 3, mesh.faces
    columns = {"double": "x y z", "float": "nx ny nz", "uchar": "red green blue alpha"}
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *(f"property {kind} {name}" for kind, names in columns.items() for name in names.split()),
        f"element face {len(faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    with path.open("wb") as file:
        file.writelines(["\n".join(header).encode(), vertices.data, faces.data])
