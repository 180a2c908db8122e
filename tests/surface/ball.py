"""Photos of a patterned ball, traced exactly, and writers that put them on disk in every format."""

import functools
import json
from pathlib import Path

import numpy as np
from PIL import Image

CENTRE, RADIUS = np.array([5.0, -3.0, 2.0]), 0.8
SIZE = (48, 64)
INTRINSICS = np.array([[58.0, 0, 31], [0, 60, 25], [0, 0, 1]])
OPENGL = np.diag([1, -1, -1, 1])
TO_WORLD = np.array([[0, -1.3, 0, 5.1], [1.3, 0, 0, -3], [0, 0, 1.3, 2], [0, 0, 0, 1]])  # from a declared unit cube


def spread_directions(count):
    heights, turns = np.linspace(-0.95, 0.95, count), 2.4 * np.arange(count)
    return np.column_stack([np.sqrt(1 - heights**2) * np.cos(turns), np.sqrt(1 - heights**2) * np.sin(turns), heights])


@functools.cache
def poses(count=16):
    """They look past the ball's centre, so that it is not the sphere that an SDF starts as."""
    result = np.tile(np.eye(4), (count, 1, 1))
    for pose, outward in zip(result, spread_directions(count), strict=True):
        right = np.cross([0, 0, 1], outward) / np.linalg.norm(outward[:2])
        pose[:3] = np.column_stack([right, np.cross(-outward, right), -outward, CENTRE + [0.15, 0, 0.1] + 3 * outward])
    return result


def pixel_rays(intrinsics=INTRINSICS, size=SIZE):
    rows, columns = np.mgrid[: size[0], : size[1]] + 0.5
    return np.stack(
        [(columns - intrinsics[0, 2]) / intrinsics[0, 0], (rows - intrinsics[1, 2]) / intrinsics[1, 1], rows * 0 + 1],
        -1,
    )


def color(outward):
    return 0.5 + 0.4 * np.sin(outward @ np.array([[7, 1, -3], [2, -6, 4], [-3, 5, 6]]))


def trace(pose, in_camera):
    """RGBA bytes with a sky behind the ball, z-depth (0 for the sky), and normals in camera axes."""
    directions, offset = in_camera @ pose[:3, :3].T, pose[:3, 3] - CENTRE
    a, b = (directions**2).sum(-1), directions @ offset
    square = b**2 - a * (offset @ offset - RADIUS**2)
    depth = np.where(square > 0, (-b - np.sqrt(square.clip(min=0))) / a, 0)
    outward, hit = (offset + depth[..., None] * directions) / RADIUS, (depth > 0)[..., None]
    rgb = np.where(hit, color(outward), 0.5 + 0.4 * directions / np.sqrt(a)[..., None])
    return np.rint(255 * np.concatenate([rgb, hit], -1)).astype(np.uint8), depth, outward @ pose[:3, :3] * hit


def save_photo(path, pose, in_camera=None, alpha=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(trace(pose, pixel_rays() if in_camera is None else in_camera)[0][..., : 3 + alpha]).save(path)


def save_millimetres(path, pose):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.rint(trace(pose, pixel_rays())[1] * 1000).astype(np.uint16)).save(path)


def in_cube(pose):
    return np.linalg.inv(TO_WORLD) @ pose * [1.3, 1.3, 1.3, 1]


def whole_number_centres():
    return INTRINSICS - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]


def write_transforms(folder, alpha=False, world=None, **changes):
    """`world` is a similarity that moves the cameras."""
    folder, frames = Path(folder), []
    for index, pose in enumerate(poses()):
        save_photo(folder / f"images/{index}.png", pose, alpha=alpha)
        if world is not None:
            pose = world @ pose / [*[np.linalg.norm(world[:3, 0])] * 3, 1]
        frames.append({"file_path": f"images/{index}.png", "transform_matrix": (pose @ OPENGL).tolist()})
    camera = {"fl_x": 58, "fl_y": 60, "cx": 31, "cy": 25, "w": 64.0, "h": 48.0}
    (folder / "transforms.json").write_text(json.dumps(camera | {"frames": frames} | changes, indent=1))
    return folder


def write_nerfstudio(folder):
    """Unsorted, in a turned world, with Windows paths and intrinsics per frame."""
    applied = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1.0]])
    file = write_transforms(folder, world=applied) / "transforms.json"
    camera = json.loads(file.read_text())
    frames = camera.pop("frames")[::-1]
    frames = [frame | camera | {"file_path": "C:\\scans\\" + frame["file_path"].replace("/", "\\")} for frame in frames]
    file.write_text(json.dumps({"fl_x": 999, "applied_transform": applied[:3].tolist(), "frames": frames}))
    return file.parent


def write_sdfstudio(folder, priors=True, **scene_box):
    folder, frames = Path(folder), []
    for index, pose in enumerate(poses()):
        save_photo(folder / f"{index:06d}_rgb.png", pose)
        rgba, depth, normals = trace(pose, pixel_rays())
        np.save(folder / f"{index:06d}_depth.npy", np.where(depth > 0, depth, np.nan))
        np.save(folder / f"{index:06d}_normal.npy", np.moveaxis(normals + 1, 2, 0) / 2)
        Image.fromarray(rgba[..., 3]).save(folder / f"{index:06d}_foreground.png")
        intrinsics = np.eye(4)
        intrinsics[:3, :3] = INTRINSICS
        paths = {"rgb_path": "rgb.png", "mono_depth_path": "depth.npy", "mono_normal_path": "normal.npy"}
        paths = {key: f"{index:06d}_{name}" for key, name in (paths | {"foreground_mask": "foreground.png"}).items()}
        frames.append(paths | {"camtoworld": in_cube(pose).tolist(), "intrinsics": intrinsics.tolist()})
    content = {"has_mono_prior": priors, "has_foreground_mask": True, "worldtogt": TO_WORLD.tolist(), "frames": frames}
    (folder / "meta_data.json").write_text(
        json.dumps(content | {"scene_box": {"aabb": [[-1] * 3, [1] * 3]} | scene_box})
    )
    return folder


def save_projections(path, intrinsics):
    matrices = {}
    for index, pose in enumerate(poses()):
        projection = np.vstack([(-2) ** (index % 3) * intrinsics @ np.linalg.inv(pose)[:3], [0, 0, 0, 1]])
        matrices |= {f"world_mat_{index}": projection, f"scale_mat_{index}": TO_WORLD}
    np.savez(path, **matrices)
    return path.parent


def write_monosdf(folder):
    (write_sdfstudio(folder) / "meta_data.json").unlink()
    return save_projections(Path(folder, "cameras.npz"), whole_number_centres())


def write_idr(folder):
    Path(folder, "mask").mkdir(parents=True)
    for index, pose in enumerate(poses()):
        save_photo(Path(folder, f"image/{index:03d}.png"), pose)
        Image.fromarray(trace(pose, pixel_rays())[0][..., 3]).convert("RGB").save(Path(folder, f"mask/{index:03d}.png"))
    return save_projections(Path(folder, "cameras_sphere.npz"), whole_number_centres())


def write_scannet(folder):
    folder = Path(folder)
    for name in ("pose", "intrinsic"):
        (folder / name).mkdir(parents=True)
    for index, pose in enumerate(poses()):
        save_photo(folder / f"color/{index}.png", pose)
        save_millimetres(folder / f"depth/{index}.png", pose)
        np.savetxt(folder / f"pose/{index}.txt", pose)
    for kind in ("color", "depth"):
        np.savetxt(folder / f"intrinsic/intrinsic_{kind}.txt", whole_number_centres())
    return folder


def write_colmap(folder, text=False, model="PINHOLE", parameters=(58, 60, 31, 25), world=None):
    """The files are COLMAP's own, and so is the model of the lens that the photos are taken through."""
    import pycolmap  # `make gpu` does without it

    reconstruction = pycolmap.Reconstruction()
    camera = pycolmap.Camera(camera_id=7, model=model, width=SIZE[1], height=SIZE[0], params=parameters)
    reconstruction.add_camera_with_trivial_rig(camera)
    on_plane = camera.cam_from_img(pixel_rays(np.eye(3))[..., :2].reshape(-1, 2))
    in_camera = np.column_stack([on_plane, np.ones(len(on_plane))]).reshape(*SIZE, 3)
    outward = spread_directions(400) + np.random.default_rng(0).normal(0, 0.02, (400, 3))
    outward /= np.linalg.norm(outward, axis=1, keepdims=True)
    for index, pose in enumerate(poses()):
        save_photo(Path(folder, f"images/left side/{index}.png"), pose, in_camera)
        keypoints = np.zeros((0 if index == 3 else 400, 2))
        image = pycolmap.Image(f"left side/{index}.png", keypoints, camera_id=7, image_id=90 - 3 * index)
        reconstruction.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.linalg.inv(pose)[:3]))
    for index, direction in enumerate(outward):
        facing = [i for i in np.argsort(-(poses()[:, :3, 3] - CENTRE) @ direction) if i != 3][:2]
        track = pycolmap.Track([pycolmap.TrackElement(90 - 3 * i, index) for i in facing])
        reconstruction.point3D(reconstruction.add_point3D(CENTRE + RADIUS * direction, track)).error = 1.0
    if world is not None:
        reconstruction.transform(pycolmap.Sim3d(world[:3]))
    model_folder = Path(folder, "sparse/0")
    model_folder.mkdir(parents=True)
    (reconstruction.write_text if text else reconstruction.write_binary)(model_folder)
    return Path(folder)


def radial_errors(points):
    return np.abs(np.linalg.norm(points - CENTRE, axis=-1) - RADIUS)
