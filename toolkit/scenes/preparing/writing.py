"""A scene as a meta_data.json folder, with priors from networks. Files that exist are not made again."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from toolkit.common.progress_bars import progress_bar
from toolkit.common.results import Results
from toolkit.images import write_image
from toolkit.images.figures import to_bytes
from toolkit.scenes.capture import MapKind
from toolkit.scenes.checking.checks import suspicions
from toolkit.scenes.frames import Frame, Maps
from toolkit.scenes.layout import without_margin
from toolkit.scenes.lens import Size
from toolkit.scenes.preparing.priors import PriorMaker
from toolkit.scenes.readers.meta_data import MAP_KEYS
from toolkit.scenes.scene import Scene
from toolkit.scenes.sparse_points import oriented_normals

PRIORS_FOLDER = "priors"
_DEPTH_FOLDER = "depth_frames"
FRAME_FOLDERS = ["rgb", PRIORS_FOLDER, _DEPTH_FOLDER, *(kind for kind in MAP_KEYS if not kind.startswith("prior"))]
_MEASURED: tuple[MapKind, ...] = ("sensor_depth", "depth_confidence")


def scene_files(folder: Path) -> Results:
    return Results(folder, "scene")


def write_scene(scene: Scene, folder: Path, stems: Sequence[str], make_priors: PriorMaker | None) -> None:
    """`stems` name the frames' files. meta_data.json comes last, so a folder that has it is whole."""
    present = scene.maps - {"prior_normal"} if scene.normals_from_sensor else scene.maps  # loading derives them again
    predicted = ("prior_depth", "prior_normal") if make_priors else ()
    kinds = [kind for kind in MAP_KEYS if kind in present or kind in predicted]
    entries, results, extra = [], scene_files(folder), scene.maps - {*Maps._fields}
    for frame, stem in zip(progress_bar(scene.frames, "writing frames", leave=False), stems, strict=True):
        names = {kind: _file_name(kind, stem) for kind in ["rgb", *kinds]}
        if missing := [kind for kind, name in names.items() if not (folder / name).is_file()]:
            maps = frame.load()
            values = maps._asdict() | _as_measured(frame, maps) | (make_priors(frame, maps) if make_priors else {})
            for kind in missing:
                with results.writing(folder / names[kind]) as partial:
                    _write_map(partial, kind, values[kind], frame.size)
        if absent := [name for name in extra if not (folder / name / f"{stem}.npy").is_file()]:
            for name, values in frame.load().extra.items():
                if name in absent:
                    with results.writing(folder / name / f"{stem}.npy") as partial:
                        np.save(partial, values)
        entry = {"rgb_path": names["rgb"]} | {MAP_KEYS[kind][1]: names[kind] for kind in kinds}
        entries.append(entry | _camera(frame))

    box = without_margin(scene.box) if scene.mode == "room" else scene.box
    scene_box: dict[str, Any] = {"radius": 1.0, "aabb": box.tolist(), "collider_type": "box"}
    if scene.sphere:
        scene_box["collider_type"] = "sphere"
    elif scene.near_far:
        scene_box |= {"collider_type": "near_far", "near": scene.near_far[0], "far": scene.near_far[1]}
    description = {
        "camera_model": "OPENCV",
        "mode": scene.mode,
        "worldtogt": scene.to_world.tolist(),
        "scene_box": scene_box,
    }
    if len({frame.size for frame in scene.frames}) == 1:
        description |= dict(zip(("height", "width"), scene.frames[0].size, strict=True))
    description |= {flag: kind in kinds for kind, (flag, _) in MAP_KEYS.items()}
    if scene.points is not None:
        normals = oriented_normals(scene.points, scene.camera_centres)
        with results.writing(folder / "points.ply") as partial:
            _write_points(partial, np.column_stack([scene.points.positions, normals, scene.points.confidences]))
        description["pts_path"] = "points.ply"
    if scene.up is not None:
        description["up"] = scene.up.tolist()
    if scene.metric:
        description["metric"] = True
    if scene.left_out:
        description["preparation_left_out"] = scene.left_out
    if scene.depth_frames:
        description["depth_frames"] = [_write_depth(*numbered, results) for numbered in enumerate(scene.depth_frames)]
    checked_again = suspicions(scene)  # whenever the written scene is read, and with its new priors
    warnings = [warning for warning in scene.warnings if warning not in checked_again]
    if warnings := warnings + (make_priors.warnings() if make_priors else []):
        description["preparation_warnings"] = warnings
    results.write_json(folder / "meta_data.json", description | {"frames": entries})


def _camera(frame: Frame) -> dict[str, Any]:
    return {"camtoworld": frame.camera_to_world.tolist(), "intrinsics": frame.intrinsics.tolist()}


def _as_measured(frame: Frame, maps: Maps) -> dict[str, np.ndarray]:
    """The sensor's maps at its own size again. A phone's photo has over 50 pixels for each that it measures."""
    source = frame.shot and frame.shot.maps.get("sensor_depth")
    if frame.shot is None or source is None or source.intrinsics or frame.shot.lens.distorts:
        return {}
    height, width = np.minimum(source.read().shape, frame.size).tolist()
    return {
        kind: np.asarray(Image.fromarray(values).resize((width, height), Image.Resampling.NEAREST))
        for kind in _MEASURED
        if (values := getattr(maps, kind)) is not None
    }


def _write_depth(index: int, frame: Frame, results: Results) -> dict[str, Any]:
    """A frame that has no photo. Returns its entry."""
    entry, maps = _camera(frame) | {"height": frame.size[0], "width": frame.size[1]}, frame.load()
    for kind in _MEASURED:
        if (values := getattr(maps, kind)) is not None:
            name = entry[MAP_KEYS[kind][1]] = f"{_DEPTH_FOLDER}/{index:06d}_{kind}.npy"
            if not (results.folder / name).is_file():
                with results.writing(results.folder / name) as partial:
                    _write_map(partial, kind, values, frame.size)
    return entry


def _file_name(kind: str, stem: str) -> str:
    suffix = "png" if kind == "rgb" or kind.endswith("mask") else "npy"
    return f"{PRIORS_FOLDER}/{stem}_{kind[6:]}.{suffix}" if kind.startswith("prior") else f"{kind}/{stem}.{suffix}"


def _write_map(path: Path, kind: str, values: np.ndarray | None, size: Size) -> None:
    if values is None:  # other frames have this map
        usable = kind.endswith(("mask", "confidence"))
        values = np.full((*size, 3) if kind == "prior_normal" else size, usable, dtype=np.float32)
    if path.suffix == ".png":
        write_image(path, values if kind == "rgb" else to_bytes(values.astype(np.float32)))
    else:
        np.save(path, ((values + 1) / 2).astype(np.float16) if kind == "prior_normal" else values.astype(np.float32))


def _write_points(path: Path, table: np.ndarray) -> None:
    """trimesh writes no normals for a cloud."""
    properties = [f"property float {name}" for name in ("x", "y", "z", "nx", "ny", "nz", "confidence")]
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(table)}", *properties, "end_header\n"]
    path.write_bytes("\n".join(header).encode() + table.astype("<f4").tobytes())
