"""What every reader returns: posed frames, moved into the cube [-1, 1]³."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from toolkit.surface.scenes.depth_maps import back_project, normals_from_depth
from toolkit.training.errors import InputError

# Room behind the outermost walls. A surface that cannot turn opaque before its ray ends moves inwards.
_MARGIN = 0.1


@dataclass(frozen=True)
class Frame:
    """One photo. Camera axes are OpenCV's (x right, y down, z forward), and pixel centres lie at +½."""

    name: str
    rgb: np.ndarray  # (H, W, 3) uint8
    intrinsics: np.ndarray  # (3, 3)
    camera_to_world: np.ndarray  # (4, 4)
    prior_depth: np.ndarray | None = None  # (H, W) z-depth up to a scale and shift
    prior_normal: np.ndarray | None = None  # (H, W, 3) in camera axes, facing the camera
    prior_mask: np.ndarray | None = None  # (H, W) bool: where the priors may be used
    sensor_depth: np.ndarray | None = None  # (H, W) z-depth in the pose's units, 0 where unknown

    @property
    def size(self) -> tuple[int, int]:
        return self.rgb.shape[0], self.rgb.shape[1]


@dataclass(frozen=True)
class Scene:
    frames: list[Frame]
    box: np.ndarray  # (2, 3) corners within the cube; it holds the surfaces and the cameras
    to_world: np.ndarray  # (4, 4) similarity from the cube to the input's coordinates
    reference_points: np.ndarray | None = None  # (N, 3) in the input's coordinates, for scoring only

    @property
    def camera_centres(self) -> np.ndarray:
        return np.stack([frame.camera_to_world[:3, 3] for frame in self.frames])

    @property
    def facts(self) -> dict[str, Any]:
        """What a trained model is tied to. Rounded, as the last digits may differ between machines."""
        return {"frames": len(self.frames), "to_world": self.to_world[:3].round(4).tolist()}

    def split(self, held_out: int) -> tuple[list[Frame], list[Frame]]:
        """The frames to train on, and `held_out` evenly spaced others."""
        count = len(self.frames)
        if held_out >= count:
            raise InputError(f"data.held_out={held_out} leaves none of the {count} frames to train on. Lower it.")
        chosen = {(2 * index + 1) * count // (2 * held_out) for index in range(held_out)}
        training = [frame for index, frame in enumerate(self.frames) if index not in chosen]
        return training, [self.frames[index] for index in sorted(chosen)]

    def describe(self) -> str:
        first = self.frames[0]
        maps = {"sensor depth": first.sensor_depth, "depth priors": first.prior_depth, "normals": first.prior_normal}
        found = ", ".join(name for name, image in maps.items() if image is not None) or "no depth or normals"
        extent = (self.box[1] - self.box[0]) * np.linalg.norm(self.to_world[:3, 0])
        height, width = first.size
        box = " x ".join(f"{side:.3g}" for side in extent)
        lines = [f"{len(self.frames)} frames of {width}x{height} with {found}, in a box of {box}"]
        return "\n".join(lines + [f"warning: {text}" for text in self._suspicions()])

    def _suspicions(self) -> Iterator[str]:
        """Signs of a mistake in data that is nevertheless possible."""
        frames, first = self.frames[:: len(self.frames) // 8 + 1], self.frames[0]
        if np.abs(first.intrinsics[:2, 2] / first.size[::-1] - 0.5).max() > 0.2:
            yield "the principal point is far off centre. Are the intrinsics those of another image size?"
        if first.prior_mask is not None and not any(np.any(frame.prior_mask) for frame in self.frames):
            yield "the masks leave no pixel at which a prior may be used."
        if first.prior_normal is not None:
            z = np.concatenate(
                [
                    np.where(f.prior_mask is None or f.prior_mask, np.asarray(f.prior_normal)[..., 2], 0).ravel()
                    for f in frames
                ]
            )
            if z.mean() > 0:
                yield "the normals point away from the camera. They look flipped, or in OpenGL axes."
        if first.sensor_depth is not None and max(np.asarray(frame.sensor_depth).max() for frame in self.frames) < 0.05:
            yield "the measured depths are tiny beside the cameras' path. Are the poses in another unit?"


def make_scene(frames: Sequence[Frame], bounds: np.ndarray | None, to_world: np.ndarray) -> Scene:
    """Fit frames into the cube.

    Args:
        bounds: (2, 3) corners of the surfaces in the poses' coordinates; None finds them from sensor depth.
        to_world: (4, 4) from the poses' coordinates to those in which the mesh is wanted.
    """
    if bounds is None:
        bounds = _measured_bounds(frames)
    corners = np.concatenate([bounds, [frame.camera_to_world[:3, 3] for frame in frames]])
    low, high = corners.min(0), corners.max(0)
    centre, half_sides = (low + high) / 2, (high - low) / 2
    half_sides += _MARGIN * half_sides.max()
    scale = float(half_sides.max())
    from_cube = np.diag([scale, scale, scale, 1.0])
    from_cube[:3, 3] = centre
    prior_spread = _prior_depth_spread(frames)

    def normalise(frame: Frame) -> Frame:
        pose = frame.camera_to_world.copy()
        pose[:3, 3] = (pose[:3, 3] - centre) / scale
        frame = replace(frame, camera_to_world=pose)
        if frame.prior_depth is not None:
            frame = replace(frame, prior_depth=frame.prior_depth / prior_spread)
        if frame.sensor_depth is not None:
            depth = frame.sensor_depth / scale
            frame = replace(frame, sensor_depth=depth)
            if frame.prior_normal is None:
                normals, valid = normals_from_depth(depth, frame.intrinsics)
                mask = valid if frame.prior_mask is None else valid & frame.prior_mask
                frame = replace(frame, prior_normal=normals, prior_mask=mask)
        return frame

    return Scene(list(map(normalise, frames)), np.stack([-half_sides, half_sides]) / scale, to_world @ from_cube)


def _measured_bounds(frames: Sequence[Frame]) -> np.ndarray:
    points = []
    for frame in frames:
        assert frame.sensor_depth is not None
        stride = max(1, frame.size[1] // 80)
        in_camera = back_project(frame.sensor_depth, frame.intrinsics, stride)
        points.append(in_camera @ frame.camera_to_world[:3, :3].T + frame.camera_to_world[:3, 3])
    return np.quantile(np.concatenate(points), [0.001, 0.999], axis=0)  # stray readings must not set the scale


def _prior_depth_spread(frames: Sequence[Frame]) -> float:
    """The depth range of a typical frame. Dividing by it gives the same loss for priors in any unit."""
    spreads = []
    for frame in frames:
        if frame.prior_depth is not None:
            values = frame.prior_depth if frame.prior_mask is None else frame.prior_depth[frame.prior_mask]
            if values.size:
                spreads.append(np.ptp(np.quantile(values, [0.01, 0.99])))
    return float(np.median(spreads) if spreads else 0) or 1.0
