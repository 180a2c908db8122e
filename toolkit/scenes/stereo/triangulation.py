"""Points on the surfaces of a scene that has none, from stereo at a small size."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from toolkit.scenes.capture import SparsePoints
from toolkit.scenes.frames import Frame, evenly_spaced
from toolkit.scenes.stereo.pairs import points_at, points_of_depth
from toolkit.scenes.stereo.pyramid import match_views
from toolkit.scenes.stereo.sharing import Workers
from toolkit.scenes.stereo.trust import is_trustworthy
from toolkit.scenes.thumbnails import Thumbnails

_SIDES, _NEIGHBOURS, _MOST_FRAMES = (64, 64, 128), 4, 300
_MAX_SPREAD = 0.1  # as a share of the depth


def triangulate_points(frames: Sequence[Frame]) -> SparsePoints | None:
    """In the poses' coordinates. None if the photos match too little.

    Nothing is known of the scale, so the nearest cameras are matched first. Each round's depth gives the next its
    neighbours and range.
    """
    if len(frames) < 2:
        return None
    photos = Thumbnails.of(evenly_spaced(frames, _MOST_FRAMES), False, _SIDES[-1])
    places = np.unique(photos.centres, axis=0)  # a camera on a tripod may take several photos
    if len(places) < 2:
        return None
    spacing = float(np.median(KDTree(places).query(places, [min(3, len(places))])[0]))
    points = [points_at(photos, image, 4 * spacing) for image in range(len(photos))]
    for side in _SIDES:
        views = photos.shrunk(side)
        depths = match_views(views, points, _NEIGHBOURS, Workers())
        if not depths.inverse.any():
            return None
        points = points_of_depth(views, depths.z() * (depths.spread < depths.inverse))
    if not is_trustworthy(views, sure := depths.spread < _MAX_SPREAD * depths.inverse):
        return None
    images, rows, columns = np.nonzero(sure)
    chosen = np.random.default_rng(0).permutation(len(images))[: 150 * len(views)]
    images, rows, columns = images[chosen], rows[chosen], columns[chosen]
    rays = views.directions(images, np.column_stack([columns, rows]) + 0.5)
    positions = views.centres[images] + rays / depths.inverse[images, rows, columns, None]
    return SparsePoints(positions, np.ones(len(images)), None, views.centres[images])
