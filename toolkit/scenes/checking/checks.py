"""Signs of a mistake in data that is nevertheless possible."""

from collections.abc import Iterator, Sequence

import numpy as np

from toolkit.common.errors import InputError
from toolkit.images.threads import read_ahead
from toolkit.scenes.depth_maps import find_anchors, pixel_directions, rank_correlation
from toolkit.scenes.frames import Frame, Maps, evenly_spaced
from toolkit.scenes.lens import resized
from toolkit.scenes.scene import Scene

_CHECKED_FRAMES = 8


def suspicions(scene: Scene) -> Iterator[str]:
    first = scene.frames[0]
    if np.abs(first.intrinsics[:2, 2] / first.size[::-1] - 0.5).max() > 0.2:
        yield "the principal point is far off centre. Are the intrinsics those of another image size?"
    frames = evenly_spaced(scene.frames, _CHECKED_FRAMES)
    loaded = list(read_ahead(_thinned, frames))
    if all(maps.pixel_mask is not None and not maps.pixel_mask.any() for maps, _ in loaded):
        raise InputError("The masks leave no pixel to train on. Black means ignore: invert them, or set data.ignore.")
    if all(maps.prior_mask is not None and not maps.prior_mask.any() for maps, _ in loaded):
        yield "the masks leave no pixel at which a prior may be used."
    if "prior_depth" in scene.maps and "prior_normal" not in scene.maps:
        yield "there are no normal priors, so the deflection field needs deflection.derived_normals=true."
    depths = [maps.sensor_depth.max() for maps, _ in loaded if maps.sensor_depth is not None]
    if depths and max(depths) < 0.05:
        yield "the measured depths are tiny beside the cameras' path. Are the poses in another unit?"
    agreements = [_depth_agreement(maps, frame, scene) for frame, (maps, _) in zip(frames, loaded, strict=True)]
    if sum(agreements) < -0.3 * len(agreements):
        yield "the depth prior is largest at the nearest points. It looks like disparity, where larger is nearer."
    else:
        yield from _prior_suspicions(loaded)
    if scene.points is not None and _share_in_view(scene.points.positions, frames) < 0.02:
        yield "the cameras see hardly any sparse point. Their axes look wrong: are OpenGL and OpenCV mixed up?"


def _thinned(frame: Frame) -> tuple[Maps, np.ndarray]:
    """The maps at about 100 pixels across, with their pixels' directions."""
    stride = max(1, max(frame.size) // 100)
    maps = Maps(*(None if each is None else each[::stride, ::stride].copy() for each in frame.load()[:-1]))  # type: ignore[arg-type]
    return maps, pixel_directions(frame.intrinsics, frame.size, stride)


def _depth_agreement(maps: Maps, frame: Frame, scene: Scene) -> float:
    """The rank correlation of the depth prior with sensor depth or sparse points, or 0 if there is none to take."""
    if maps.prior_depth is None or maps.prior_mask is None:
        return 0
    known, size = maps.sensor_depth, maps.prior_depth.shape
    if known is None:
        known = np.zeros(size)
        if scene.points is not None:
            in_camera = (scene.points.positions - frame.camera_to_world[:3, 3]) @ frame.camera_to_world[:3, :3]
            rows, columns, depths = find_anchors(in_camera, resized(frame.intrinsics, frame.size, size), size)
            known[rows, columns] = depths
    pairs = np.stack([maps.prior_depth, known])[:, (known > 0) & maps.prior_mask]
    return rank_correlation(*pairs) if pairs.shape[1] > 10 else 0


def _prior_suspicions(loaded: Sequence[tuple[Maps, np.ndarray]]) -> Iterator[str]:
    """Depth grows to the right where the normal points right, and downwards where it points down."""
    facing, slopes = [], []
    for maps, directions in loaded:
        if maps.prior_normal is None or maps.prior_mask is None:
            continue
        facing.append((maps.prior_normal * directions).sum(-1)[maps.prior_mask] < 0)
        depth = maps.prior_depth if maps.prior_depth is not None else maps.sensor_depth
        if depth is not None:
            rises = np.stack(np.gradient(depth)[::-1], -1)
            slopes.append((np.sign(rises) * maps.prior_normal[..., :2])[maps.prior_mask])
    if not sum(map(len, facing)):
        return
    if np.concatenate(facing).mean() < 0.5:
        yield "the normals point away from the camera. They look flipped, or in OpenGL axes."
    elif sum(map(len, slopes)):
        agreement = np.concatenate(slopes)
        against = agreement.sum(0) < -0.2 * np.abs(agreement).sum(0)
        if against.all():
            yield (
                "the depth falls where the normals say that it rises. It looks like disparity, where larger is nearer, "
                "or else the normals' x and y are flipped."
            )
        elif against.any():
            yield f"the normals' {'xy'[against.argmax()]} looks flipped: it runs against the depth's slope."


def _share_in_view(points: np.ndarray, frames: Sequence[Frame]) -> float:
    shares = []
    for frame in frames:
        x, y, z = frame.intrinsics @ ((points - frame.camera_to_world[:3, 3]) @ frame.camera_to_world[:3, :3]).T
        shares.append(((x > 0) & (y > 0) & (x < frame.size[1] * z) & (y < frame.size[0] * z)).mean())
    return float(np.mean(shares))
