"""One view's depth at one size: by a sweep of planes, or near a guess. Depths are inverse. I images."""

from typing import NamedTuple

import numpy as np

from toolkit.scenes.filters import blurred, median_nearby
from toolkit.scenes.stereo.costs import NO_MATCH, matching_costs
from toolkit.scenes.stereo.semi_global import best_labels

_PLANES = 16, 96  # the fewest and the most
_OFFSETS = np.arange(-3, 4, dtype=np.float32)  # in pixels of parallax
_REACH = 5  # in pixels: how far an edge may have been misplaced
# Semi-global matching's costs of a step and of a jump.
_SWEEPING, _BORROWING, _REFINING = (0.3, 2.5), (0.2, 0.2), (0.12, 0.7)


class Search(NamedTuple):
    """All that a process needs to search any view. The first four fields are those of `Pairs`."""

    neighbours: np.ndarray
    transfers: np.ndarray
    steps: np.ndarray
    nearest: np.ndarray
    sizes: np.ndarray  # (I, 2)
    grey: np.ndarray  # (I, H, W)
    photos: np.ndarray  # the same, `packed`
    guesses: np.ndarray  # (I, H, W), or empty for a sweep

    def depth_of(self, image: int) -> np.ndarray:
        """(H, W) the best depths, negated where even they match no other view."""
        (height, width), step = self.sizes[image], self.steps[image]
        grey = np.ascontiguousarray(self.grey[image, :height, :width])
        others = np.ascontiguousarray(self.neighbours[image]), np.ascontiguousarray(self.transfers[image])

        def choose(
            guesses: np.ndarray, penalties: tuple[float, float], spacing: float
        ) -> tuple[np.ndarray, np.ndarray]:
            costs = matching_costs(grey, self.photos, self.sizes, *others, guesses)
            labels, shifts, chosen_costs = best_labels(costs, grey, *penalties)
            chosen = guesses.reshape(-1)[labels * grey.size + np.arange(grey.size).reshape(grey.shape)]
            return median_nearby(chosen + shifts * np.float32(spacing)), chosen_costs

        if len(self.guesses):
            depth = self.guesses[image, :height, :width]
        else:  # from infinity on, so that a far background is not forced onto something near
            planes = np.linspace(0, self.nearest[image], int(np.clip(self.nearest[image] / step, *_PLANES)), dtype="f4")
            depth, _ = choose(planes[:, None, None] + np.zeros_like(grey), _SWEEPING, planes[1])

        # A smaller picture blurred the edges, so each pixel may take the depth from one of its sides.
        wider, far = np.pad(depth, _REACH, "edge"), 2 * _REACH
        sides = ((_REACH, _REACH), (0, _REACH), (far, _REACH), (_REACH, 0), (_REACH, far))
        depth, _ = choose(np.stack([wider[y : y + height, x : x + width] for y, x in sides]), _BORROWING, 0)
        smooth = blurred(depth, 1.0, 3)
        depth = np.where(np.abs(smooth - depth) < 2 * step, smooth, depth)
        depth, costs = choose(depth + step * _OFFSETS[:, None, None], _REFINING, step)
        return np.where(costs < NO_MATCH - 0.05, depth.clip(min=0), -depth.clip(min=0))
