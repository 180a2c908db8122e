"""Leaving out stray poses, far depth and far sparse points before they shape the box, and saying so."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.spatial import KDTree

from toolkit.common.errors import InputError
from toolkit.scenes.capture import Capture, SparsePoints
from toolkit.scenes.checking.depth_samples import DepthSample
from toolkit.scenes.checking.far_depth import depth_limit
from toolkit.scenes.checking.stray_poses import isolated, sees_the_scene, within
from toolkit.scenes.files.unread import some
from toolkit.scenes.frames import Frame, Maps
from toolkit.scenes.layout import Cameras, Layout, declared_layout, estimated_layout
from toolkit.scenes.scene import in_units
from toolkit.scenes.settings import SceneSettings
from toolkit.scenes.sparse_points import select, usable_points


@dataclass
class Inputs:
    """What the box is found from, in the poses' coordinates."""

    frames: list[Frame]
    depth_frames: list[Frame]
    samples: list[DepthSample]  # of some of the frames
    points: SparsePoints | None
    bounds: np.ndarray | None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def drop_outliers(inputs: Inputs, capture: Capture, settings: SceneSettings) -> None:
    """Changes `inputs` in place."""
    unit = float(np.linalg.norm(capture.to_world[:3, 0]))  # the input's units per unit of the poses
    if settings.drop_outliers:
        _drop_stray_poses(inputs, capture, settings, unit)
    if inputs.samples and (settings.drop_outliers or settings.max_depth):
        _drop_far_depth(inputs, settings.max_depth, unit, capture.metric)
    elif settings.drop_outliers and inputs.bounds is None:
        _drop_far_points(inputs, capture, settings, unit)


def _drop_stray_poses(inputs: Inputs, capture: Capture, settings: SceneSettings, unit: float) -> None:
    frames = [*inputs.frames, *inputs.depth_frames]
    centres, viewing_distance = _centres(frames), None
    if inputs.samples:
        viewing_distance = float(np.median(np.concatenate([sample.measurements() for sample in inputs.samples])))
    elif inputs.points is not None:
        viewing_distance = float(np.median(KDTree(centres).query(inputs.points.positions)[0]))
    suspects = isolated(centres, viewing_distance, inputs.bounds)
    others = _without(inputs.frames, [frames[index] for index in suspects])
    if not len(suspects) or not others:
        return
    samples, layout = _samples_of(others, inputs.samples), _layout_without_depth(others, inputs, capture, settings)
    strays = [frames[index] for index in suspects if not sees_the_scene(frames[index], samples, layout)]
    if not strays:
        return
    inputs.frames, inputs.depth_frames = _without(inputs.frames, strays), _without(inputs.depth_frames, strays)
    inputs.samples = _samples_of(inputs.frames, inputs.samples)
    gaps = KDTree(np.delete(centres, suspects, 0)).query(_centres(strays))[0] * unit
    names = [f"{frame.name} ({in_units(gap, capture.metric)} away)" for frame, gap in zip(strays, gaps, strict=True)]
    inputs.warnings.append(
        f"left out {len(strays)} of {len(frames)} frames, whose cameras lie far from all others: {some(names)}. "
        "If their poses are right, set data.drop_outliers=false."
    )
    if inputs.bounds is not None and within(inputs.bounds, _centres(strays)).any():
        inputs.bounds = None
        inputs.warnings.append("the declared bounds are wide enough to hold a stray camera, and are not used.")


def _drop_far_depth(inputs: Inputs, max_depth: float | None, unit: float, metric: bool) -> None:
    by_frame = [sample.measurements() for sample in inputs.samples]
    depths, limit = np.concatenate(by_frame), max_depth / unit if max_depth else depth_limit(by_frame)
    if depths.min() > limit:
        raise InputError(
            f"data.max_depth={max_depth:g} leaves no sensor depth, as the nearest is "
            f"{in_units(depths.min() * unit, metric)}. Raise it."
        )
    far, beyond = depths[depths > limit], f"beyond {in_units(limit * unit, metric)}"
    names = [sample.frame.name for sample in inputs.samples if sample.depth.max() > limit]
    if max_depth:
        inputs.notes.append(f"Depth {beyond} is left out (data.max_depth): {len(far) / len(depths):.1%}")
    elif names:
        inputs.warnings.append(
            f"left out depth {beyond}, as {100 * len(far) / len(depths):.2g}% of it lies far behind the rest, at about "
            f"{in_units(np.median(far) * unit, metric)}. It is in {len(names)} of {len(inputs.samples)} frames "
            f"that were checked: {some(names)}. To keep it, raise data.max_depth."
        )
    elif len(inputs.samples) < len(inputs.frames) + len(inputs.depth_frames):
        inputs.notes.append(f"Any depth {beyond} is left out (data.max_depth)")

    def cut(frame: Frame) -> Frame:
        def load() -> Maps:
            depth = (maps := frame.load()).sensor_depth
            return maps if depth is None else maps._replace(sensor_depth=depth * (depth <= limit))

        return replace(frame, load=load)

    inputs.frames, inputs.depth_frames = list(map(cut, inputs.frames)), list(map(cut, inputs.depth_frames))
    samples = (sample._replace(depth=sample.depth * (sample.depth <= limit)) for sample in inputs.samples)
    inputs.samples = [sample for sample in samples if sample.depth.any()]


def _drop_far_points(inputs: Inputs, capture: Capture, settings: SceneSettings, unit: float) -> None:
    if inputs.points is None:
        return
    distances, nearest = KDTree(_centres(inputs.frames)).query(inputs.points.positions)
    limit = depth_limit([distances[nearest == index] for index in np.unique(nearest)])
    far = distances > limit
    if far.mean() < 0.005:  # the box leaves out so many anyway
        return
    layout = _layout_without_depth(inputs.frames, inputs, capture, settings)
    if layout is not None and layout.mode == "room":  # an object's box passes over its background
        inputs.points = usable_points(select(inputs.points, ~far))
        inputs.warnings.append(
            f"left out {far.sum()} of {len(far)} sparse points, which lie far behind the rest, over "
            f"{in_units(limit * unit, capture.metric)} from every camera. To keep them, set data.drop_outliers=false."
        )


def _layout_without_depth(
    frames: Sequence[Frame], inputs: Inputs, capture: Capture, settings: SceneSettings
) -> Layout | None:
    cameras, mode = Cameras(frames), capture.mode if settings.mode == "auto" else settings.mode
    positions = None if inputs.points is None else inputs.points.positions
    try:
        declared = None if inputs.bounds is None else declared_layout(cameras, inputs.bounds, mode, 1)
        return declared or estimated_layout(cameras, positions, False, mode, 1)
    except InputError:  # depth may yet give one; if not, the same error comes when the box is found
        return None


def _centres(frames: Sequence[Frame]) -> np.ndarray:
    return np.stack([frame.camera_to_world[:3, 3] for frame in frames])


def _without(frames: Sequence[Frame], unwanted: Sequence[Frame]) -> list[Frame]:
    identities = set(map(id, unwanted))
    return [frame for frame in frames if id(frame) not in identities]


def _samples_of(frames: Sequence[Frame], samples: Sequence[DepthSample]) -> list[DepthSample]:
    identities = set(map(id, frames))
    return [sample for sample in samples if id(sample.frame) in identities]
