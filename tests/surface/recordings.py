"""The ball as each app and data set would record it, by its producer's own conventions."""

import json
import zlib
from pathlib import Path

import av
import numpy as np
import pycolmap
from PIL import Image
from scipy.spatial.transform import Rotation

from tests.surface import ball

SIZE, DEPTH_SIZE = (96, 128), (48, 64)
POSES = ball.poses(8)


def camera(index=0):
    """fx, fy, cx, cy with pixel centres at +½. A phone's focus changes them from frame to frame."""
    return 116.0 + 3 * index, 120.0 + 3 * index, 62.0, 50.0


def matrix(fx, fy, cx, cy):
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def view(pose, intrinsics, size=SIZE):
    """The photo and the depth in metres, of the same view at any size."""
    rgba, depth, _ = ball.trace(
        pose, ball.pixel_rays(matrix(*intrinsics) * [[size[1] / SIZE[1]], [size[0] / SIZE[0]], [1]], size)
    )
    return rgba[..., :3], depth


def lidar(pose, intrinsics, size=DEPTH_SIZE):
    """Depth, and ARKit's confidence. One row is wrong and marked so, and one is of medium confidence."""
    depth, levels = view(pose, intrinsics, size)[1], np.full(size, 2, np.uint8)
    depth[20], levels[20], levels[24] = 1, 0, 1
    return depth, levels


def save(path, pixels, unit=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.rint(pixels / unit).astype(np.uint16) if unit else pixels
    Image.fromarray(pixels).save(path, quality=100, subsampling=0)


def save_video(path, pictures, first_time=0, rotation=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 60, {"crf": "0", "bf": "0"}, pix_fmt="yuv444p")
        stream.height, stream.width = pictures[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for time, pixels in enumerate(pictures, first_time):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def quaternion(pose):
    return Rotation.from_matrix(pose[:3, :3]).as_quat().tolist()


def lines(rows, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def write_scanner_app(folder):
    """Every second frame has no photo."""
    for index, pose in enumerate(ball.poses(16)):
        depth, levels = lidar(pose, camera(index))
        save(folder / f"depth_{index:05d}.png", depth, 0.001)
        save(folder / f"conf_{index:05d}.png", levels)
        if index % 2 == 0:
            save(folder / f"frame_{index:05d}.jpg", view(pose, camera(index))[0])
        content = {"intrinsics": matrix(*camera(index)), "cameraPoseARFrame": pose @ ball.OPENGL}
        (folder / f"frame_{index:05d}.json").write_text(json.dumps({k: v.ravel().tolist() for k, v in content.items()}))
    save(folder / "thumb_00000.jpg", np.zeros((8, 8, 3), np.uint8))


def record3d_metadata(focusing):
    poses = [[*quaternion(pose @ ball.OPENGL), *pose[:3, 3]] for pose in POSES]
    content = {"w": SIZE[1], "h": SIZE[0], "K": matrix(*camera()).T.ravel().tolist(), "poses": poses, "fps": 60}
    if focusing:
        content |= {"dh": DEPTH_SIZE[0], "dw": DEPTH_SIZE[1], "perFrameIntrinsicCoeffs": list(map(camera, range(8)))}
    return json.dumps(content)


def write_r3d(folder):
    """An early version's, with one camera and no size for the depth."""
    import imagecodecs

    for index, pose in enumerate(POSES):
        save(folder / f"rgbd/{index}.jpg", view(pose, camera())[0])
        depth, levels = lidar(pose, camera())
        depth = np.where(depth > 0, depth, np.nan).astype("<f4")
        (folder / f"rgbd/{index}.depth").write_bytes(imagecodecs.lzfse_encode(depth.tobytes()))
        (folder / f"rgbd/{index}.conf").write_bytes(imagecodecs.lzfse_encode(levels.tobytes()))
    (folder / "metadata").write_text(record3d_metadata(False))


def write_record3d_exr(folder):
    import OpenEXR

    (folder / "depth").mkdir(parents=True)
    for index, pose in enumerate(POSES):
        save(folder / f"rgb/{index}.jpg", view(pose, camera(index))[0])
        depth = view(pose, camera(index), DEPTH_SIZE)[1].astype(np.float32)
        OpenEXR.File({}, {"R": depth}).write(str(folder / f"depth/{index}.exr"))
    (folder / "metadata.json").write_text(record3d_metadata(True))


def write_polycam(folder):
    """The cameras that were not corrected have drifted."""
    for index, pose in enumerate(POSES):
        name, (depth, levels) = 99_990 + 7 * index, lidar(pose, camera(index))
        save(folder / f"keyframes/depth/{name}.png", depth, 0.001)
        save(folder / f"keyframes/confidence/{name}.png", np.uint8([0, 127, 255])[levels])
        for prefix, drift in (("", 0.1), ("corrected_", 0)):
            save(folder / f"keyframes/{prefix}images/{name}.jpg", view(pose, camera(index))[0])
            content = dict(zip(("fx", "fy", "cx", "cy", "height", "width"), camera(index) + SIZE, strict=True))
            content |= {f"t_{i}{j}": (pose @ ball.OPENGL)[i, j] + drift * (j == 3) for i, j in np.ndindex(3, 4)}
            (folder / f"keyframes/{prefix}cameras").mkdir(exist_ok=True)
            (folder / f"keyframes/{prefix}cameras/{name}.json").write_text(json.dumps(content | {"blur_score": 99}))


def write_stray(folder, early=False):
    """A player would skip the first frame, whose time is negative, and turn the rest."""
    cameras, rows = [camera(0 if early else index) for index in range(8)], []
    for index, pose in enumerate(POSES):
        depth, levels = lidar(pose, cameras[index])
        save(folder / f"confidence/{index:06d}.png", levels)
        save(file := folder / f"depth/{index:06d}.png", depth, 0.001)
        row = [*pose[:3, 3], *quaternion(pose)]
        if early:
            np.save(file.with_suffix(".npy"), np.array(Image.open(file)))
            file.unlink()
        rows.append(row if early else [5 + index / 60, f"{index:06d}", *row, *cameras[index], "", ""])
    header = "timestamp, frame, x, y, z, qx, qy, qz, qw, fx, fy, cx, cy, distortion_center_x, distortion_center_y\n"
    (folder / "odometry.csv").write_text(("x, y, z, qx, qy, qz, w\n" if early else header) + lines(rows, ", "))
    (folder / "camera_matrix.csv").write_text(lines(matrix(*cameras[-1]), ", "))
    save_video(folder / "rgb.mp4", [view(*each)[0] for each in zip(POSES, cameras, strict=True)], -1, 90)


def write_early_stray(folder):
    write_stray(folder, early=True)


def write_arkitscenes(folder):
    """Between two poses lies a frame that has none."""
    folder, rows = folder / "41048190_frames", []
    for name in ("vga_wide", "lowres_wide"):
        (folder / f"{name}_intrinsics").mkdir(parents=True)
    for index, pose in enumerate(POSES):
        time, (depth, levels), (fx, fy, cx, cy) = 999.70041 + 0.1 * index, lidar(pose, camera(index)), camera(index)
        for stem, black in ((f"41048190_{time:.3f}", False), (f"41048190_{time + 0.033:.3f}", True)):
            save(folder / f"vga_wide/{stem}.png", view(pose, camera(index))[0] * np.uint8(not black))
            save(folder / f"lowres_depth/{stem}.png", depth + black, 0.001)
            save(folder / f"confidence/{stem}.png", levels)
            (folder / f"vga_wide_intrinsics/{stem}.pincam").write_text(f"128 96 {fx} {fy} {cx - 0.5} {cy - 0.5}")
        inverse = np.linalg.inv(pose)
        rows.append([round(time, 3) + 1e-7, *Rotation.from_matrix(inverse[:3, :3]).as_rotvec(), *inverse[:3, 3]])
    (folder / "lowres_wide.traj").write_text(lines(rows))


def deflate(values):
    return zlib.compress(values.astype("<f4").tobytes(), wbits=-15)


def write_scannetpp(folder, packing="lz4"):
    import imagecodecs

    (folder := folder / "iphone").mkdir(parents=True)
    depths = np.array([view(pose, camera(index), (192, 256))[1] for index, pose in enumerate(POSES)])
    records = [
        imagecodecs.lz4_encode(np.rint(1000 * depth).astype("<u2").tobytes()) if packing == "lz4" else deflate(depth)
        for depth in depths
    ]
    framed = b"".join(len(record).to_bytes(4, "little") + record for record in records)
    (folder / "depth.bin").write_bytes(deflate(depths) if packing == "whole" else framed)
    save_video(folder / "rgb.mkv", [view(pose, camera(index))[0] for index, pose in enumerate(POSES)])
    mask = np.full((*SIZE, 3), 255, np.uint8)
    mask[:16] = 0
    save_video(folder / "rgb_mask.mkv", [mask] * 8)
    content = {
        f"frame_{i:06d}": {
            "pose": np.eye(4).tolist(),
            "aligned_pose": p.tolist(),
            "intrinsic": matrix(*camera(i)).tolist(),
        }
        for i, p in enumerate(POSES)
    }
    (folder / "pose_intrinsic_imu.json").write_text(json.dumps(content))


def write_scannetpp_deflated(folder):
    write_scannetpp(folder, "deflate")


def write_scannetpp_with_colmap(folder):
    """The model has every second frame."""
    write_scannetpp(folder, "whole")
    model = pycolmap.Reconstruction()
    for index in range(0, 8, 2):
        lens = pycolmap.Camera(camera_id=index + 1, model="PINHOLE", width=128, height=96, params=camera(index))
        model.add_camera_with_trivial_rig(lens)
        image = pycolmap.Image(f"frame_{index:06d}.jpg", np.zeros((0, 2)), camera_id=index + 1, image_id=index + 1)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.linalg.inv(POSES[index])[:3]))
    (folder / "iphone/colmap").mkdir()
    model.write_text(folder / "iphone/colmap")


def write_tum(folder):
    """Through Freiburg 1's lens, as COLMAP models it. No pose is given at the very time of a photo."""
    parameters = 517.3, 516.5, 319.1, 255.8, 0.2624, -0.9531, -0.0054, 0.0026, 1.1633, 0, 0, 0
    lens = pycolmap.Camera(model="FULL_OPENCV", width=640, height=480, params=parameters)
    on_plane = lens.cam_from_img(ball.pixel_rays(np.eye(3), (480, 640))[..., :2].reshape(-1, 2))
    in_camera = np.column_stack([on_plane, np.ones(len(on_plane))]).reshape(480, 640, 3)
    listed = {"rgb": [], "depth": [], "groundtruth": []}
    for index, pose in enumerate(POSES[::2]):
        time, (rgba, depth, _) = 1305031102.175304 + index, ball.trace(pose, in_camera)
        for kind, when, pixels, unit in (("rgb", time, rgba[..., :3], None), ("depth", time - 0.012, depth, 1 / 5000)):
            save(folder / f"{kind}/{when:.6f}.png", pixels, unit)
            listed[kind].append([f"{when:.6f}", f"{kind}/{when:.6f}.png"])
        for offset in (-0.01, 0.03):
            turned = Rotation.from_matrix(pose[:3, :3]) * Rotation.from_rotvec([0, 5 * offset, 0])
            listed["groundtruth"].append([f"{time + offset:.6f}", *(pose[:3, 3] + 4 * offset), *turned.as_quat()])
    for kind, rows in listed.items():
        (folder / f"{kind}.txt").write_text(f"# {kind}\n# file: 'rgbd_dataset_freiburg1_ball.bag'\n{lines(rows)}")


def write_replica(folder):
    for index, pose in enumerate(POSES):
        photo, depth = view(pose, camera())
        save(folder / f"ball0/results/frame{index:06d}.jpg", photo)
        save(folder / f"ball0/results/depth{index:06d}.png", depth, 1 / 6000)
    (folder / "ball0/traj.txt").write_text(lines(POSES.reshape(-1, 16)))
    parameters = {"w": 128, "h": 96, "fx": 116, "fy": 120, "cx": 61.5, "cy": 49.5, "scale": 6000}
    (folder / "cam_params.json").write_text(json.dumps({"camera": parameters}))


def write_redwood(folder):
    for index, pose in enumerate(POSES):
        photo, depth = view(pose, camera())
        save(folder / f"image/{5 + index}.jpg", photo)
        save(folder / f"depth/{5 + index}.png", depth, 0.001)
    entries = (f"{index}\t{index}\t{index + 1}\n{lines(pose)}" for index, pose in enumerate(POSES))
    (folder / "ball.log").write_text("".join(entries))
    content = {"width": 128, "height": 96, "intrinsic_matrix": [116, 0, 0, 0, 120, 0, 61.5, 49.5, 1]}
    (folder / "intrinsic.json").write_text(json.dumps(content))


WRITERS = {name.removeprefix("write_"): write for name, write in globals().items() if name.startswith("write_")}


def record(name, folder="capture"):
    WRITERS[name](Path(folder))
    return Path(folder)
