"""Time ND-SDF from launch to mesh, and score the mesh.

python benchmarks/reconstruction.py SCENE TRUTH OUT [FILE.yaml ...] [key=value ...] [--threshold 0.05]

TRUTH holds reference_points.ply, optionally thin_points.ply, and the depth frames that the reference came
from: camera-intrinsics.txt, NAME.depth.png and NAME.pose.txt. OUT is a new run folder.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree
from timing import timed_training

from toolkit.images.files import read_integer_map

THRESHOLD, FARTHEST_MEASUREMENT, BEHIND_MEASUREMENT = 0.05, 3.5, 0.1  # metres
SAMPLES_PER_SQUARE_METRE = 10_000


def covered_by_reference(points: np.ndarray, truth: Path) -> np.ndarray:
    """The reference says nothing about space that no depth frame saw, so the mesh is not judged there."""
    intrinsics = np.loadtxt(truth / "camera-intrinsics.txt")[:3, :3]
    covered = np.zeros(len(points), dtype=bool)
    for pose_file in truth.glob("*.pose.txt"):
        metres = read_integer_map(pose_file.with_name(pose_file.name.replace("pose.txt", "depth.png"))) / 1000
        limit = np.where((metres > 0) & (metres < FARTHEST_MEASUREMENT), metres + BEHIND_MEASUREMENT, 0)
        limit = np.pad(limit, 1)  # whatever falls outside the image lands on this border
        projected = trimesh.transform_points(points, np.linalg.inv(np.loadtxt(pose_file))) @ intrinsics.T
        depth = projected[:, 2]
        pixels = np.rint(projected[:, 1::-1] / depth[:, None].clip(min=0.1)).clip(-1, metres.shape).astype(int)
        covered |= (depth > 0.1) & (depth < limit[tuple(pixels.T + 1)])
    return covered


def score(mesh_file: Path, truth: Path, threshold: float = THRESHOLD) -> dict[str, float]:
    def read_points(name: str) -> np.ndarray:
        return np.asarray(trimesh.load(truth / name).vertices)  # type: ignore[attr-defined]

    def share_near(queries: np.ndarray, targets: np.ndarray) -> float:
        return float((KDTree(targets).query(queries, distance_upper_bound=threshold)[0] < threshold).mean())

    mesh = trimesh.load_mesh(mesh_file)
    samples = trimesh.sample.sample_surface(mesh, int(mesh.area * SAMPLES_PER_SQUARE_METRE), seed=0)[0]
    samples, reference = samples[covered_by_reference(samples, truth)], read_points("reference_points.ply")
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
    if not (arguments.truth / "reference_points.ply").is_file():
        parser.error(f"{arguments.truth} holds no reference_points.ply")

    figures = timed_training(arguments.scene, arguments.out, arguments.settings)
    figures |= score(arguments.out / "mesh.ply", arguments.truth, arguments.threshold)
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
