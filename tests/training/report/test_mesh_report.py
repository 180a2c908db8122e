"""The report of a run that has a mesh: an analytic room, in a world that is turned, scaled and far away."""

import json
import os
import re
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from markupsafe import Markup
from scipy.spatial.transform import Rotation

from tests.browser import browser, needs_chromium
from tests.helpers import wait_until
from toolkit.commands.reporting import report_runs
from toolkit.meshes import drawing
from toolkit.meshes.assets.files import AssetFiles
from toolkit.meshes.assets.previews import show_in_report
from toolkit.meshes.assets.upright import Placement
from toolkit.meshes.files import write_mesh
from toolkit.scenes.files.matrices import affine
from toolkit.scenes.frames import Frame
from toolkit.scenes.scene import Scene
from toolkit.training.report import mesh_view, notebook_html
from toolkit.training.report.mesh_view import MeshView
from toolkit.training.report.records import read_runs

SIDES = np.array([1.6, 0.8, 1.2])  # in the cube, with y up
RED, GREEN = np.array([-0.4, -0.39, -0.2]), np.array([0.3, -0.2, 0.1])  # two marks, of which the second hovers
TO_WORLD = affine(2.5 * Rotation.from_rotvec([0.9, -0.4, 2]).as_matrix(), np.array([450_000.0, 5_400_000, 300]))
ODD_NAME = "<img src=x onerror=document.title='ran'> &amp;"
RUN = Path("run")


def room(similarity=None):
    """Grey and facing inwards, with the marks. The wall at -z is guessed: 1.28 of the 8.32 in all."""
    walls = trimesh.creation.box(SIDES)
    walls.invert()
    walls.unmerge_vertices()
    square = 0.025 * np.array([[-1, 0, 1], [1, 0, 1], [1, 0, -1], [-1, 0, -1]])
    vertices = np.concatenate([walls.vertices, RED + square, GREEN + square])
    faces = np.concatenate([walls.faces, *(first + np.array([[0, 1, 2], [0, 2, 3]]) for first in (36, 40))])
    colors = np.array([[128, 128, 128]] * 36 + [[255, 0, 0]] * 4 + [[0, 255, 0]] * 4, np.uint8)
    mesh = trimesh.Trimesh(vertices, faces, vertex_colors=colors, process=False)
    mesh.vertex_attributes["guessed"] = np.uint8(mesh.vertex_normals[:, 2] > 0.9)
    return mesh if similarity is None else mesh.apply_transform(similarity)


def write_run(monkeypatch, metric=True):
    """The cameras look down and askew, so their axes are not the room's. The first stands on the red mark."""
    turn = Rotation.from_euler("YX", [20, 155], degrees=True).as_matrix()
    centres = {"a": RED, "b": [0.4, 0.1, 0.4], "c": [0, 0.1, 0.4], ODD_NAME: [0, 0.1, 0], "unlisted": [0, 0, 0]}
    intrinsics = np.array([[30.0, 0, 20], [0, 30, 15], [0, 0, 1]])
    frames = [Frame(name, (30, 40), intrinsics, affine(turn, np.array(at)), None) for name, at in centres.items()]
    scene = Scene(frames, frames[:3], frames[3:4], frozenset(), "room", np.outer([-0.5, 0.5], SIDES), TO_WORLD)
    scene = replace(scene, metric=metric, left_out=(("with no pose", ["x.jpg", "y.jpg"]),))
    (RUN / "previews").mkdir(parents=True)
    (RUN / "summary.json").write_text(json.dumps({"status": "finished", "step": 1, "seconds": 1, "metrics": {}}))
    (RUN / "metrics.jsonl").write_text('{"step": 1, "loss": 0.5}\n')
    write_mesh(RUN / "mesh.ply", room(TO_WORLD))
    monkeypatch.setattr(drawing, "shaded_view", lambda *_: [np.zeros((4, 4, 3), np.uint8)] * 2)
    drawing.save_mesh_views(RUN / "previews/mesh.png", room(), scene)
    report_runs([RUN], None)
    return scene


def export(path, scene, metres):
    """`metres` per unit of the cube."""
    placement = Placement(affine(metres * np.eye(3), np.array([0, 0.4 * metres, 0])), "gravity", "a guess")
    files = AssetFiles(Path(path), True)
    files.plan.parent.mkdir(exist_ok=True)
    files.plan.write_bytes((RUN / "previews/mesh.png").read_bytes())
    show_in_report(RUN, room(placement.from_cube), files, scene, placement)
    files.plan.unlink()


def text_of(html):
    return Markup(re.sub("<style>.*?</style>", "", html, flags=re.DOTALL)).striptags()


@pytest.mark.parametrize(("metric", "unit"), [(True, "metres"), (False, "input units")])
def test_the_report_and_a_notebook_lead_with_the_size_the_photos_and_the_guessed_share(monkeypatch, metric, unit):
    write_run(monkeypatch, metric)
    parts = (
        f"4 wide, 2 high and 3 deep, in {unit}",
        "3 used, 4 left out",
        f"1 held out to score the renders (data.held_out): {ODD_NAME}",
        "1 not listed in data.frames: unlisted",
        "2 with no pose: x.jpg, y.jpg",
        "15.4% of the area",
        "mesh.ply",
        "loss",
    )
    for html in ((RUN / "report.html").read_text(), notebook_html(read_runs([RUN])[0])):
        assert re.search(".*".join(map(re.escape, parts)), text_of(html)) and "<iframe" in html


def test_each_export_is_listed_by_its_name_and_only_the_newest_are_drawn(monkeypatch):
    scene = write_run(monkeypatch)
    for metres, path in enumerate(["run/asset.glb", "run/b.stl", f"{ODD_NAME}.glb", "other/b.stl", "run/b.stl"], 1):
        for earlier in RUN.glob("previews/asset*.glb"):  # a file system's clock may be coarse
            os.utime(earlier, (0, earlier.stat().st_mtime - 10))
        export(path, scene, metres)
    html = (RUN / "report.html").read_text()
    listed = re.findall(r"(?:Exports|Floor plan \S+) (.+?) ([\d.]+) wide", text_of(html))
    assert listed == [("b.stl", "8"), (f"{Path.cwd()}/other/b.stl", "6.4"), (f"{Path.cwd()}/{ODD_NAME}.glb", "4.8")]
    assert "<li>asset.glb</li>" in html and html.count("<iframe") == 4


def test_an_earlier_releases_previews_still_show(monkeypatch):
    write_run(monkeypatch)
    axes = json.loads((viewpoint := RUN / "previews/viewpoint.json").read_text())
    viewpoint.write_text(json.dumps({name: axes[name] for name in ("right", "up", "back")}))
    write_mesh(RUN / "previews/asset.glb", room())
    report_runs([RUN], None)
    html = (RUN / "report.html").read_text()
    assert "3 deep, in input units" in text_of(html) and "Exports asset.glb" in text_of(html)
    np.testing.assert_allclose(MeshView(RUN / "previews/asset.glb", RUN).extents, SIDES, rtol=1e-6)


def test_an_stl_in_millimetres_is_measured_in_the_metres_that_known_length_takes():
    to_file = np.array([[1000.0, 0, 0, 0], [0, 0, -1000, 0], [0, 1000, 0, 0], [0, 0, 0, 1]])
    room(to_file).export("a.stl")
    matrices = {"input_to_file": to_file.tolist(), "input_to_upright": np.eye(4).tolist()}
    Path("a.stl.transform.json").write_text(json.dumps(matrices))
    assert MeshView(Path("a.stl"), RUN).dimensions == "1.6 wide, 0.8 high and 1.2 deep, in metres"


@pytest.mark.parametrize("far", [False, True])
def test_mesh_files_keep_what_was_guessed(far):
    mesh = room(TO_WORLD if far else None)
    marks = mesh.vertex_attributes["guessed"]
    write_mesh(Path("a.ply"), mesh)
    header, _, body = Path("a.ply").read_bytes().partition(b"end_header\n")
    columns = re.findall(r"property (\w+) (\w+)\n", header.decode())
    types = {"double": "<f8", "float": "<f4", "uchar": "u1", "uint8": "u1"}
    vertices = np.frombuffer(body, [(name, types[kind]) for kind, name in columns], len(marks))
    assert (vertices["guessed"] == marks).all() and vertices["x"].itemsize == (8 if far else 4)

    write_mesh(Path("a.glb"), mesh)
    content = Path("a.glb").read_bytes()
    tree = json.loads(content[20 : (end := 20 + struct.unpack("<I", content[12:16])[0])])
    accessor = tree["accessors"][tree["meshes"][0]["primitives"][0]["attributes"]["_GUESSED"]]
    start = tree["bufferViews"][accessor["bufferView"]]["byteOffset"]
    assert (accessor["type"], accessor["componentType"], start % 4) == ("SCALAR", 5126, 0)  # floats
    assert (np.frombuffer(content, "<f4", accessor["count"], end + 8 + start) == marks).all()

    del mesh.vertex_attributes["guessed"]
    for path in (Path("a.ply"), Path("a.glb")):
        assert MeshView(path, RUN).guessed_share == pytest.approx(1.28 / 8.325, abs=1e-5)
        write_mesh(path, mesh)
        assert MeshView(path, RUN).guessed_share is None


class Viewer:
    """A frame of the page. It finds the marks in screenshots, so it shares no geometry with the script."""

    def __init__(self, page, index):
        self.page, self._frame = page, f"document.querySelectorAll('iframe')[{index}]"
        page.value(f"{self._frame}.scrollIntoView()")
        self.box = page.value(f"{self._frame}.getBoundingClientRect().toJSON()")
        self.corner = np.array([self.box["x"] + 60, self.box["y"] + 60])

    def of(self, selector, then):
        return self.page.value(f"{self._frame}.contentDocument.querySelector('{selector}').{then}")

    def find(self, color):
        """(N, 2) the pixels of about this colour, as x and y in the page."""
        top = int(self.box["top"])
        pixels = self.page.screenshot()[top : top + self.of("canvas", "clientHeight")].astype(int)
        return np.argwhere(np.abs(pixels - color).max(-1) < 40)[:, ::-1] + [0.5, top + 0.5]

    def zoom_in(self):
        drawn = self.of("canvas", "dataset.drawn")
        self.page.scroll(self.corner.tolist(), -100)
        wait_until(lambda: self.of("canvas", "dataset.drawn") != drawn, lambda: self.page.complaints, 30)

    def measure(self):
        self.page.click(self.corner.tolist())  # beside the mesh, which clears the ruler
        assert self.of("output", "textContent") == ""
        self.ends = [self.find(color).mean(0) for color in ((255, 0, 0), (0, 255, 0))]
        for end in self.ends:
            self.page.click(end.tolist())
        number, _, unit = self.of("output", "textContent").partition(" ")
        return float(number), unit


@needs_chromium
def test_a_browser_measures_a_known_length_and_draws_the_cameras_and_the_guesses(monkeypatch):
    export(f"{ODD_NAME}.glb", write_run(monkeypatch, metric=False), 0.3)
    with browser() as page:
        page.open(RUN / "report.html", (900, 600))
        assert page.value("document.title") == "run" and page.value("document.body.innerText").count(ODD_NAME) == 2
        for index, scale, unit in ((0, 2.5, "input units"), (1, 0.3, "m")):
            viewer, truth = Viewer(page, index), (pytest.approx(scale * np.linalg.norm(RED - GREEN), rel=0.01), unit)
            assert ("export.known_length" in viewer.of("footer", "innerText")) == (unit == "m")
            if viewer.of("#cameras", "checked"):
                viewer.of("#cameras", "click()")
            assert viewer.measure() == truth
            before = viewer.ends
            page.drag(viewer.corner.tolist(), (viewer.corner + np.array([110, 40])).tolist())
            for _ in range(3):
                viewer.zoom_in()
            assert viewer.measure() == truth
            assert np.linalg.norm(np.subtract(viewer.ends, before), axis=1).min() > 20

            assert viewer.of("#pyramids", "getAttribute('d')") == ""
            page.click(viewer.corner.tolist())
            viewer.of("#cameras", "click()")
            pyramids = re.findall(r"M(?:\S+ ){5}(\S+),(\S+) ", viewer.of("#pyramids", "getAttribute('d')"))
            apex = np.array(pyramids[0], float) + np.array([viewer.box["x"], viewer.box["y"]])
            viewer.of("#cameras", "click()")
            assert len(pyramids) == 3 and apex == pytest.approx(viewer.find((255, 0, 0)).mean(0), abs=1.5)

            tint = 0.35 * 128 + 0.65 * np.array([255, 0, 255])
            assert not len(viewer.find(tint))
            viewer.of("#tinted", "click()")
            assert 5000 < len(viewer.find(tint)) < len(viewer.find((128, 128, 128)))
        assert not page.complaints


def test_a_simplified_mesh_is_measured_before_it_is_simplified(monkeypatch):
    ball = trimesh.creation.icosphere(4)
    ball.vertex_attributes["guessed"] = np.uint8(ball.vertices[:, 1] > 0.5)  # a cap of a quarter of the area
    write_mesh(Path("a.ply"), ball)
    monkeypatch.setattr(mesh_view, "_MAX_FACES", 2000)
    view = MeshView(Path("a.ply"), RUN)
    assert view.guessed_share == pytest.approx(0.25, abs=0.01) and view.extents == pytest.approx([2, 2, 2])
    assert " of 5,120 faces" in view.frame()
