import errno
import io
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from scipy.spatial import KDTree

import toolkit
from recipes import ndsdf
from tests.browser import browser, needs_chromium
from tests.helpers import ROOT, assert_identical, fork
from tests.surface import papered_room as room
from tests.surface.scenes_on_disk import SIMILARITY, edit
from toolkit import InputError
from toolkit.training.report.mesh_view import read_mesh

SMALL = "steps=1 optimizer.lr=1e-9 batch_size=4 rays_per_image=32 grid.log2_rows=10 sampler.cached.resolution=16"
SMALL += " run.trackers=[] data.fusion.cell_size=0.1 data.fusion.thin_parts=false preview_downscale=8"
METRES = np.linalg.norm(SIMILARITY[:3, 0])  # per unit of the room


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The room in a turned world, with its scene beside it."""
    folder = tmp_path_factory.mktemp("export")
    room.write(folder / "scene", sensor_factor=1)
    edit(folder / "scene/meta_data.json", lambda c: c.update(worldtogt=SIMILARITY.tolist(), metric=True))
    words = [*SMALL.split(), f"data.path={folder / 'scene'}", f"run.dir={folder / 'run'}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        ndsdf.train(toolkit.load_config(ndsdf.Config, words))
    return folder


@pytest.fixture(autouse=True)
def own_copy(isolated, trained):
    shutil.copytree(trained / "run", "run")


@pytest.fixture
def without_scene(trained):
    (trained / "scene").rename(trained / "moved")
    yield
    (trained / "moved").rename(trained / "scene")


def call(verb, *words):
    verb(toolkit.load_config(ndsdf.Config, ["run.dir=run", "export.faces=3000", *words], trained=True))


def glb_tree(path):
    content = Path(path).read_bytes()
    return json.loads(content[20 : 20 + struct.unpack("<I", content[12:16])[0]])


def in_room(points):
    return trimesh.transform_points(points, np.linalg.inv(SIMILARITY))


def test_the_asset_is_upright_in_metres_textured_and_in_the_report(capsys):
    call(ndsdf.export)
    asset, said = trimesh.load_mesh("run/asset.glb", process=False), capsys.readouterr().out
    assert f"{len(asset.faces):,} faces and a texture" in said and 2500 < len(asset.faces) <= 3000
    assert f"{asset.extents[0]:.3g} m wide" in said and "a guess" not in said
    np.testing.assert_allclose(asset.extents[::2], 1.8 * METRES, rtol=0.03)
    level = asset.face_normals[:, 1] > 0.999
    assert asset.area_faces[level & (np.abs(asset.triangles_center[:, 1]) < 0.02)].sum() > 2 * METRES**2
    to_file = np.array(json.loads(Path("run/asset.glb.transform.json").read_text())["input_to_file"])
    points = in_room(trimesh.transform_points(asset.vertices, np.linalg.inv(to_file)))
    assert np.median(np.abs(room.distance(points))) < 0.005

    colors = trimesh.visual.color.uv_to_color(asset.visual.uv, asset.visual.material.baseColorTexture)[:, :3]
    np.testing.assert_allclose(np.median(colors, 0), 255 * 0.65 * np.array([1, 0.9, 0.8]), atol=4)
    tree = glb_tree("run/asset.glb")
    (material,) = tree["materials"]
    assert material["pbrMetallicRoughness"]["metallicFactor"] == 0 and tree["images"][0]["mimeType"] == "image/jpeg"
    assert list(material["extensions"]) == tree["extensionsUsed"] == ["KHR_materials_unlit"]
    content = Path("run/asset.glb").read_bytes()
    jpeg = Image.open(io.BytesIO(content[content.index(b"\xff\xd8\xff\xe0") :]))
    assert max(jpeg.quantization[0]) < 25  # Pillow's default quality has steps of 61
    assert np.asarray(Image.open("run/asset.glb.plan.png")).std() > 20
    page = Path("run/report.html").read_text()
    assert "asset.glb" in page and "floor-plan.png" in page


@needs_chromium
def test_a_browser_draws_the_reports_texture():
    call(ndsdf.export, "export.faces=300")
    with browser() as page:
        page.open("run/report.html")
        page.value("document.querySelector('iframe').scrollIntoView()")
        box = page.value("document.querySelector('iframe').getBoundingClientRect().toJSON()")
        pixels = page.screenshot()[int(box["top"]) : int(box["bottom"]) - 40, int(box["left"]) : int(box["right"])]
        assert not page.complaints
    drawn = pixels[pixels[..., 0].astype(int) > pixels[..., 2].astype(int) + 10][:, :3]
    np.testing.assert_allclose(np.median(drawn, 0), 255 * 0.65 * np.array([1, 0.9, 0.8]), atol=6)
    assert len(drawn) > 20_000 and drawn[:, 0].std() > 8


def test_an_obj_with_an_odd_name_finds_its_texture_and_keeps_the_inputs_frame():
    call(ndsdf.export, "out=my room #2é.obj", "export.frame=input", "export.texture_size=256")
    asset = trimesh.load_mesh("my room #2é.obj")
    assert np.median(np.abs(room.distance(in_room(asset.vertices)))) < 0.005
    assert max(asset.visual.material.image.size) <= 256 and asset.visual.material.diffuse[0] == 255
    (texture,) = Path().glob("my_room__2_-*.texture.jpg")
    texture.write_bytes(b"retouched")
    with pytest.raises(InputError, match="has been changed"):
        call(ndsdf.export, "out=my room #2é.obj")


def test_an_obj_and_its_texture_are_replaced_together_or_not_at_all(monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in Path("asset").iterdir() if "results" not in path.name}

    def on_a_full_disk(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    words = "out=asset/a.obj", "mesh.cell_size=0.2"
    call(ndsdf.export, *words, "export.texture_size=256")
    before = files()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr("toolkit.meshes.assets.files.export_obj", on_a_full_disk)
        call(ndsdf.export, *words, "export.texture_size=256", "export.faces=200")
    assert files() == before and {"a.mtl", "a.texture.jpg"} < before.keys()
    call(ndsdf.export, *words, "export.texture_size=null")
    assert files().keys() == {"a.obj", "a.obj.plan.png", "a.obj.transform.json"}


def test_another_mesh_of_the_same_name_leaves_the_picture_of_the_runs_own():
    before = Path("run/previews/mesh.png").read_bytes()
    call(ndsdf.mesh, "out=mesh.ply", "mesh.resolution=12")
    assert Path("run/previews/mesh.png").read_bytes() == before != Path("run/previews/other-mesh.png").read_bytes()


def test_a_glb_has_linear_vertex_colours_and_no_metal():
    call(ndsdf.mesh, "out=whole.glb")
    call(ndsdf.export, "out=few.glb", "export.texture_size=null", "export.unlit=false")
    srgb = trimesh.load("run/mesh.ply", process=False).visual.vertex_colors[:, :3]
    linear = trimesh.load_mesh("whole.glb", process=False).visual.vertex_attributes["color"]
    np.testing.assert_allclose(linear[srgb == 128], 0.21586, atol=1e-5)
    assert (srgb == 128).any() and (read_mesh(Path("whole.glb"))[2] == srgb).all()
    for tree in map(glb_tree, ("whole.glb", "few.glb")):
        assert tree["materials"] == [{"pbrMetallicRoughness": {"metallicFactor": 0, "roughnessFactor": 1}}]
        assert "COLOR_0" in tree["meshes"][0]["primitives"][0]["attributes"]


def test_the_object_prints_in_millimetres_on_the_bed():
    call(ndsdf.export, "out=ball.stl", "export.object=true", "mesh.cell_size=0.05")
    ball = trimesh.load("ball.stl")
    assert ball.is_volume and ball.bounds[0, 2] == pytest.approx(0, abs=1e-3)
    np.testing.assert_allclose(ball.extents[:2], 2000 * room.BALL_RADIUS * METRES, rtol=0.1)


def test_an_object_is_closed_and_says_where(capsys):
    call(ndsdf.export, "out=ball.ply", "export.object=true", "mesh.cell_size=0.05")
    ball = trimesh.load("ball.ply", process=False)
    guessed = ball.metadata["_ply_raw"]["vertex"]["data"]["guessed"].ravel()
    heights = ball.vertices[:, 1] / ball.extents[1]
    assert ball.is_volume and guessed[heights < 0.02].all() and not guessed[heights > 0.5].any()
    share = np.average(guessed[ball.faces].mean(1), weights=ball.area_faces)
    assert f"{share:.0%} of its area is guessed" in capsys.readouterr().out
    call(ndsdf.export, "out=open.ply", "export.object=true", "mesh.cell_size=0.05", "mesh.guesses=false")
    assert not trimesh.load("open.ply").is_watertight and "\n0% of its area" in capsys.readouterr().out


def test_a_crop_and_a_known_length_act_in_the_assets_own_coordinates():
    call(ndsdf.export, "out=part.ply", "export.crop=[-0.5,-1,0.2,0.4,0.1,1]", "export.known_length=[2,1]")
    np.testing.assert_allclose(trimesh.load("part.ply").bounds[:, ::2], [[-0.5, 0.2], [0.4, 1]], atol=0.01)
    saved = json.loads(Path("part.ply.transform.json").read_text())
    assert np.linalg.det(saved["input_to_file"]) == pytest.approx(0.5**3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("out=room.fbx", r"ends in \.glb"),
        ("out=run/mesh.ply", "holds the mesh"),
        ("export.crop=[50,50,50,60,60,60]", "holds none of the surface, which fills"),
        ("export.crop=[1,0,0,0,1,1]", "crop is empty"),
        (f"out={'x' * 245}.glb", "leaves no room"),
        ("export.object=true export.crop=[0.4,-1,0.4,2,0.05,2]", "nothing but ground"),
        ("export.up=[0,0,0]", "no length"),
        ("export.camera_height=1 export.metres_per_unit=1", "Give one"),
        ("export.texture_size=100000", "export.texture_size"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(InputError, match=message):
        call(ndsdf.export, *words.split())
    assert not Path("run/asset.glb").exists()


@pytest.mark.slow
def test_two_processes_export_the_same_bytes():
    call(ndsdf.export, "out=one.ply", "run.threads=1")
    fork(
        ROOT / "recipes/ndsdf.py",
        *["export", "run.dir=run", "export.faces=3000", "out=two.ply", "run.threads=1"],
        processes=2,
    )
    assert Path("one.ply").read_bytes() == Path("two.ply").read_bytes()


def test_a_run_stands_alone_and_keeps_its_photos_colours(trained, request, capsys):
    renders = "render.video_frames=0", "render.downscale=4"
    call(ndsdf.render, *renders, "out=before")
    model = toolkit.load_run("run", ndsdf.build_model, device="cpu").model
    before = trimesh.load("run/mesh.ply", process=False)
    request.getfixturevalue("without_scene")
    call(ndsdf.mesh, "out=whole.ply")
    assert Path("whole.ply").read_bytes() == Path("run/mesh.ply").read_bytes()
    shutil.rmtree("run/prepared/frames")
    capsys.readouterr()

    alone = toolkit.load_run("run", ndsdf.build_model, device="cpu").model
    assert_identical(alone.state_dict(), model.state_dict())
    points = torch.rand(100, 3) - 0.5
    assert torch.equal(alone.sdf.distance(points), model.sdf.distance(points))
    call(ndsdf.mesh)
    after = trimesh.load("run/mesh-without-photos.ply", process=False)
    assert (after.vertices == before.vertices).all() and (
        after.visual.vertex_colors == before.visual.vertex_colors
    ).all()
    call(ndsdf.render, *renders, "out=after")
    assert Path("after/view-001.png").read_bytes() == Path("before/view-001.png").read_bytes()
    assert not Path("after/scores.json").exists()
    call(ndsdf.export, "out=asset.ply", "export.frame=input")
    asset = trimesh.load("asset.ply")
    nearest = before.visual.vertex_colors[KDTree(before.vertices).query(asset.vertices)[1]]
    assert np.abs(asset.visual.vertex_colors - nearest.astype(int)).mean() < 4
    assert capsys.readouterr().out.count("without the photos") == 3

    for words in (["out=asset.ply"], []):  # with the photos, it replaces what was made without them
        call(ndsdf.export, f"data.path={trained / 'moved'}", "export.texture_size=256", *words)
    assert "and a texture" in capsys.readouterr().out
    for verb, out in ((ndsdf.export, "run/asset.glb"), (ndsdf.mesh, "run/mesh.ply")):
        with pytest.raises(InputError, match="holds the"):
            call(verb, f"out={out}")
    with pytest.raises(InputError, match="does not exist"):
        call(ndsdf.mesh, "data.downscale=2", "run.allow_changes=true")
    with pytest.raises(InputError, match="mistyped"):
        call(ndsdf.mesh, "data.path=mistyped")
    edit(Path("run/prepared/plainloop-scene.json"), lambda content: content["frames"][3].update(size=[0, 4]))
    with pytest.raises(InputError, match=r"cannot be read at frames\.3\.size"):
        call(ndsdf.mesh)


def test_a_scene_that_has_lost_a_photo_still_meshes(trained, capsys):
    shutil.rmtree("run/prepared/frames")
    (trained / "scene/3.png").rename(trained / "3.png")
    try:
        call(ndsdf.mesh)
    finally:
        (trained / "3.png").rename(trained / "scene/3.png")
    assert (
        "is not the scene that the run was trained on" in capsys.readouterr().out
        and Path("run/mesh-without-photos.ply").is_file()
    )
