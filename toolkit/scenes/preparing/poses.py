"""Camera poses and sparse points from photos, by COLMAP."""

import math
import shutil
from itertools import combinations
from pathlib import Path
from typing import Any

import torch

from toolkit.common.errors import InputError, import_extra
from toolkit.common.progress_bars import polled_bar, progress_bar
from toolkit.images.files import matching_images, read_header
from toolkit.scenes.preparing.failures import HOW_TO_SHOOT

_MAX_FOR_ALL_PAIRS, _DOUBLINGS = 60, 10
_ENOUGH_OF_A_VIDEO = 0.95  # its other frames show the same
_LARGE_SIDE = 1000
_FEATURES = {"max_num_features": 4096}
# SIFT first doubles a picture's sides, which takes three quarters of its time. A large one has enough without that.
_FEATURES_IF_LARGE = _FEATURES | {"first_octave": 0, "peak_threshold": 0.003}
# Fainter ones too, and with affine shapes, which still match after a wide step.
_MORE_FEATURES = {"max_num_features": 8192, "peak_threshold": 0.003, "estimate_affine_shape": True}
_RANSAC = {"max_num_trials": 1000}  # only pairs that share nothing use up COLMAP's 10,000
_MAPPING = {"ba_global_frames_ratio": 1.4, "ba_global_points_ratio": 1.4}  # as in COLMAP's preset for videos


def estimate_poses(project: Path, in_sequence: bool, seed: int = 0) -> None:
    """From `project`/images, with a subfolder per camera, to the largest model in `project`/sparse.

    COLMAP's database keeps the features and matches that an earlier call found.
    """
    colmap = import_extra("pycolmap", "capture")
    colmap.logging.minloglevel = 3  # its progress and its retries would bury our own messages
    colmap.set_random_seed(seed)
    images, database, partial = project / "images", project / "database.db", project / ".sparse.partial"
    count, threads = len(frames := matching_images(images, "*/*")), {"num_threads": torch.get_num_threads()}
    # Sequential matching also tries neighbours at doubling distances, which closes short loops.
    if in_sequence and count > _MAX_FOR_ALL_PAIRS:
        match, pairs = colmap.match_sequential, sum(max(count - 2**power, 0) for power in range(_DOUBLINGS))
        pairing = {"overlap": _DOUBLINGS}
    else:
        match, pairs, pairing = colmap.match_exhaustive, math.comb(count, 2), {}

    def largest_model(features: dict[str, Any], max_ratio: float) -> Any:
        with colmap.Database.open(database) as stored:

            def described() -> int:
                return sum(stored.exists_descriptors(image.image_id) for image in stored.read_all_images())

            with polled_bar(described, "finding features", count):
                extraction = threads | {"sift": features}
                colmap.extract_features(database, images, [], "PER_FOLDER", extraction_options=extraction)
            with polled_bar(stored.num_matched_image_pairs, "matching pairs", pairs):
                matching, ransac = threads | {"sift": {"max_ratio": max_ratio}}, _RANSAC | {"random_seed": seed}
                match(database, matching, pairing, {"ransac": ransac})
        partial.mkdir(exist_ok=True)
        options = threads | _MAPPING | {"random_seed": seed, "min_model_size": min(count, 10)}
        with progress_bar(title="placing cameras", total=count, leave=False) as bar:
            # Each model starts anew from two pictures.
            follow = {"initial_image_pair_callback": lambda: bar.update(2 - bar.n), "next_image_callback": bar.update}
            models = colmap.incremental_mapping(database, images, partial, options, **follow).values()
        return max(models, key=colmap.Reconstruction.num_reg_images, default=colmap.Reconstruction())

    is_large = all(max(read_header(frame).stored_size) >= _LARGE_SIDE for frame in frames)
    model = largest_model(_FEATURES_IF_LARGE if is_large else _FEATURES, 0.8)
    if len(placed := set(model.reg_image_ids())) < count * (_ENOUGH_OF_A_VIDEO if in_sequence else 1):
        print(f"{count - len(placed)} frames have no pose, so more features are tried", flush=True)
        with colmap.Database.open(database) as stored:
            _forget_features(stored, placed)
        model = max(model, largest_model(_MORE_FEATURES, 0.85), key=colmap.Reconstruction.num_reg_images)
    shutil.rmtree(partial)
    if model.num_reg_images() < 3:
        raise InputError(f"COLMAP could not relate the {count} pictures in {images} to each other. {HOW_TO_SHOOT}")
    partial.mkdir()
    model.write(partial)
    partial.rename(project / "sparse")


def _forget_features(database: Any, placed: set[int]) -> None:
    """COLMAP skips the pairs that it has tried. Those of placed pictures that share nothing stay so, and are most."""
    for pair in combinations([image.image_id for image in database.read_all_images()], 2):
        if database.exists_matches(*pair) and (
            not placed.issuperset(pair) or len(database.read_two_view_geometry(*pair).inlier_matches)
        ):
            database.delete_two_view_geometry(*pair)
            database.delete_matches(*pair)
    database.clear_keypoints()
    database.clear_descriptors()
