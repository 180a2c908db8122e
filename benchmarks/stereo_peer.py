"""OpenCV's SGBM, fused by Open3D: the baseline for posed photos. It needs `pip install open3d opencv-python-headless`.

python benchmarks/stereo_peer.py SCENE MESH.ply [--side 768] [--voxel 0.01] [--depths NEAR FAR]

The mesh and all lengths are in the input's coordinates; the default voxel suits metres.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import trimesh
from fusion import fuse

from toolkit.scenes import Scene, SceneSettings, load_scene
from toolkit.scenes.depth_maps import find_anchors
from toolkit.scenes.frames import Frame
from toolkit.scenes.settings import StereoSettings

NEIGHBOURS, BEST_DEGREES, WINDOW, TOLERANCE = 4, 10.0, 5, 0.02
TO_OPENCV = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])  # whose pixel centres are whole numbers


def neighbours(frame: Frame, frames: list[Frame], depth: float) -> list[int]:
    """Those that see most of the view at this depth, from about `BEST_DEGREES` aside."""
    origin, scores = frame.camera_to_world[:3, 3], []
    points = origin + depth * rays(frame)[::16, ::16].reshape(-1, 3)
    for other in frames:
        pose = other.camera_to_world
        pixels = (points - pose[:3, 3]) @ pose[:3, :3] @ other.intrinsics.T
        seen = ((pixels[:, :2] > 0) & (pixels[:, :2] < pixels[:, 2:] * other.size[::-1])).all(1)
        cosines = (unit(points - origin) * unit(points - pose[:3, 3])).sum(1)
        weights = np.exp(-(np.log(np.degrees(np.arccos(cosines.clip(-1, 1 - 1e-9))) / BEST_DEGREES) ** 2))
        sideways = abs(unit(pose[:3, 3] - origin) @ frame.camera_to_world[:3, 2]) < 0.6  # or it cannot be rectified
        scores.append(sideways * (seen * weights).mean())
    return [index for index in np.argsort(scores)[::-1][:NEIGHBOURS] if scores[index] > 0.01]


def pair_depth(frames: tuple[Frame, Frame], photos: tuple[np.ndarray, ...], near: float, far: float) -> np.ndarray:
    """The first frame's z-depth, NaN where unknown. cv2.stereoRectify would crop views that converge."""
    left, right = (frame.camera_to_world for frame in frames)
    baseline, focal = right[:3, 3] - left[:3, 3], frames[0].intrinsics[0, 0]
    down = unit(np.cross(left[:3, 2], baseline))
    axes = np.stack([unit(baseline), down, np.cross(unit(baseline), down)])
    turned = rays(frames[0]) @ axes.T
    forward = turned[..., 2].clip(min=0.4)  # what lies further aside would fill the rectified picture
    pixels = focal * turned[..., :2] / forward[..., None]
    disparity_at_1 = focal * np.linalg.norm(baseline) / forward
    least = disparity_at_1.min() / far
    count = 16 * int(min(disparity_at_1.max() / near - least, max(frames[0].size) / 2) / 16 + 1)
    corner = pixels.min((0, 1)) - [count, 0]  # SGBM leaves so many columns out
    size, rectified = (pixels.max((0, 1)) - corner + 2).astype(int), []
    for frame, photo, shift in zip(frames, photos, (0, least), strict=True):
        camera = np.array([[focal, 0, shift - corner[0]], [0, focal, -corner[1]], [0, 0, 1]])
        homography = camera @ axes @ frame.camera_to_world[:3, :3] @ np.linalg.inv(TO_OPENCV @ frame.intrinsics)
        rectified.append(cv2.warpPerspective(photo, homography, size.tolist()))
    # The penalties are 8 and 32 for each channel of a window's pixel. disp12MaxDiff is the left-right check.
    checks = {"disp12MaxDiff": 1, "uniquenessRatio": 10, "speckleWindowSize": 100, "speckleRange": 2}
    penalties = {"P1": 24 * WINDOW**2, "P2": 96 * WINDOW**2, "preFilterCap": 63}
    matcher = cv2.StereoSGBM.create(0, count, WINDOW, mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY, **checks, **penalties)
    columns, rows = np.moveaxis(np.rint(pixels - corner).astype(int), 2, 0)
    found = matcher.compute(*rectified)[rows, columns] / 16
    inside = rectified[1][rows, np.rint(columns - found).astype(int).clip(0, size[0] - 1)].any(-1)
    return np.where((found > 0) & inside & (turned[..., 2] > 0.4), disparity_at_1 / (found.clip(min=0) + least), np.nan)


def stereo_depths(scene: Scene, depths: tuple[float, float] | None) -> Iterator[tuple[Frame, np.ndarray]]:
    """The mean of the depths that two of a frame's pairs agree on."""
    photos = [frame.load().rgb for frame in scene.frames]
    for frame, photo in zip(scene.frames, photos, strict=True):
        if depths:
            near, middle, far = np.geomspace(*depths, 3) / scene.scale
        elif scene.points is None:
            raise SystemExit("The scene has no sparse points, so give --depths NEAR FAR.")
        else:
            in_camera = trimesh.transform_points(scene.points.positions, np.linalg.inv(frame.camera_to_world))
            if not len(seen := find_anchors(in_camera, frame.intrinsics, frame.size).depths):
                continue
            near, middle, far = np.quantile(seen, [0.01, 0.5, 0.99]) * [0.7, 1, 1.5]
        if others := neighbours(frame, scene.frames, middle):
            maps = np.stack([pair_depth((frame, scene.frames[i]), (photo, photos[i]), near, far) for i in others])
            agreed = (np.abs(maps / maps[:, None] - 1) < TOLERANCE).sum(0) >= min(2, len(maps))
            yield frame, np.where(agreed, maps, 0).sum(0) / agreed.sum(0).clip(min=1)


def reconstruct(
    path: Path, mesh: Path, side: int = 768, voxel: float = 0.01, depths: tuple[float, float] | None = None
) -> dict[str, float]:
    """Write the mesh, and return the seconds taken. Photos shrink to `side`; `depths` is the range to search."""
    wall, cpu = time.monotonic(), time.process_time()
    data = SceneSettings(path=path, held_out=0, ignore=("prior_depth", "prior_normal", "sensor_depth"), downscale=1)
    data = data.model_copy(update={"stereo": StereoSettings(enabled=False)})  # ours would give it points, and take time
    downscale = max(max(*load_scene(data).frames[0].size) / side, 1)
    scene = load_scene(data.model_copy(update={"downscale": downscale}))
    fuse(scene, stereo_depths(scene, depths), voxel, np.inf, min_views=1).export(mesh)
    return {"seconds": time.monotonic() - wall, "cpu_seconds": time.process_time() - cpu}


def rays(frame: Frame) -> np.ndarray:
    """(H, W, 3) in the world's axes, each of z-depth 1."""
    rows, columns = np.indices(frame.size) + 0.5
    in_camera = np.dstack([columns, rows, np.ones(frame.size)]) @ np.linalg.inv(frame.intrinsics).T
    return in_camera @ frame.camera_to_world[:3, :3].T


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("mesh", type=Path)
    parser.add_argument("--side", type=int, default=768, help="photos shrink to this longer side (%(default)s)")
    parser.add_argument("--voxel", type=float, default=0.01, help="a voxel's side (%(default)s)")
    parser.add_argument("--depths", type=float, nargs=2, help="the range to search; by default from the sparse points")
    print(json.dumps({name: round(value, 1) for name, value in reconstruct(**vars(parser.parse_args())).items()}))
