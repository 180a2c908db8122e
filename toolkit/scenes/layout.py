"""Whether a capture shows a room or an object, and the box that holds it.

Estimates are made in the first camera's axes, so they turn and scale with the world. Where gravity is known, those
axes are first levelled.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from toolkit.common.errors import InputError
from toolkit.scenes.files.matrices import affine
from toolkit.scenes.frames import Frame

Mode = Literal["room", "object"]

# A margin behind the outermost walls. A surface that cannot turn opaque before its ray ends moves inwards.
_MARGIN = 0.1
_ROOM_PER_CAMERA_PATH = 3


class Layout(NamedTuple):
    mode: Mode
    from_cube: np.ndarray  # (4, 4) similarity to the poses' coordinates
    half_sides: np.ndarray  # (3,) of the box within the cube
    origin: str  # what the box was taken from, in words


class Cameras:
    def __init__(self, frames: Sequence[Frame]) -> None:
        poses = np.stack([frame.camera_to_world for frame in frames])
        self.rotations, self.centres, self.forwards = poses[:, :3, :3], poses[:, :3, 3], poses[:, :3, 2]
        tangents = np.median([frame.size[::-1] / (2 * frame.intrinsics.diagonal()[:2]) for frame in frames], 0)
        self.reach = float(tangents.max())  # the tangent of half the wider field of view

    def share_facing(self, points: np.ndarray) -> np.ndarray:
        """The share of cameras that have a point (3,) in view, or each of points (N, 1, 3)."""
        facing = np.zeros(points.shape[:-2])
        for centre, forward in zip(self.centres, self.forwards, strict=True):
            rays = (points - centre).reshape(*facing.shape, 3)
            facing += rays @ forward > np.linalg.norm(rays, axis=-1) * np.cos(np.arctan(self.reach))
        return facing / len(self.centres)

    def surround(self, point: np.ndarray) -> bool:
        """Whether they go around it with no gap of 120°, and not just over a patch in front of it."""
        sides = trimesh.unitize(self.centres - point)
        across = sides @ np.linalg.eigh(np.cov(sides.T))[1][:, 1:]
        angles = np.sort(np.arctan2(across[:, 0], across[:, 1]))
        widest_gap = np.diff(angles, append=angles[0] + 2 * np.pi).max()
        return bool(widest_gap < 2 * np.pi / 3 and np.linalg.norm(sides.mean(0)) < 0.85)

    def distance_to(self, point: np.ndarray) -> float:
        return float(np.median(np.linalg.norm(self.centres - point, axis=1)))

    def focus(self) -> np.ndarray | None:
        """The point nearest to all optical axes, if the cameras look at it from several sides."""
        across = np.eye(3) - self.forwards[:, :, None] * self.forwards[:, None]
        if np.linalg.eigvalsh(across.mean(0))[0] < 0.01:  # the axes are parallel, within about 6 degrees
            return None
        point = np.linalg.solve(across.sum(0), np.einsum("nij,nj->i", across, self.centres))
        return point if self.share_facing(point) >= 0.8 else None


def declared_layout(cameras: Cameras, bounds: np.ndarray, mode: Mode | None, zoom: float) -> Layout | None:
    """None if the bounds cannot be meant for these cameras, as when the poses were never normalised."""
    centre, half_sides = bounds.mean(0), np.ptp(bounds, axis=0) / 2
    outside = (np.abs(cameras.centres - centre) / half_sides).max(1)
    apparent_size = half_sides.max() / max(cameras.distance_to(centre) * cameras.reach, 1e-30)
    path = np.ptp(cameras.centres, axis=0).max() / half_sides.max()
    if (np.median(outside) > 2 and apparent_size < 0.1) or (0 < path < 0.03 and len(outside) > 3):
        return None
    around = np.median(np.linalg.norm((cameras.centres - centre) / half_sides, axis=1)) > 1
    mode = mode or ("object" if around and cameras.share_facing(centre) >= 0.8 else "room")
    if mode == "room" and np.median(outside) > 2:
        return None
    return _fit(cameras, mode, np.eye(3), bounds, zoom, "the declared bounds")


def estimated_layout(
    cameras: Cameras,
    points: np.ndarray | None,
    measured: bool,
    mode: Mode | None,
    zoom: float,
    up: np.ndarray | None = None,
    stereo: bool = False,
) -> Layout:
    """`points` are (N, 3) on the surfaces. If they are `measured` by a depth sensor, few are stray.

    With `up`, one axis of the box is vertical. With `stereo`, an object's box is what the cameras were aimed at.
    """
    focus, axes, free, wanted = cameras.focus(), cameras.rotations[0], np.ones(3), mode
    if up is not None:
        axes, free = _levelled(axes, up)
    if points is not None:
        if focus is not None and mode != "room":
            nearby = np.linalg.norm(points - focus, axis=1) < cameras.distance_to(focus)
            mode = mode or ("object" if nearby.mean() > 0.7 and not measured else "room")
            if stereo:
                mode = "object" if wanted is None and cameras.surround(focus) else mode
                nearby = _aimed_at(cameras, focus, points)
            if mode == "object" and nearby.sum() >= 10:
                points = points[nearby]
        stray = 0.001 if measured else 0.005
        axes = axes @ _tightest_axes(points @ axes, free)
        bounds = np.quantile(points @ axes, [stray, 1 - stray], axis=0)
        if mode == "object":  # features are sparse at an object's rim
            bounds += 2 * _MARGIN * np.ptp(bounds, axis=0).max() / 2 * np.array([[-1], [1]])
        return _fit(cameras, mode or "room", axes, bounds, zoom, "the depth" if measured else "the sparse points")

    if focus is not None:
        centre, half_side, origin = focus @ axes, cameras.distance_to(focus), "where the cameras look"
        if mode != "room":
            mode, half_side = "object", half_side * min(cameras.reach, 0.7)
    elif mode == "object":
        raise InputError(
            "data.mode=object needs bounds, sparse points, or cameras that look at one place from several sides. "
            "This scene has none of them. Check its camera axes with the inspect verb, or set data.mode=room."
        )
    else:
        path = cameras.centres @ axes
        centre, origin = (path.min(0) + path.max(0)) / 2, "the cameras' path alone"
        half_side = _ROOM_PER_CAMERA_PATH * np.ptp(path, axis=0).max() / 2
    return _fit(cameras, mode or "room", axes, centre + half_side * np.array([[-1], [1]]), zoom, origin)


def _aimed_at(cameras: Cameras, focus: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(N,) bool: what most cameras face if they walk around it, and else a façade without its far background."""
    if cameras.surround(focus):
        return cameras.share_facing(points[:, None]) >= 0.6
    return np.linalg.norm(points - focus, axis=1) < 1.5 * cameras.distance_to(focus)


def without_margin(box: np.ndarray) -> np.ndarray:
    """The bounds that would give a room this box."""
    return box - np.sign(box) * _MARGIN / (1 + _MARGIN)


def _fit(cameras: Cameras, mode: Mode, axes: np.ndarray, bounds: np.ndarray, zoom: float, origin: str) -> Layout:
    """`bounds` are along `axes`. A room's box also holds its cameras."""
    if zoom != 1:
        bounds = bounds.mean(0) + zoom * (bounds - bounds.mean(0))
    corners = np.concatenate([bounds, cameras.centres @ axes]) if mode == "room" else bounds
    low, high = corners.min(0), corners.max(0)
    half_sides = (high - low) / 2
    if mode == "room":
        half_sides += _MARGIN * half_sides.max()
    scale = half_sides.max()
    if not scale > 1e-9 * np.abs(corners).max():
        raise InputError("All cameras are in one place, and nothing else gives the scene a size. Check the poses.")
    return Layout(mode, affine(scale * axes, axes @ (low + high) / 2), half_sides / scale, origin)


def _levelled(axes: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The axes after the least turn that makes one of them vertical, and (3,) with a 1 for that one."""
    cosines = up @ axes
    vertical = np.abs(cosines).argmax()
    turn = Rotation.align_vectors(np.sign(cosines[vertical]) * up, axes[:, vertical])[0]
    return turn.as_matrix() @ axes, np.eye(3)[vertical]


def _tightest_axes(points: np.ndarray, free: np.ndarray) -> np.ndarray:
    """(3, 3) columns: the axes of a small box around the points, in the order nearest to x, y, z.

    A box around the convex hull would follow the few outermost points, so this one minimises the volume
    between quantiles, by a search over ever smaller rotations. `free` is 1 for each axis that they may turn about.
    """
    points = points[:: len(points) // 2000 + 1]
    points = points - points.mean(0)
    slack = 0.02 * np.linalg.norm(points, axis=1).mean()  # a flat cloud has no volume in any axes that hold its plane
    best, ranks = np.eye(3), np.array([0.02, 0.98]) * (len(points) - 1)
    for spread in (1.0, 0.3, 0.1, 0.03):
        turns = Rotation.from_rotvec(np.random.default_rng(0).normal(0, spread, (200, 3)) * free).as_matrix()
        candidates = np.concatenate([best[None], best @ turns])
        along = np.sort(candidates.transpose(0, 2, 1) @ points.T)  # several times faster than np.quantile
        low, high = (along[..., int(i)] * (1 - i % 1) + along[..., math.ceil(i)] * (i % 1) for i in ranks)
        best = candidates[(high - low + slack).prod(1).argmin()]
    relabelled = best @ Rotation.create_group("O").as_matrix()
    return relabelled[np.trace(relabelled, axis1=1, axis2=2).argmax()]
