"""A scene whose frames carry their corrected depth and poses."""

from dataclasses import replace
from functools import partial

import numpy as np

from toolkit.surface.cameras.thumbnails import Thumbnails
from toolkit.surface.priors.bundle_adjustment import carried_over
from toolkit.surface.priors.correction import Correction
from toolkit.surface.scenes.depth_maps import normals_from_depth
from toolkit.surface.scenes.frames import Frame, Maps, resize_map
from toolkit.surface.scenes.scene import Scene


def poses_of(frames: list[Frame]) -> np.ndarray:
    return np.stack([frame.camera_to_world for frame in frames])


def with_poses(scene: Scene, poses: np.ndarray) -> Scene:
    """`poses` (I, 4, 4) are the training frames'. The other frames move as their neighbours did."""
    given = poses_of(scene.training_frames)
    if np.allclose(given, poses, rtol=0, atol=1e-6):
        return scene

    def moved(frames: list[Frame], poses: np.ndarray) -> list[Frame]:
        return [replace(frame, camera_to_world=pose) for frame, pose in zip(frames, poses, strict=True)]

    def following(frames: list[Frame]) -> list[Frame]:
        return frames and moved(frames, carried_over(given, poses, poses_of(frames)))

    return replace(
        scene,
        frames=following(scene.frames),
        training_frames=moved(scene.training_frames, poses),
        held_out_frames=following(scene.held_out_frames),
        points=None,  # they fit the given poses
    )


def with_corrected_priors(scene: Scene, correction: Correction) -> Scene:
    def load(image: int, frame: Frame, size: np.ndarray) -> Maps:
        maps = frame.load()
        if maps.prior_depth is None:
            return maps
        confidence = correction.confidences[image, : size[0], : size[1]] / np.float32(255)
        depth = correction.warps.depth(image, maps.prior_depth) * maps.prior_mask
        if "prior_normal" not in scene.maps:  # without any, the photos' texture would dent the surface
            normals, smooth = normals_from_depth(depth, frame.intrinsics)
            maps = maps._replace(prior_normal=normals * smooth[..., None])
        return maps._replace(prior_depth=depth, depth_confidence=resize_map(confidence, frame.size, False))

    sizes = (Thumbnails.sizes_of(scene.training_frames) + 1) // 2
    frames = [replace(f, load=partial(load, image, f, sizes[image])) for image, f in enumerate(scene.training_frames)]
    return replace(scene, training_frames=frames, priors_corrected=True)


def with_scaled_sensor(scene: Scene, factor: float) -> Scene:
    def load(frame: Frame) -> Maps:
        maps = frame.load()
        return maps if maps.sensor_depth is None else maps._replace(sensor_depth=maps.sensor_depth * np.float32(factor))

    return replace(scene, training_frames=[replace(f, load=partial(load, f)) for f in scene.training_frames])
