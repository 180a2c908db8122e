"""A first picture of the fused start, which needs no mesh and no training."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from toolkit.images import save_panels
from toolkit.scenes.depth_maps import clay, normals_from_depth
from toolkit.scenes.frames import evenly_spaced
from toolkit.scenes.fusion.ray_casting import fused_depths
from toolkit.scenes.scene import Scene
from toolkit.scenes.stereo.pyramid import interpolated
from toolkit.scenes.thumbnails import Thumbnails

_VIEWS = 4


def draw_start(scene: Scene, path: Path) -> None:
    """Some photos, above what their cameras see of the scene's start."""
    assert scene.start is not None
    frames = evenly_spaced(scene.training_frames, _VIEWS)
    views = Thumbnails.of(frames, sensor="sensor_depth" in scene.maps)
    depths = fused_depths(scene.start, replace(views, depth=np.stack(list(map(interpolated, views.depth)))))
    photos, surfaces = {}, {}
    for image, frame in enumerate(frames):
        depth, intrinsics = views.own(depths, image), views.intrinsics[image]
        shaded = clay(normals_from_depth(depth, intrinsics, blur=0.5)[0], intrinsics)
        photos[f"photo {frame.name}"] = views.own(views.rgb, image) / 255
        surfaces[f"the start, from {frame.name}"] = np.where(depth[..., None] > 0, shaded, 1)
    save_panels(path, [photos, surfaces])
