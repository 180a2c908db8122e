"""From a capture to a scene: choose the frames, find the layout, and move everything into the cube."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import trimesh

from toolkit.common.errors import InputError
from toolkit.images.threads import in_threads
from toolkit.scenes.capture import Capture, SparsePoints
from toolkit.scenes.checking.checks import suspicions
from toolkit.scenes.checking.depth_samples import DepthSample, sample_depth
from toolkit.scenes.checking.outliers import Inputs, drop_outliers
from toolkit.scenes.checking.scale_check import scale_warnings
from toolkit.scenes.depth_maps import normals_from_depth
from toolkit.scenes.frames import Frame, Maps, evenly_spaced, examine, make_frame
from toolkit.scenes.layout import Cameras, Layout, declared_layout, estimated_layout
from toolkit.scenes.resolution import choose_cell
from toolkit.scenes.scene import Scene
from toolkit.scenes.settings import SceneSettings
from toolkit.scenes.sparse_points import select, usable_points
from toolkit.scenes.splits import split_frames
from toolkit.scenes.stereo.triangulation import triangulate_points
from toolkit.scenes.usable_frames import usable_frames

_SURVEYED_FRAMES = 100


class _Survey(NamedTuple):
    maps: set[str]
    samples: list[DepthSample]  # of the frames that have a measurement
    prior_spread: float  # the depth prior's range in a typical frame


def make_scene(capture: Capture, settings: SceneSettings) -> Scene:
    frames, left_out, notes, warnings = usable_frames(capture, settings)
    survey = _survey(frames)
    if "sensor_depth" in settings.ignore:  # the confidence is the sensor's
        settings = settings.model_copy(update={"ignore": (*settings.ignore, "depth_confidence")})
    points = None if "points" in settings.ignore else usable_points(capture.points)
    bounds = None if "bounds" in settings.ignore else capture.bounds
    inputs = Inputs(frames, _depth_frames(capture, settings), survey.samples, points, bounds, notes, warnings)
    drop_outliers(inputs, capture, settings)
    kept = {id(frame.shot) for frame in inputs.frames}
    strays = [frame.name for frame in frames if id(frame.shot) not in kept]
    left_out += (("with a camera far from all others (data.drop_outliers)", strays),)
    frames = inputs.frames
    shots = [frame.shot for frame in frames if frame.shot]
    maps = survey.maps | {kind for shot in shots for kind in shot.maps if kind not in settings.ignore}
    stereo = settings.uses_stereo(maps)
    layout, points = _find_layout(capture, inputs, settings, stereo), inputs.points
    to_cube, scale = np.linalg.inv(layout.from_cube), float(np.linalg.norm(layout.from_cube[:3, 0]))

    derive_normals = "sensor_depth" in maps and "prior_normal" not in {*maps, *settings.ignore}

    def normalise(frame: Frame) -> Frame:
        pose = to_cube @ frame.camera_to_world * [scale, scale, scale, 1]
        load = partial(_load_normalised, frame, scale, survey.prior_spread, layout.mode, derive_normals)
        return replace(frame, camera_to_world=pose, load=load)

    frames = list(map(normalise, frames))
    if points is not None:
        positions, observers = (
            None if values is None else trimesh.transform_points(values, to_cube)
            for values in (points.positions, points.observers)
        )
        normals = None if points.normals is None else points.normals @ layout.from_cube[:3, :3] / scale
        assert positions is not None
        points = SparsePoints(positions, points.confidences, normals, observers)
        points = usable_points(select(points, (np.abs(positions) - layout.half_sides).max(1) < 0))

    if derive_normals:
        maps.add("prior_normal")
    if layout.mode == "room" and "object_mask" in maps:
        maps = maps - {"object_mask"} | {"pixel_mask"}
    declared = layout.origin == "the declared bounds" and layout.mode == "object"
    scene = Scene(
        frames,
        *split_frames(frames, shots, settings),
        frozenset({*maps, *settings.maps}),
        layout.mode,
        box=np.stack([-layout.half_sides, layout.half_sides]),
        to_world=capture.to_world @ layout.from_cube,
        sphere=settings.collider == "sphere" or (settings.collider == "auto" and declared and capture.sphere),
        near_far=(capture.near_far[0] / scale, capture.near_far[1] / scale) if declared and capture.near_far else None,
        points=points,
        normals_from_sensor=derive_normals,
        up=None if capture.up is None else capture.up @ layout.from_cube[:3, :3] / scale,
        metric=capture.metric,
        depth_frames=tuple(map(normalise, inputs.depth_frames)),
        notes=(f"Read as {capture.format}; the box comes from {layout.origin}", *notes),
        left_out=tuple((reason, names) for reason, names in left_out if names),
    )
    if scene.sphere and scene.mode == "room" and np.linalg.norm(scene.camera_centres, axis=1).max() >= 1:
        raise InputError("data.collider=sphere leaves cameras outside the room. Raise data.bounds_scale, or use box.")
    cell = choose_cell(scene, inputs.samples, scale, settings)
    warnings = [*warnings, *scale_warnings(scene, inputs.samples), *suspicions(scene)]
    return replace(
        scene,
        warnings=tuple(dict.fromkeys(warnings)),
        cell=cell,
        cell_is_guess=stereo and not settings.fusion.cell_size,
    )


def _depth_frames(capture: Capture, settings: SceneSettings) -> list[Frame]:
    if "sensor_depth" in settings.ignore or settings.frames:
        return []
    shots = [shot for shot in capture.depth_shots if shot.camera_to_world is not None]
    return [
        make_frame(shot, examine(shot, True), 1, settings.ignore) for shot in shots[:: settings.every or capture.every]
    ]


def _survey(frames: Sequence[Frame]) -> _Survey:
    def measure(frame: Frame) -> tuple[set[str], DepthSample | None, list[float]]:
        maps, spreads = frame.load(), []
        sample = None if maps.sensor_depth is None else sample_depth(frame, maps.sensor_depth)
        if maps.prior_depth is not None and (values := maps.prior_depth[maps.prior_mask]).size:
            spreads = [float(np.ptp(np.quantile(values, [0.01, 0.99])))]
        return {kind for kind, values in maps._asdict().items() if values is not None}, sample, spreads

    surveyed = in_threads(measure, evenly_spaced(frames, _SURVEYED_FRAMES), "reading frames")
    kinds, samples, spreads = zip(*surveyed, strict=True)
    maps, all_spreads = set().union(*kinds) - {"rgb", "extra"}, np.concatenate(spreads)
    measured = [sample for sample in samples if sample is not None and (sample.depth > 0).any()]
    if "sensor_depth" in maps and not measured:
        raise InputError(
            "The depth images hold no measurement. Export them again (images in millimetres), "
            "or set data.ignore=[sensor_depth]."
        )
    spread = float(np.median(all_spreads)) if len(all_spreads) else 0
    return _Survey(maps, measured, spread or 1.0)


def _find_layout(capture: Capture, inputs: Inputs, settings: SceneSettings, stereo: bool) -> Layout:
    cameras, zoom, warnings = Cameras(inputs.frames), settings.bounds_scale, inputs.warnings
    mode = capture.mode if settings.mode == "auto" else settings.mode
    measured = bool(inputs.samples)
    if inputs.bounds is not None:
        layout = declared_layout(cameras, inputs.bounds, mode, zoom)
        if layout is None:
            warnings.append("the declared bounds do not fit the cameras, and are not used. Are the poses normalised?")
        elif layout.mode == "object":
            return layout
        else:
            if capture.near_far or (capture.sphere and settings.collider == "auto"):
                limits = "near and far are" if capture.near_far else "sphere is"
                warnings.append(f"the declared {limits} not used, as the scene is read as a room (data.mode).")
            if not measured:
                return layout
    if stereo and (triangulated := inputs.points is None):
        inputs.points = triangulate_points(inputs.frames)
    surface = None if inputs.points is None else inputs.points.positions
    if measured:
        surface = np.concatenate([sample.points() for sample in inputs.samples])
    layout = estimated_layout(cameras, surface, measured, mode, zoom, capture.up, stereo)
    # COLMAP's points may all lie on the ground around a smooth object, whose top the box would then cut off.
    if stereo and not triangulated and layout.mode == "object" and (dense := triangulate_points(inputs.frames)):
        faced = dense.positions[cameras.share_facing(dense.positions[:, None]) >= 0.8]
        outside = (np.abs(trimesh.transform_points(faced, np.linalg.inv(layout.from_cube))) > layout.half_sides).any(1)
        if outside.sum() > 0.02 * len(faced):
            layout = estimated_layout(cameras, dense.positions, False, "object", zoom, capture.up, stereo)
    if layout.origin == "the cameras' path alone":
        warnings.append("the room's size is a guess. If the mesh lacks walls, raise data.bounds_scale.")
    return layout


def _load_normalised(frame: Frame, scale: float, prior_spread: float, mode: str, derive_normals: bool) -> Maps:
    maps = frame.load()
    if maps.prior_depth is not None:  # the same loss for priors in any unit
        maps = maps._replace(prior_depth=maps.prior_depth / prior_spread)
    if maps.sensor_depth is not None:
        depth = maps.sensor_depth / scale
        maps = maps._replace(sensor_depth=depth)
        if derive_normals:
            normals, valid = normals_from_depth(depth, frame.intrinsics)
            maps = maps._replace(prior_normal=normals * valid[..., None])
    if maps.object_mask is not None and mode == "room":  # a room has no outside, so transparent means unknown
        opaque = maps.object_mask > 0.5
        maps = maps._replace(
            object_mask=None, pixel_mask=opaque if maps.pixel_mask is None else opaque & maps.pixel_mask
        )
    return maps
