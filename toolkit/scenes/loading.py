"""Posed photos in any supported format, as a scene in the cube [-1, 1]³."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from toolkit.scenes.normalise import make_scene
from toolkit.scenes.poses import with_poses
from toolkit.scenes.readers import read_capture
from toolkit.scenes.readers.built_in import built_in_room
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import SceneSettings, StereoSettings
from toolkit.scenes.stored import SCENE_FILE, open_scene
from toolkit.training.checkpoints.weights import read_weights


def load_scene(data: SceneSettings | Path | str | None = None) -> Scene:
    """Read the capture that the settings describe, or that at a path; without one, the built-in room.

    Its depth is neither corrected nor fused, unless the path is a prepared scene, such as a run's prepared/.
    """
    settings = data if isinstance(data, SceneSettings) else SceneSettings(path=None if data is None else Path(data))
    if settings.path is None:
        capture, reference_points = built_in_room()
        return replace(make_scene(capture, settings), reference_points=reference_points)
    if (settings.path / SCENE_FILE).is_file():
        return open_scene(settings.path / SCENE_FILE)
    return make_scene(read_capture(settings.path, settings.crop, settings.images), settings)


def load_as_trained(data: SceneSettings, weights: Path | None) -> Scene:
    """The capture in the cube and the cells of these weights, if they were trained on it.

    This is how a run that has no prepared scene, as none of the first two releases has, gets its own again.
    """
    scene = load_scene(data)
    if weights is None:
        return scene
    facts = read_weights(weights, needs_frozen=False)[1].get("facts", {})
    if data.path and facts.get("frames") == len(scene.frames) and not scene.facts.items() <= facts.items():
        capture = read_capture(data.path, data.crop, data.images)
        plain = data.model_copy(update={"stereo": StereoSettings(enabled=False)})
        # The cube depends on stereo's points, and on gravity, which was read otherwise then.
        for vertical, settings in product((capture.up, None, np.array([0.0, 1, 0])), (plain, data)):
            if (other := make_scene(replace(capture, up=vertical), settings)).facts.items() <= facts.items():
                up = None if scene.up is None else scene.to_world[:3, :3] @ scene.up @ other.to_world[:3, :3]
                scene = replace(other, up=None if up is None else up / np.linalg.norm(up))
                break
    if scene.cell is None or "cell" not in facts:
        return replace(scene, cell=None)
    same_scene = math.isclose(facts["scale"], scene.scale, rel_tol=0.1)
    return replace(scene, cell=facts["cell"] / scene.scale, cell_is_guess=False) if same_scene else scene


def with_trained_poses(scene: Scene, weights: Path) -> Scene:
    """With the adjusted poses that a fused start holds among its weights, and which its surface fits."""
    tensors = read_weights(weights, needs_frozen=False)[0]
    poses = next((tensors[name].double().numpy() for name in tensors if name.endswith("start.poses")), np.zeros(0))
    return with_poses(scene, poses) if len(poses) == len(scene.training_frames) and np.isfinite(poses).all() else scene
