"""An asset's file, and those that lie beside it."""

import os
import re
import zlib
from pathlib import Path

import trimesh
from trimesh.exchange.obj import export_obj

from toolkit.common.errors import InputError
from toolkit.surface.meshes.files import as_glb, guarded, write_mesh

FORMATS = (".glb", ".obj", ".ply", ".stl")
_LONGEST_NAME = 200


class AssetFiles:
    """Refuses at once a place that it could not write to later."""

    def __init__(self, path: Path, has_photos: bool) -> None:
        self.path, self.format = path, path.suffix.lower()
        if len(os.fsencode(path.name)) > _LONGEST_NAME:
            raise InputError(f"out's name leaves no room for the files beside it. Keep it to {_LONGEST_NAME} bytes.")
        if self.format not in FORMATS or path.is_dir():
            raise InputError(f"Cannot export to {path}. Set out to a file that ends in {', '.join(FORMATS)}.")
        self.plan, self.transform = (path.with_name(f"{path.name}.{end}") for end in ("plan.png", "transform.json"))
        # An OBJ names its material in a line of text, where readers stumble over spaces and more.
        name = re.sub(r"[^\w.-]", "_", path.stem, flags=re.ASCII)
        self._material = name if name == path.stem else f"{name}-{zlib.crc32(os.fsencode(path.stem)):08x}"
        self._beside = [path.with_name(self._material + end) for end in (".mtl", ".texture.jpg")]
        self.results = guarded(path.parent, "asset", has_photos)
        self.results.check(path, self.plan, self.transform, *self._beside * (self.format == ".obj"))

    def write(self, mesh: trimesh.Trimesh, unlit: bool) -> int:
        """Returns the bytes that the asset takes."""
        written = [self.path]
        with self.results.writing(self.path) as partial:
            if self.format == ".glb":
                partial.write_bytes(as_glb(mesh, unlit))
            elif self.format == ".stl":
                mesh.export(partial)
            elif isinstance(mesh.visual, trimesh.visual.TextureVisuals):
                self._write_obj(partial, mesh, mesh.visual)
                written += self._beside
            else:
                write_mesh(partial, mesh)
        return sum(path.stat().st_size for path in written)

    def _write_obj(self, path: Path, mesh: trimesh.Trimesh, visual: trimesh.visual.TextureVisuals) -> None:
        image, name = visual.material.baseColorTexture, self._material
        library, texture = self._beside
        with self.results.writing(texture) as partial:
            image.save(partial)
        with self.results.writing(library) as partial:
            partial.write_text(f"newmtl {name}\nKa 0 0 0\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd {texture.name}\n")
        named = trimesh.visual.TextureVisuals(visual.uv, trimesh.visual.material.SimpleMaterial(name=name))
        bare = trimesh.Trimesh(mesh.vertices, mesh.faces, None, mesh.vertex_normals, visual=named, process=False)
        path.write_text(export_obj(bare, include_normals=True, mtl_name=library.name, header=None, digits=6))
