"""Whether sensor depth and poses are in the same unit, and whether the cameras move at all."""

from collections.abc import Sequence

import numpy as np

from toolkit.scenes.checking.depth_samples import DepthSample
from toolkit.scenes.checking.stray_poses import diameter
from toolkit.scenes.scene import Scene

_ANCHORS, _POINTS = 12, 100
_PARTNERS = (0, 3, 9)  # by nearness: close frames overlap most, and distant ones tell the scale best
_TOLERANCE = 0.05  # of the depth
_FACTORS = 10 ** np.linspace(-4.5, 4.5, 361)  # 6% apart, with 1 in the middle
_CAUSES = {
    5: "The depth images seem to hold 5000 per metre, as TUM RGB-D's do, and were read as millimetres",
    6.5535: "The depth images seem to hold 6553.5 per metre, as Replica's do, and were read as millimetres",
    10: "The depth images seem to hold tenths of a millimetre, and were read as millimetres",
    3.2808: "The depth seems to be in feet, and the poses in metres",
    39.37: "The depth seems to be in inches, and the poses in metres",
    100: "The depth seems to be in centimetres, and the poses in metres",
    1000: "The depth seems to be in millimetres, and the poses in metres",
    0.2: "The depth images seem to hold millimetres, and were read as TUM RGB-D's 5000 per metre",
    0.1: "The depth images seem to hold centimetres, and were read as millimetres",
    0.3048: "The poses seem to be in feet, and the depth in metres",
    0.0254: "The poses seem to be in inches, and the depth in metres",
    0.01: "The poses seem to be in centimetres, and the depth in metres",
    0.001: "The poses seem to be in millimetres, or depth in metres was read as millimetres",
}


def scale_warnings(scene: Scene, samples: Sequence[DepthSample]) -> list[str]:
    if factor := depth_excess(samples):
        usual = min(_CAUSES, key=lambda known: abs(np.log(known / factor)))
        cause = "Poses from structure from motion have no unit of their own"
        if abs(np.log(usual / factor)) < 0.08:
            cause = _CAUSES[usual]
        verb, amount = ("divided", factor) if factor > 1 else ("multiplied", 1 / factor)
        return [
            f"depth and poses disagree in scale: neighbouring frames agree best with the depth {verb} by "
            f"{float(f'{amount:.3g}'):g}. {cause}. Convert one of them, or set data.ignore=[sensor_depth]."
        ]
    if len(scene.frames) > 1 and diameter(scene.camera_centres) < 0.01:  # the scene spans 2
        return [
            f"the cameras never move: all lie within {scene.in_units(diameter(scene.camera_centres))} of each other, "
            "so the photos tell nothing about depth. Were the poses' translations lost, or are they in another unit?"
        ]
    return []


def depth_excess(samples: Sequence[DepthSample]) -> float | None:
    """The factor by which the depth is too large for the poses, if one is clearly better than 1."""
    pairs = _neighbours(samples)
    if not pairs:
        return None

    def agreement(factors: np.ndarray) -> np.ndarray:
        return np.mean([_agreement(first, second, factors) for first, second in pairs], 0)

    scores = agreement(_FACTORS)
    # Towards 0 the cameras stand still, which close frames agree with too. So the peak must also rise above that.
    if scores.max() < 1.25 * max(scores[len(scores) // 2], scores[0]) + 0.02:
        return None
    finer = _FACTORS[scores.argmax()] * np.geomspace(1 / 1.06, 1.06, 41)
    factor = float(finer[agreement(finer).argmax()])
    return factor if abs(np.log(factor)) > 0.1 else None


def _neighbours(samples: Sequence[DepthSample]) -> list[tuple[DepthSample, DepthSample]]:
    """Pairs that look the same way. The choice does not depend on the scale."""
    if len(samples) < 2:
        return []
    poses, pairs = np.stack([sample.frame.camera_to_world for sample in samples]), []
    for index in range(0, len(poses), -(-len(poses) // _ANCHORS)):
        cosines = poses[:, :3, 2] @ poses[index, :3, 2]
        cosines[index] = -1
        alike = np.flatnonzero(cosines >= np.clip(cosines.max(), 0.3, 0.75))  # within 41°, or else the best within 73°
        alike = alike[np.argsort(np.linalg.norm(poses[alike, :3, 3] - poses[index, :3, 3], axis=1))]
        pairs += [(samples[index], samples[alike[rank]]) for rank in _PARTNERS if rank < len(alike)]
    return pairs


def _agreement(first: DepthSample, second: DepthSample, factors: np.ndarray) -> np.ndarray:
    """(F,) the share of the first's points that lie on the second's depth, if the baseline grows by each factor."""
    points = first.in_camera()
    points = points[np.linspace(0, len(points) - 1, _POINTS).astype(int)]
    relative = second.frame.intrinsics @ (np.linalg.inv(second.frame.camera_to_world) @ first.frame.camera_to_world)[:3]
    x, y, z = (relative[:, :3] @ points.T)[:, None] + relative[:, 3, None, None] * factors[:, None]  # (F, N) each
    z = z.clip(min=1e-30)
    depth = np.pad(second.depth, 1)  # whatever falls outside the picture lands on this border
    rows, columns = (
        ((along / z - 0.5) / second.stride + 1.5).clip(0, side - 1).astype(int)
        for along, side in zip((y, x), depth.shape, strict=True)
    )
    return (1 - np.abs(depth[rows, columns] / z - 1) / _TOLERANCE).clip(min=0).mean(1)
