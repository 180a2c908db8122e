"""A prepared scene's depth as files, in the input's coordinates: a map for each photo, and one cloud of them all."""

from pathlib import Path

import numpy as np
import trimesh

from toolkit.common.errors import InputError
from toolkit.common.results import Results
from toolkit.images import write_image
from toolkit.images.figures import to_bytes
from toolkit.images.threads import in_threads
from toolkit.meshes.files import write_points
from toolkit.scenes.depth_maps import pixel_directions
from toolkit.scenes.frames import Frame
from toolkit.scenes.preparing.names import file_stems
from toolkit.scenes.scene import Scene

_MIN_CONFIDENCE = 0.3  # of a point in the cloud
_PLACES = {"images": "png", "depths": "npy", "confidences": "png"}


def export_depth(scene: Scene, folder: Path) -> int:
    """Returns the number of points. Each half of a cell keeps its surest one, so the cloud grows with the surface."""
    if not scene.has_photos or not (scene.priors_corrected or "sensor_depth" in scene.maps):
        raise InputError(
            "This run has no depth to write. If its prepared/ is gone, repeat its training command. "
            "If it started from a sphere, its log or its data.stereo and data.fusion settings say why."
        )
    frames, results, spacing = scene.training_frames, Results(folder, "depth"), (scene.cell or 0.005) / 2
    names = [[f"{place}/{stem}.{end}" for place, end in _PLACES.items()] for stem in file_stems(f.name for f in frames)]
    results.check(folder / "points.ply", folder / "cameras.json", *(folder / name for own in names for name in own))

    def lift(frame: Frame) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """Its three maps, and (N, 10): the confidence, position, normal and colour of its sure pixels."""
        maps, pose = frame.load(), frame.camera_to_world
        depth = maps.prior_depth if scene.priors_corrected else maps.sensor_depth
        depth = np.zeros(frame.size, np.float32) if depth is None else depth
        confidence = (depth > 0) * (1.0 if maps.depth_confidence is None else maps.depth_confidence)
        sure = confidence >= _MIN_CONFIDENCE
        rays = pixel_directions(frame.intrinsics, frame.size)[sure]
        normals = np.zeros_like(rays) if maps.prior_normal is None else maps.prior_normal[sure]
        normals = np.where(normals.any(1, keepdims=True), normals, -rays) @ pose[:3, :3].T
        points = (rays * depth[sure, None]) @ pose[:3, :3].T + pose[:3, 3]
        table = np.column_stack([confidence[sure], points, normals, maps.rgb[sure]]).astype(np.float32)
        inside = ((points > scene.box[0]) & (points < scene.box[1])).all(1)
        return (maps.rgb, depth * np.float32(scene.scale), to_bytes(confidence)), _thinned(table[inside], spacing)

    cameras, tables = [], []
    for frame, files, (maps, table) in zip(frames, names, in_threads(lift, frames, "writing depth"), strict=True):
        for name, values in zip(files, maps, strict=True):
            with results.writing(folder / name) as partial:
                (np.save if name.endswith("npy") else write_image)(partial, values)
        pose = scene.to_world @ frame.camera_to_world / [scene.scale, scene.scale, scene.scale, 1]
        camera = {"intrinsics": frame.intrinsics.tolist(), "camera_to_world": pose.tolist()}
        cameras.append(dict(zip(("image", "depth", "confidence"), files, strict=True)) | camera)
        tables.append(table)
        if sum(map(len, tables)) > 2 * len(tables[0]) + 2**20:
            tables = [_thinned(np.concatenate(tables), spacing)]
    cloud = _thinned(np.concatenate(tables), spacing)
    with results.writing(folder / "points.ply") as partial:
        points = trimesh.transform_points(cloud[:, 1:4].astype(float), scene.to_world)
        write_points(
            partial, points, trimesh.unitize(cloud[:, 4:7] @ scene.to_world[:3, :3].T), cloud[:, 7:].astype("u1")
        )
    results.write_json(folder / "cameras.json", cameras)
    return len(cloud)


def _thinned(table: np.ndarray, spacing: float) -> np.ndarray:
    voxels = np.floor((table[:, 1:4] + 1) / spacing).astype(np.int64) @ [1, 2**21, 2**42]
    order = np.argsort(-table[:, 0], kind="stable")
    return table[order[np.unique(voxels[order], return_index=True)[1]]]
