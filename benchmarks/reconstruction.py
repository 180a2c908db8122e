"""Time ND-SDF from launch to mesh, and score the mesh.

python benchmarks/reconstruction.py SCENE TRUTH OUT [FILE.yaml ...] [key=value ...] [--threshold 0.05]

TRUTH holds reference_points.ply, optionally thin_points.ply, and the depth frames that the reference came
from: camera-intrinsics.txt, NAME.depth.png and NAME.pose.txt. Without those points the frames count as exact, and
the reference is what three of them see. OUT is a new run folder.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree
from timing import timed_training

from toolkit.images.files import read_integer_map
from toolkit.scenes.depth_maps import back_project

THRESHOLD, FARTHEST_MEASUREMENT, BEHIND_MEASUREMENT = 0.05, 3.5, 0.1  # metres
SAMPLES_PER_SQUARE_METRE = 10_000
POINTS = "reference_points.ply"


def depth_frames(truth: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for pose_file in truth.glob("*.pose.txt"):
        millimetres = read_integer_map(pose_file.with_name(pose_file.name.replace("pose.txt", "depth.png")))
        yield np.loadtxt(pose_file), millimetres / 1000


def exact_points(truth: Path) -> np.ndarray:
    """One in each cubic centimetre."""
    intrinsics = np.loadtxt(truth / "camera-intrinsics.txt")[:3, :3] + [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    points = np.vstack([trimesh.transform_points(back_project(z, intrinsics), pose) for pose, z in depth_frames(truth)])
    points = points[trimesh.grouping.unique_rows(np.floor(100 * points).astype(int))[0]]
    return points[covered_by_reference(points, truth)]


def covered_by_reference(points: np.ndarray, truth: Path) -> np.ndarray:
    """The reference says nothing about space that no depth frame saw, so the mesh is not judged there."""
    intrinsics = np.loadtxt(truth / "camera-intrinsics.txt")[:3, :3]
    farthest, fewest = (FARTHEST_MEASUREMENT, 1) if (truth / POINTS).exists() else (np.inf, 3)
    views = np.zeros(len(points), dtype=int)
    for pose, metres in depth_frames(truth):
        limit = np.where((metres > 0) & (metres < farthest), metres + BEHIND_MEASUREMENT, 0)
        limit = np.pad(limit, 1)  # whatever falls outside the image lands on this border
        projected = trimesh.transform_points(points, np.linalg.inv(pose)) @ intrinsics.T
        depth = projected[:, 2]
        pixels = np.rint(projected[:, 1::-1] / depth[:, None].clip(min=0.1)).clip(-1, metres.shape).astype(int)
        views += (depth > 0.1) & (depth < limit[tuple(pixels.T + 1)])
    return views >= fewest


def score(mesh_file: Path, truth: Path, threshold: float = THRESHOLD) -> dict[str, float]:
    def read_points(name: str) -> np.ndarray:
        return np.asarray(trimesh.load(truth / name).vertices)  # type: ignore[attr-defined]

    def share_near(queries: np.ndarray, targets: np.ndarray) -> float:
        return float((KDTree(targets).query(queries, distance_upper_bound=threshold)[0] < threshold).mean())

    mesh = trimesh.load_mesh(mesh_file)
    samples = trimesh.sample.sample_surface(mesh, int(mesh.area * SAMPLES_PER_SQUARE_METRE), seed=0)[0]
    samples = samples[covered_by_reference(samples, truth)]
    reference = read_points(POINTS) if (truth / POINTS).exists() else exact_points(truth)
    precision, recall = share_near(samples, reference), share_near(reference, samples)
    scores = {"fscore": 2 * precision * recall / (precision + recall or 1), "precision": precision, "recall": recall}
    if (truth / "thin_points.ply").exists():
        scores["thin_recall"] = share_near(read_points("thin_points.ply"), samples)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("scene", "truth", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--threshold", type=float, default=THRESHOLD, help="of the F-score (%(default)s)")
    arguments = parser.parse_args()
    if not any(arguments.truth.glob("*.pose.txt")):
        parser.error(f"{arguments.truth} holds no depth frames")

    figures = timed_training(arguments.scene, arguments.out, arguments.settings)
    figures |= score(arguments.out / "mesh.ply", arguments.truth, arguments.threshold)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
