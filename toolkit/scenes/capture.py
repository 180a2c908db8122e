"""What a reader returns: cameras and the names of files, in the input's coordinates. No pixel is read yet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from toolkit.scenes.lens import Lens, Size

MapKind = Literal[
    "prior_depth", "prior_normal", "prior_mask", "sensor_depth", "depth_confidence", "object_mask", "pixel_mask"
]
Split = Literal["train", "val", "test", "unlisted"]
LeftOut = tuple[tuple[str, list[str]], ...]  # reasons, each with the user's names for the photos that it keeps unused


class MapSource(NamedTuple):
    """A map that belongs to a photo. It covers the same view at any size, unless it has its own intrinsics."""

    name: str
    read: Callable[[], np.ndarray]  # float32, in the meaning that `Maps` gives its kind
    intrinsics: Callable[[Size], np.ndarray] | None = None


@dataclass(frozen=True)
class Shot:
    """Camera axes are OpenCV's (x right, y down, z forward), and pixel centres lie at +½."""

    name: str
    photo: Path | np.ndarray
    camera_to_world: np.ndarray | None  # (4, 4); None where the tracker was lost
    intrinsics: Callable[[Size], np.ndarray]  # for `size`, or else for the photo's own
    size: Size | None = None  # as the camera file declares it
    lens: Lens = field(default_factory=Lens)
    maps: Mapping[MapKind, MapSource] = field(default_factory=dict)
    split: Split = "train"  # as the capture states it
    extra: Mapping[str, MapSource] = field(default_factory=dict)  # those of data.maps


class SparsePoints(NamedTuple):
    positions: np.ndarray  # (N, 3)
    confidences: np.ndarray  # (N,)
    normals: np.ndarray | None = None  # (N, 3)
    observers: np.ndarray | None = None  # (N, 3): the centre of a camera that saw each


@dataclass(frozen=True)
class Capture:
    format: str
    source: Path
    shots: list[Shot]
    to_world: np.ndarray = field(default_factory=lambda: np.eye(4))  # to the coordinates that the mesh is wanted in
    bounds: np.ndarray | None = None  # (2, 3) corners, if the format declares any
    sphere: bool = False  # whether rays end at the sphere within those bounds
    near_far: tuple[float, float] | None = None
    mode: Literal["room", "object"] | None = None
    points: SparsePoints | None = None
    ignores_exif: bool = False  # whether the format's producer reads pixels as they are stored
    every: int = 1  # the format's usual step between frames
    warnings: tuple[str, ...] = ()
    up: np.ndarray | None = None  # (3,) against gravity, in the poses' coordinates
    metric: bool = False  # whether the coordinates that the mesh is wanted in are known to be metres
    depth_shots: Sequence[Shot] = ()  # measured depth that has no photo; a blank array of its size stands in for one
    decode: Callable[[Sequence[Shot]], list[Shot]] | None = None  # gives shots that lie in a video their own files
    notes: tuple[str, ...] = ()
    left_out: LeftOut = ()  # photos that have no shot
