"""The one table that brings a stored run's settings up to date. Keys are dotted."""

from collections.abc import Container, Mapping
from typing import Any

REMOVED = frozenset({"data.reader_version"})

ADDED: dict[str, Any] = {
    # ND-SDF
    "data.drop_outliers": False,
    "data.fusion.cell_size": None,
    "data.fusion.enabled": False,
    "data.fusion.max_cells": 300_000,
    "data.fusion.planes": False,
    "data.fusion.thin_parts": False,
    "data.max_depth": None,
    "data.priors.adjust_poses": False,
    "data.priors.correct": False,
    "data.side": None,
    "data.stereo.enabled": False,
    "data.stereo.gaps": False,
    "density.beta_cells": [1.0, 0.4],
    "loss.patch": 0.0,
    "mesh.cell_size": None,
    "mesh.min_views": None,
    "sampler.min_weight": 0.0,
    # Images and video
    "condition.truncate": True,
    "data.intensity": "fixed",
    "data.pixels": "rgb",
    "loss.stride": 1,
    "optimizer.scratch_lr": None,
}
"""What a run that lacks the key was trained with. A new setting needs a row if its default changes the method."""


def upgraded(stored: Mapping[str, Any], known: Container[str]) -> dict[str, Any]:
    """A run's settings as today's release would have stored them, for a recipe that has the `known` keys."""
    added = {key: value for key, value in ADDED.items() if key in known}
    return added | {key: value for key, value in stored.items() if key not in REMOVED}
