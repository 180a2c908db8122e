"""A mesh that can be turned and measured, in a report or a notebook.

trimesh's own viewer embeds all faces and 600 kB of script, and knows nothing of which way was up in the photos.
"""

import base64
import io
import math
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from markupsafe import Markup
from PIL import Image

from toolkit.common.errors import InputError
from toolkit.common.text import read_json
from toolkit.training.report.records import transform_file
from toolkit.training.report.templating import render

if TYPE_CHECKING:
    from trimesh import Trimesh

VIEWPOINT_FILE = "viewpoint.json"
_MAX_FACES, _MAX_TEXTURE_SIDE = 200_000, 3072
_GREY = (190, 190, 190)


class Texture(NamedTuple):
    uv: np.ndarray  # (V, 2) from the bottom left corner
    image: Image.Image


class MeshView:
    """A notebook displays it. Faces are drawn from the front alone, so a room's near walls do not hide it."""

    def __init__(self, path: Path, run_folder: Path) -> None:
        mesh, viewpoint, beside = _load(path), run_folder / "previews" / VIEWPOINT_FILE, transform_file(path)
        scene: dict[str, Any] = read_json(viewpoint) if viewpoint.is_file() else {}
        asset: dict[str, Any] = read_json(beside) if beside.is_file() else {}
        self._name, self._full_count = path.name, len(mesh.faces)
        self._is_asset = bool(asset) or path == run_folder / "previews/asset.glb"
        self.unit = "m" if self._is_asset or scene.get("metric") else "input units"
        self.scale_from: str = asset.get("scale_from", "")
        self.left_out: list[tuple[str, list[str]]] = scene.get("left_out", [])

        from_input, from_file = np.eye(4), np.eye(4)  # to right, up and back
        if asset:  # in metres, whatever the file's own axes and units
            from_input = np.array(asset["input_to_upright"])
            from_file = from_input @ np.linalg.inv(asset["input_to_file"])
        elif scene and not self._is_asset:
            from_input[:3, :3] = from_file[:3, :3] = scene["right"], scene["up"], scene["back"]
        cameras = np.reshape(scene.get("cameras", []) if asset or not self._is_asset else [], (-1, 5, 3))
        self.cameras = cameras @ from_input[:3, :3].T + from_input[:3, 3]  # (I, 5, 3): the centre and four corners
        self._vertices = np.asarray(mesh.vertices) @ from_file[:3, :3].T + from_file[:3, 3]
        self._faces = np.asarray(mesh.faces)[:, :: 1 if np.linalg.det(from_file) > 0 else -1]
        self.extents = np.ptp(self._vertices, axis=0)

        (colors, self._texture), guessed = _paint(mesh), _guessed(mesh)
        self.guessed_share = None
        if guessed is not None:
            sample = self._faces[:: len(self._faces) // _MAX_FACES + 1]
            areas = _areas(self._vertices[sample])
            self.guessed_share = float(guessed[sample].mean(1) @ areas / (areas.sum() or 1))
        self._colors = np.column_stack([colors, np.zeros(len(colors)) if guessed is None else 255 * guessed])  # (V, 4)
        if len(self._faces) > _MAX_FACES:
            self._vertices, self._faces, self._colors = simplify(self._vertices, self._faces, self._colors, _MAX_FACES)
            self._texture = None

    @property
    def dimensions(self) -> str:
        width, height, depth = (f"{float(f'{side:.3g}'):g}" for side in self.extents)
        return f"{width} wide, {height} high and {depth} deep, in {'metres' if self.unit == 'm' else self.unit}"

    def __repr__(self) -> str:
        return f"<{self._name}: {self._full_count:,} faces>"

    def _repr_html_(self) -> str:
        return str(self.frame())

    def frame(self) -> Markup:
        low, high = np.quantile(self._vertices, [0.002, 0.998], axis=0)  # a stray speck must not shrink the view
        centred = self._vertices - (low + high) / 2
        reach = float(np.abs(centred).max()) or 1.0
        paint, picture = self._colors[:, :3].astype("u1"), ""
        if self._texture:
            paint, image = (
                np.rint(self._texture.uv.clip(0, 1) * 65535).astype("<u2"),
                self._texture.image.convert("RGB"),
            )
            image.thumbnail((_MAX_TEXTURE_SIDE, _MAX_TEXTURE_SIDE))
            image.save(jpeg := io.BytesIO(), "jpeg", quality=88, subsampling=0)
            picture = base64.b64encode(jpeg.getvalue()).decode()
        parts = (
            self._faces.astype("<u4"),
            np.rint(centred / reach * 32767).astype("<i2"),
            paint,
            self._colors[:, 3].astype("u1"),
        )
        packed = base64.b64encode(zlib.compress(b"".join(part.tobytes() for part in parts), 1)).decode()
        radius = float(np.quantile(np.linalg.norm(centred, axis=1), 0.998)) / reach or 1.0
        mesh = {
            "faces": len(self._faces),
            "vertices": len(centred),
            "radius": radius,
            "reach": reach,
            "unit": self.unit,
            "cameras": ((self.cameras - (low + high) / 2) / reach).round(4).tolist(),
            "packed": packed,
            "jpeg": picture,
        }
        count = f"{len(self._faces):,} of " * (len(self._faces) < self._full_count) + f"{self._full_count:,} faces"
        page = render("mesh_view.html", title=self._name, mesh=mesh, count=count, view=self, is_asset=self._is_asset)
        return render("mesh_frame.html", title=self._name, page=page)


def read_mesh(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, Texture | None]:
    """Vertices, faces, the vertices' colours in bytes of sRGB, and any texture."""
    mesh = _load(path)
    return np.asarray(mesh.vertices), np.asarray(mesh.faces), *_paint(mesh)


def _load(path: Path) -> "Trimesh":
    import trimesh  # here, as most runs have no mesh

    try:
        loaded: Any = trimesh.load(path, process=False)  # load_mesh would copy it, which takes longer than reading
        mesh = loaded if isinstance(loaded, trimesh.Trimesh) else trimesh.load_mesh(path, process=False)
    except Exception as error:  # each of its readers raises kinds of its own
        raise InputError(f"{path} cannot be read as a mesh: {error}. Export it again.") from None
    if not len(mesh.faces) or not np.isfinite(mesh.vertices).all():
        raise InputError(f"{path} holds no surface. Export it again.")
    return mesh


def _guessed(mesh: "Trimesh") -> np.ndarray | None:
    """(V,) bool, from a GLB's attribute or a PLY's property."""
    marks = mesh.vertex_attributes.get("_GUESSED")
    if (vertex := mesh.metadata.get("_ply_raw", {}).get("vertex")) and "guessed" in vertex["properties"]:
        marks = vertex["data"]["guessed"]
    return None if marks is None else np.ravel(marks) > 0


def _paint(mesh: "Trimesh") -> tuple[np.ndarray, Texture | None]:
    import trimesh

    visual: Any = mesh.visual
    colors, texture = np.full(mesh.vertices.shape, _GREY), None
    if visual.kind == "vertex":
        colors = visual.vertex_colors
    elif visual.kind == "texture" and (linear := visual.vertex_attributes.get("color")) is not None:  # glTF's
        linear = trimesh.visual.color.to_float(linear)
        colors = np.rint(255 * np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055))
    elif visual.kind == "texture":
        image = getattr(visual.material, "baseColorTexture", None) or getattr(visual.material, "image", None)
        if image and visual.uv is not None:
            colors, texture = trimesh.visual.color.uv_to_color(visual.uv, image), Texture(np.asarray(visual.uv), image)
    return np.asarray(colors)[:, :3], texture


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1) / 2


def simplify(
    vertices: np.ndarray, faces: np.ndarray, colors: np.ndarray, max_faces: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the vertices in each cell of a grid, which grows until few enough faces are left."""
    if len(faces) <= max_faces:
        return vertices, faces, colors
    mean_area = _areas(vertices[faces[:: len(faces) // 2000 + 1]]).mean()
    # A surface keeps about three faces for each cell's worth of area.
    cell = max(math.sqrt(3 * mean_area * len(faces) / max_faces), np.ptp(vertices) / 2**20, 1e-30)
    offsets = vertices - [column.min() for column in vertices.T]
    while True:
        places = (offsets / cell).astype(np.int64)
        _, merged, counts = np.unique(places @ [2**42, 2**21, 1], return_inverse=True, return_counts=True)
        kept = merged[faces]
        a, b, c = kept.T
        kept = kept.compress((a != b) & (b != c) & (c != a), 0)
        if len(kept) <= max_faces:
            break
        cell *= 1.2
    means = np.column_stack([np.bincount(merged, column) for column in (*vertices.T, *colors.T)]) / counts[:, None]
    return means[:, :3], kept, means[:, 3:].round()
