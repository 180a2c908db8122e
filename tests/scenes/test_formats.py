"""Each capture format against the scene that was written into it."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap
import pytest
import torch
import trimesh
from PIL import Image

from tests.surface import ball
from tests.surface.scenes_on_disk import all_rays, edit
from toolkit import InputError
from toolkit.scenes import SceneSettings, load_scene
from toolkit.scenes.readers import read_capture
from toolkit.surface import Landmarks

WRITERS = {
    "instant-ngp": ball.write_transforms,
    "nerfstudio": ball.write_nerfstudio,
    "sdfstudio": ball.write_sdfstudio,
    "monosdf": ball.write_monosdf,
    "idr": ball.write_idr,
    "scannet": ball.write_scannet,
    "colmap": ball.write_colmap,
    "colmap text": partial(ball.write_colmap, text=True),
}


def world_rays(scene):
    rays = all_rays(scene)
    rotation = scene.to_world[:3, :3]
    return (
        rays.origins.numpy() @ rotation.T + scene.to_world[:3, 3],
        rays.directions.numpy() @ rotation.T / scene.scale,
        rays.rgb.numpy(),
    )


def color_errors(scene):
    """Between each pixel and the true scene along that pixel's ray."""
    origins, directions, rgb = world_rays(scene)
    true = [
        ball.trace(np.c_[np.eye(3), origin[0]], rays)[0][:, :3] / 255
        for origin, rays in zip(origins, directions, strict=True)
    ]
    return np.abs(rgb - true).max(-1)


@pytest.mark.parametrize("name", WRITERS)
def test_one_scene_in_every_format_gives_the_same_rays(name):
    scene = load_scene(WRITERS[name]("a scène [1]"))
    origins, directions, _ = world_rays(scene)
    expected = trimesh.unitize(ball.pixel_rays().reshape(-1, 3)) @ ball.poses()[:, :3, :3].transpose(0, 2, 1)
    np.testing.assert_allclose(origins[:, 0], ball.poses()[:, :3, 3], atol=1e-5)
    np.testing.assert_allclose(directions, expected, atol=1e-5)
    assert np.quantile(color_errors(scene), 0.999) < 0.005 and not scene.warnings
    assert scene.mode == ("room" if name == "scannet" else "object")
    in_cube = trimesh.transform_points(
        ball.CENTRE + ball.RADIUS * ball.spread_directions(99), np.linalg.inv(scene.to_world)
    )
    assert (np.abs(in_cube) < scene.box[1]).all()


def test_blender_files_give_only_an_angle_and_their_alpha_is_the_object():
    folder = ball.write_transforms("scene", alpha=True)
    centred = np.array([[60, 0, 32], [0, 60, 24], [0, 0, 1]])
    frames = json.loads((folder / "transforms.json").read_text())["frames"]
    for frame, pose in zip(frames, ball.poses(), strict=True):
        ball.save_photo(folder / frame["file_path"], pose, ball.pixel_rays(centred), alpha=True)
        frame["file_path"] = "./" + frame["file_path"].removesuffix(".png")
    (folder / "transforms.json").unlink()
    (folder / "transforms_train.json").write_text(
        json.dumps({"camera_angle_x": 2 * np.arctan(32 / 60), "frames": frames})
    )
    scene = load_scene(folder)
    assert np.quantile(color_errors(scene), 0.999) < 0.005
    rays = all_rays(scene, backdrop=1.0)
    assert 0.2 < rays.object_mask.mean() < 0.4 and (rays.rgb[rays.object_mask == 0] == 1).all()
    in_a_room = all_rays(load_scene(SceneSettings(path=folder, mode="room")))
    assert in_a_room.object_mask is None and torch.equal(in_a_room.usable, rays.object_mask == 1)


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("SIMPLE_PINHOLE", (58, 31, 25)),
        ("SIMPLE_RADIAL", (58, 31, 25, -0.2)),
        ("RADIAL", (58, 31, 25, 0.3, 0.2)),
        ("OPENCV", (58, 60, 31, 25, 0.3, -0.2, 0.03, -0.04)),
        ("FULL_OPENCV", (58, 60, 31, 25, 0.3, -0.2, 0.03, -0.04, 0.3, 0.6, -0.5, 0.2)),
        ("OPENCV_FISHEYE", (40, 42, 31, 25, -0.2, 0.1, 0.05, -0.02)),
        ("SIMPLE_RADIAL_FISHEYE", (40, 31, 25, 0.1)),
        ("RADIAL_FISHEYE", (40, 31, 25, -0.1, 0.1)),
    ],
)
@pytest.mark.parametrize("downscale", [1, 1.5])
def test_undistorted_pixels_show_what_lies_along_their_rays(model, parameters, downscale):
    folder = ball.write_colmap("scene", model=model, parameters=parameters)
    errors = color_errors(load_scene(SceneSettings(path=folder, downscale=downscale)))
    assert np.quantile(errors, 0.7) < 0.012 and errors[:, [0, -1]].max() < 0.01  # the corners too
    shot = read_capture(folder).shots[0]
    camera = pycolmap.Camera(model=model, width=64, height=48, params=parameters)
    directions = ball.pixel_rays().reshape(-1, 3)
    np.testing.assert_allclose(
        shot.lens.project(directions, shot.intrinsics(ball.SIZE)), camera.img_from_cam(directions), atol=1e-6
    )


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("OPENCV", {"k1": 0.3, "k2": -0.2, "p1": 0.03, "p2": -0.04}),
        ("OPENCV_FISHEYE", {"k1": 0.3, "k2": 0.1, "k3": 0.2, "k4": -0.1}),
    ],
)
def test_transforms_and_colmap_agree_on_a_lens(model, keys):
    colmap = ball.write_colmap("colmap", model=model, parameters=(58, 60, 31, 25, *keys.values()))
    transforms = ball.write_transforms("transforms", camera_model=model, **keys)
    shutil.copytree(colmap / "images/left side", transforms / "images", dirs_exist_ok=True)
    for a, b in zip(world_rays(load_scene(colmap)), world_rays(load_scene(transforms)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize(
    ("crop", "original", "offset", "scale"),
    [
        ("replica", (600, 599.5, 339.5), 260, 384 / 680),
        ("tnt", (580, 480, 270), 210, 384 / 540),
        ("dtu", (2892, 823, 619), 200, 0.32),
        ("none", (460, 190, 193), 0, 1),
    ],
)
def test_monosdf_crops_are_recognised(crop, original, offset, scale):
    Path("scene").mkdir()
    for index in range(16):
        Image.new("L", (384, 384)).save(f"scene/{index:06d}_rgb.png")
    focal, cx, cy = original
    ball.save_projections(Path("scene/cameras.npz"), np.array([[focal, 0, cx], [0, focal, cy], [0, 0, 1]]))
    expected = [[scale * focal, 0, scale * (cx - offset) + 0.5], [0, scale * focal, scale * cy + 0.5], [0, 0, 1]]
    for choice in ("auto", crop):
        np.testing.assert_allclose(
            load_scene(SceneSettings(path="scene", crop=choice)).frames[5].intrinsics, expected, atol=1e-6
        )


def test_sdfstudio_colliders_are_honoured():
    sphere = all_rays(load_scene(ball.write_sdfstudio("a", collider_type="sphere", radius=0.9)))
    ends = sphere.points_at(torch.stack([sphere.near, sphere.far], -1))[sphere.hit]
    torch.testing.assert_close(ends.norm(dim=-1), torch.ones(len(ends), 2))
    assert 0.3 < sphere.hit.float().mean() < 0.9 and (sphere.near == sphere.far)[~sphere.hit].all()
    limited = all_rays(load_scene(ball.write_sdfstudio("b", collider_type="near_far", near=1.5, far=2.5)))
    assert (limited.near[limited.hit].min(), limited.far[limited.hit].max()) == (1.5, 2.5)
    np.testing.assert_allclose(
        load_scene(ball.write_sdfstudio("c", aabb=[[-1, -1, -0.5], [1, 1, 0.5]])).box[1], [1, 1, 0.5]
    )


def test_nerfstudio_depth_and_masks():
    folder = ball.write_transforms("scene")
    for index, pose in enumerate(ball.poses()):
        ball.save_millimetres(folder / f"depth/{index}.png", pose)
    Image.fromarray(np.tile(np.arange(32) >= 16, (24, 1))).save(folder / "mask.png")
    edit(
        folder / "transforms.json",
        lambda c: [f.update(depth_file_path=f"depth/{i}.png") for i, f in enumerate(c["frames"])],
    )
    edit(folder / "transforms.json", lambda content: content["frames"][1].update(mask_path="mask.png"))
    scene = load_scene(folder)
    rays = all_rays(scene)
    points = rays.points_at(rays.sensor_distance[..., None])[:, :, 0][rays.sensor_distance > 0]
    assert ball.radial_errors(trimesh.transform_points(points.numpy(), scene.to_world)).max() < 0.001
    assert rays.usable.float().mean(1)[:3].tolist() == [1, 0.5, 1] and not rays.sensor_distance[~rays.usable].any()


@pytest.mark.parametrize("source", ["colmap", "ply", "sdfstudio"])
def test_sparse_points_lie_on_the_surface_and_face_the_cameras(source):
    positions = ball.CENTRE + ball.RADIUS * ball.spread_directions(400)
    if source == "colmap":
        folder = ball.write_colmap("scene")
    elif source == "ply":
        folder = ball.write_transforms("scene", ply_file_path="points.ply")
        trimesh.PointCloud(positions).export(folder / "points.ply")
    else:
        folder = ball.write_sdfstudio("scene")
        for index, pose in enumerate(ball.poses()):
            seen = positions[(positions - ball.CENTRE) @ (pose[:3, 3] - ball.CENTRE) > 1.5]
            np.savetxt(folder / f"{index}.txt", trimesh.transform_points(seen, np.linalg.inv(ball.TO_WORLD)))
        edit(folder, lambda c: [f.update(sfm_sparse_points_view=f"{i}.txt") for i, f in enumerate(c["frames"])])
        edit(folder, lambda content: content.update(has_sparse_sfm_points=True))
    scene = load_scene(folder)
    landmarks = Landmarks.of(scene, torch.device("cpu"))
    outward = (trimesh.transform_points(landmarks.positions.numpy(), scene.to_world) - ball.CENTRE) / ball.RADIUS
    assert len(outward) == 400 and np.abs(np.linalg.norm(outward, axis=1) - 1).max() < 1e-5
    assert (landmarks.normals.numpy() @ scene.to_world[:3, :3].T / scene.scale * outward).sum(1).min() > 0.95
    assert landmarks.confidences[0].item() == pytest.approx(1 / (1 + np.e) if source == "colmap" else 1)


def test_missing_images_and_lost_poses_are_skipped_with_one_warning():
    folder = ball.write_scannet("scannet")
    (folder / "color/4.png").unlink()
    (folder / "pose/7.txt").write_text("-inf -inf -inf -inf\n" * 4)
    (folder / "pose/9.txt").write_text("-1.#INF -1.#INF -1.#INF -1.#INF\n" * 4)
    (warning,) = load_scene(folder).warnings
    assert warning == "skipped 3 of 16 frames: 1 with no image (4.jpg); 2 with a pose that is not finite (7, 9)."
    (ball.write_idr("idr") / "image/004.png").unlink()
    scene = load_scene("idr")
    assert "004.png" in scene.warnings[0] and np.quantile(color_errors(scene), 0.999) < 0.005


def test_mixed_sizes_grey_and_exif_rotation():
    folder = ball.write_transforms("scene")
    ball.save_photo(
        folder / "images/0.png", ball.poses()[0], ball.pixel_rays(ball.INTRINSICS * [[2], [2], [1]], (96, 128))
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(folder / "images/1.png").rotate(90, expand=True).save(folder / "images/1.png", exif=exif)
    Image.open(folder / "images/2.png").copy().save(folder / "images/2.png", exif=exif)  # the cameras ignore this one's
    scene = load_scene(folder)
    assert "128x96 and 64x48" in scene.describe() and not scene.warnings
    assert np.quantile(color_errors(scene), 0.999, axis=1).max() < 0.005
    exif[0x0112] = 3
    Image.open(folder / "images/3.png").convert("L").save(folder / "images/3.png", exif=exif)
    assert "1 photos (3) have an EXIF rotation" in load_scene(folder).warnings[0]


def test_smaller_priors_in_other_layouts_line_up_with_their_photos():
    folder = ball.write_sdfstudio("scene")
    full = all_rays(load_scene(folder))
    for index, pose in enumerate(ball.poses()):
        _, depth, normals = ball.trace(pose, ball.pixel_rays(ball.INTRINSICS / [[2], [2], [1]], (24, 32)))
        np.save(folder / f"{index:06d}_depth.npy", np.where(depth > 0, depth, np.nan)[None, None])
        np.save(folder / f"{index:06d}_normal.npy", normals.astype(np.float16))
    scene = load_scene(folder)
    small = all_rays(scene)
    assert torch.equal(small.directions, full.directions) and not scene.warnings
    assert small.prior_mask.sum() > 0.8 * full.prior_mask.sum()
    assert (small.prior_normal - full.prior_normal)[small.prior_mask].abs().mean() < 0.005
    np.save(folder / "000000_depth.npy", np.ones((32, 32)))
    assert "000000_depth.npy has another shape" in load_scene(folder).warnings[0]


def test_a_large_scene_is_downscaled_to_the_pixel_budget():
    scene = load_scene(SceneSettings(path=ball.write_transforms("scene"), max_megapixels=0.02))
    assert scene.frames[0].size == (24, 32) and "Downscaled by 2" in scene.describe()
    assert np.median(color_errors(scene)) < 0.005


@pytest.mark.parametrize(("zoom", "side", "size"), [(8, 64, (48, 64)), (6, 100, (96, 128)), (2, 100, (96, 128))])
def test_large_photos_are_read_at_the_side_that_is_needed_and_stay_whole_for_textures(zoom, side, size):
    folder = Path(ball.write_transforms("scene"))
    for path in folder.rglob("*.png"):  # as JPEGs, which decode at a fraction of their size
        Image.open(path).convert("RGB").resize((64 * zoom, 48 * zoom)).save(path, "JPEG", quality=98, subsampling=0)
    scene = load_scene(SceneSettings(path=folder, side=side))
    frame, whole = scene.frames[0], scene.frames[0].load_photo()
    assert frame.size == size and whole.shape[:2] == (48 * zoom, 64 * zoom)
    means = whole.reshape(size[0], -1, size[1], len(whole) // size[0], 3).mean((1, 3))
    assert np.abs(frame.load().rgb - means).mean() < 0.6 and np.median(color_errors(scene)) < 0.01
    assert load_scene(SceneSettings(path=folder, side=None)).frames[0].size == whole.shape[:2]


def test_one_small_photo_leaves_the_large_ones_shrunk():
    folder = Path(ball.write_transforms("scene"))
    for path in sorted(folder.rglob("*.png"))[1:]:
        Image.open(path).resize((256, 192)).save(path)
    assert {frame.size for frame in load_scene(SceneSettings(path=folder, side=64)).frames} == {(48, 64)}


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "instant-ngp",
            lambda f: replace_text(f / "transforms.json", '"fl_x": 58,\n "fl_y": 60,', ""),
            "no focal length",
        ),
        (
            "instant-ngp",
            lambda f: replace_text(f / "transforms.json", "{", '{"camera_model": "EQUIRECTANGULAR",'),
            "camera_model",
        ),
        ("instant-ngp", lambda f: replace_text(f / "transforms.json", "{", '{"k1": 500,'), "too strong"),
        ("instant-ngp", lambda f: (f / "transforms.json").unlink(), "no cameras. The prepare verb"),
        ("instant-ngp", lambda f: (f / "transforms.json").write_text("[]"), "the top level"),
        (
            "colmap",
            lambda f: (p := f / "sparse/0/images.bin").write_bytes(p.read_bytes()[:-9]),
            r"images\.bin is cut short",
        ),
        ("colmap", lambda f: (f / "sparse/0/points3D.bin").write_bytes(b"\xff" * 99), r"points3D\.bin is cut short"),
        ("colmap", lambda f: shutil.rmtree(f / "images"), "none of its images exists"),
        (
            "colmap text",
            lambda f: replace_text(f / "sparse/0/cameras.txt", "7 PINHOLE", "7 FOV"),
            "line 4.*FOV is not supported",
        ),
        (
            "colmap text",
            lambda f: replace_text(f / "sparse/0/cameras.txt", "7 PINHOLE", "8 PINHOLE"),
            "camera 7, which",
        ),
        ("colmap text", lambda f: replace_text(f / "sparse/0/cameras.txt", " 31 25", ""), "4 finite parameters"),
        ("idr", lambda f: (f / "cameras_sphere.npz").write_text("text"), "not a .npz archive"),
        (
            "idr",
            lambda f: shutil.copy(f / "image/000.png", f / "image/copy.png"),
            "16 cameras, but there are 17 images",
        ),
        ("scannet", lambda f: shutil.rmtree(f / "intrinsic"), r"intrinsic_color\.txt"),
    ],
)
def test_faults_are_named(name, damage, message):
    damage(WRITERS[name]("scene"))
    with pytest.raises(InputError, match=message):
        load_scene("scene")


def test_colmap_text_as_an_editor_saves_it():
    folder = ball.write_colmap("scene", text=True)
    clean = world_rays(load_scene(folder))
    for path in folder.glob("sparse/0/*.txt"):
        path.write_text(
            "\r\n".join(line for line in path.read_text().splitlines() if line.strip()), "utf-16", newline=""
        )
    np.testing.assert_array_equal(world_rays(load_scene(folder)), clean)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blender/transforms_train.json", "100 camera.*none of its images exists"),
        ("colmap-text/cameras.txt", "4 camera.*none of its images exists"),
        ("colmap-text/images.txt", "4 camera.*none of its images exists"),
        ("colmap-text/points3D.txt", "4 camera.*none of its images exists"),
        ("idr-npz/cameras.npz", "49 cameras, but there are no images"),
        ("nerfstudio/transforms.json", "111 camera.*none of its images exists"),
        ("per-frame-intrinsics/transforms.json", "42 camera.*none of its images exists"),
        ("record3d/metadata.json", "457 camera.*Record3D.*none of its images exists"),
        ("sdfstudio/example.json", "not valid JSON.*double quotes"),
        ("sdfstudio/transforms.json", "as SDFStudio.*none of its images exists"),
    ],
)
def test_other_producers_files_without_images_get_a_message(real_data, name, message):
    path = real_data / "formats" / name
    for given in (path, path.parent) if path.name != "example.json" else (path,):
        with pytest.raises(InputError, match=message):
            load_scene(given)


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "size", "mode"),
    [
        ("blender", (80, 80), "object"),
        ("idr-npz", (1600, 1200), "object"),
        ("nerfstudio", (80, 60), "object"),
        ("colmap-text", (192, 108), "object"),
    ],
)
def test_other_producers_files_are_read_once_they_have_images(real_data, name, size, mode):
    folder = shutil.copytree(real_data / "formats" / name, Path("scene"), copy_function=shutil.copyfile)
    folder.chmod(0o755)
    photos = (
        [folder / f"image/{i}.png" for i in range(49)]
        if name == "idr-npz"
        else [s.photo for s in read_capture(folder).shots]
    )
    Image.new("L", size).save("blank.png")
    for photo in photos:
        photo.parent.mkdir(exist_ok=True)
        shutil.copyfile("blank.png", photo.with_suffix(".png"))
    scene = load_scene(SceneSettings(path=folder, downscale=size[0] // 40))
    assert (scene.mode, len(scene.frames)) == (mode, len(photos)) and all_rays(scene).hit.float().mean() > 0.4


@pytest.mark.real_data
def test_tabletop_agrees_with_its_transforms_json_up_to_a_similarity(real_data):
    Path("images").symlink_to(real_data / "scenes/tabletop/images")
    shutil.copyfile(real_data / "formats/per-frame-intrinsics/transforms.json", "transforms.json")
    by_cameras = {"downscale": 8, "ignore": ["points"], "stereo": {"enabled": False}}
    colmap = load_scene(SceneSettings(path=real_data / "scenes/tabletop", **by_cameras))
    transforms = load_scene(SceneSettings(path=".", **by_cameras))
    assert len(colmap.frames) == 42 and transforms.scale / colmap.scale == pytest.approx(0.62947, rel=1e-4)
    torch.testing.assert_close(all_rays(colmap), all_rays(transforms), atol=1e-4, rtol=0)


@pytest.mark.real_data
def test_fox_is_read_without_its_missing_images(real_data):
    scene = load_scene(real_data / "scenes/fox")
    assert (len(scene.frames), scene.mode) == (50, "object") and "skipped 17 of 67" in scene.warnings[0]


def test_colmap_photos_in_another_folder_with_label_masks_beside_them():
    folder = ball.write_colmap("scene")
    Path("elsewhere/masks/left side").mkdir(parents=True)
    (folder / "images").rename("elsewhere/photos")
    settings = {"path": folder, "images": "elsewhere/photos"}
    assert "no masks are used" in load_scene(SceneSettings(**settings)).warnings[0]
    for index in range(16):
        Image.fromarray(np.tile(np.uint8([0, 1, 2, 2]), (48, 16))).save(f"elsewhere/masks/left side/{index}.png")
    assert all_rays(load_scene(SceneSettings(**settings))).usable.float().mean() == 0.75
    assert all_rays(load_scene(SceneSettings(**settings, object_masks=True))).object_mask.mean() == 0.75
    for path in Path("elsewhere/masks/left side").iterdir():
        Image.new("L", (64, 48)).save(path)
    with pytest.raises(InputError, match="no pixel to train on"):
        load_scene(SceneSettings(**settings))
