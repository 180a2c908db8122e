"""A capture, moved into the cube [-1, 1]³ and ready to train on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from toolkit.common.fingerprints import fingerprint_files

if TYPE_CHECKING:  # these load SciPy and trimesh, which a recipe's --help does not need
    from toolkit.scenes.capture import LeftOut, SparsePoints
    from toolkit.scenes.frames import Frame
    from toolkit.scenes.fusion.volume import Volume
    from toolkit.scenes.layout import Mode

_WORDS = {
    "sensor_depth": "sensor depth",
    "prior_depth": "depth priors",
    "prior_normal": "normals",
    "object_mask": "object masks",
    "pixel_mask": "pixel masks",
}


def in_units(lengths: float | np.ndarray, metric: bool) -> str:
    """A length or a box's sides in the input's units, for a message: "0.015 m", or "4.1 x 2.5 x 3 input units"."""
    numbers = " x ".join(f"{float(f'{length:.3g}'):g}" for length in np.ravel(lengths))
    return f"{numbers} {'m' if metric else 'input units'}"


@dataclass(frozen=True)
class Scene:
    """Posed frames in the cube [-1, 1]³. `frame.load()` reads a frame's photo and maps."""

    frames: list[Frame]
    training_frames: list[Frame]
    held_out_frames: list[Frame]
    maps: frozenset[str]  # the fields of `Maps` that some frame has, and the names in data.maps
    mode: Mode  # a room is seen from within, an object from around it
    box: np.ndarray  # (2, 3) corners within the cube; a room's holds its cameras
    to_world: np.ndarray  # (4, 4) similarity from the cube to the input's coordinates
    sphere: bool = False  # whether rays end at the unit sphere, and not at the box
    near_far: tuple[float, float] | None = None  # further limits along every ray
    points: SparsePoints | None = None  # those within the box
    normals_from_sensor: bool = False
    reference_points: np.ndarray | None = None  # (N, 3) in the input's coordinates, for scoring only
    notes: tuple[str, ...] = ()  # how it was read
    warnings: tuple[str, ...] = ()
    up: np.ndarray | None = None  # (3,) against gravity, in the cube's axes
    depth_frames: tuple[Frame, ...] = ()  # sensor depth that has no photo, for fusion alone
    cell: float | None = None  # the side of the cells in which its depth is to be fused, in the cube's units
    cell_is_guess: bool = False  # whether stereo's depth will tell a better one
    start: Volume | None = None  # its fused depth, once it is prepared
    priors_corrected: bool = False  # whether the training frames' depth priors are true z-depths
    metric: bool = False  # whether the input's units are known to be metres
    has_photos: bool = True  # false for a run's stored cameras, whose frames load as blank pictures
    fingerprints: dict[str, str] = field(default_factory=dict)  # further facts for `Run`, once it is prepared
    left_out: LeftOut = ()  # the capture's photos that are not among the frames

    @property
    def camera_centres(self) -> np.ndarray:
        return np.stack([frame.camera_to_world[:3, 3] for frame in self.frames])

    @property
    def initial_radius(self) -> float:
        """Of the sphere that the SDF should start as. One close to a camera would turn into floaters."""
        if self.mode == "room":
            return 0.9
        return float(np.clip(np.linalg.norm(self.camera_centres, axis=1).min() / 2, 0.1, 0.5))

    @property
    def scale(self) -> float:
        """The input's units per unit of the cube."""
        return float(np.linalg.norm(self.to_world[:3, 0]))

    def in_units(self, lengths: float | np.ndarray) -> str:
        """A length in the cube, or a box's sides, as a message gives it: "0.015 m", or "4.1 x 2.5 x 3 input units"."""
        return in_units(lengths * self.scale, self.metric)

    @property
    def facts(self) -> dict[str, Any]:
        """What a trained model is tied to. Rounded, as the last digits may differ between machines."""
        return {
            "frames": len(self.frames),
            "pixels": sum(frame.size[0] * frame.size[1] for frame in self.frames),
            "mode": self.mode,
            "scale": float(f"{self.scale:.4g}"),
            "placement": (self.to_world[:3] / self.scale).round(3).tolist(),
        }

    @property
    def run_facts(self) -> dict[str, Any]:
        """For `Run`. The cell is in the input's units, and tells later commands how the SDF was built."""
        return self.facts | self.fingerprints | ({"cell": float(f"{self.cell * self.scale:.10g}")} if self.cell else {})

    def with_fingerprints(self) -> Scene:
        """They follow the photos, the maps and the cameras. The built-in room has none."""
        shots = [frame.shot for frame in self.frames if frame.shot and isinstance(frame.shot.photo, Path)]
        if not shots:
            return self
        centres = np.array([np.asarray(shot.camera_to_world)[:3, 3] for shot in shots])
        origin, extent = centres[0], np.ptp(centres, axis=0).max() or 1

        def of(frames: list[Frame]) -> str:
            files, cameras = [], []
            for frame in frames:
                assert frame.shot
                shot, pose = frame.shot, np.asarray(frame.shot.camera_to_world)
                files += [str(shot.photo), *(source.name for source in (*shot.maps.values(), *shot.extra.values()))]
                lens = [*shot.lens.radial, *shot.lens.tangential, *shot.lens.radial_divisor, shot.lens.fisheye]
                place = (pose[:3, 3] - origin) / extent
                cameras += [*pose[:3, :3].flat, *place, *(frame.intrinsics[:2] / max(frame.size)).flat, *lens]
            # To a thousandth, on a grid whose lines miss round numbers, as the last digits differ between machines.
            return fingerprint_files(files, np.floor(997.3 * np.array(cameras) + 0.37).astype("<i8").tobytes())

        found = {"training files": of(self.training_frames), "validation files": of(self.held_out_frames)}
        return replace(self, fingerprints=found)

    def describe(self) -> str:
        """What it holds, how it was read and what looks wrong, for the log."""
        found = [words for kind, words in _WORDS.items() if kind in self.maps]
        if self.points is not None:
            found.append(f"{len(self.points.positions)} sparse points")
        sizes = list(dict.fromkeys(f"{width}x{height}" for height, width in (frame.size for frame in self.frames)))
        size = " and ".join(sizes) if len(sizes) < 4 else f"{len(sizes)} sizes"
        box = self.in_units(np.ptp(self.box, axis=0))
        lines = [
            f"{len(self.frames)} frames of {size} with {', '.join(found) or 'no depth or normals'}",
            f"{'A room' if self.mode == 'room' else 'An object'} in a box of {box}",
        ]
        return "\n".join([*lines, *self.notes, *(f"warning: {text}" for text in self.warnings)])

    def say_if_without_photos(self, consequence: str) -> None:
        """For a verb: print why the run's cameras stand in for its scene, and what its result lacks."""
        if not self.has_photos:
            print(*(f"note: {cause}" for cause in self.notes), sep="\n")
            print(f"note: so the run's own cameras are used, without the photos. {consequence}")
            print("note: if the scene has moved, set data.path.")
