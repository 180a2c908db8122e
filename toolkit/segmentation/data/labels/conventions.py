"""What the masks of well-known data sets mean."""

from typing import NamedTuple

import numpy as np

from toolkit.segmentation.data.masks import pack

_CAMVID = "sky building pole road pavement tree sign fence car pedestrian bicyclist"
_VOC = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
)


class Convention(NamedTuple):
    title: str
    names: tuple[str, ...]
    values: tuple[int, ...]
    ignored: tuple[int, ...]
    colors: tuple[int, ...] | None = None


def find_convention(name: str | None, found: set[int]) -> Convention | None:
    """The meaning of the mask values `found` in a layout, unless they show other data that borrows that layout."""
    if name == "camvid" and found == set(range(12)):
        return Convention("CamVid", tuple(_CAMVID.split()), tuple(range(11)), (11,))
    if name == "voc" and found == {*range(21), 255}:
        return Convention("Pascal VOC", tuple(_VOC.split()), tuple(range(21)), (255,))
    if name and name.startswith("cityscapes"):
        return _cityscapes(train_ids=name.endswith("labelTrainIds"))
    return None


def _cityscapes(train_ids: bool) -> Convention:
    from torchvision.datasets import Cityscapes

    scored = [entry for entry in Cityscapes.classes if not entry.ignore_in_eval]
    void = tuple(entry.id for entry in Cityscapes.classes if entry.ignore_in_eval and entry.id >= 0)
    return Convention(
        "Cityscapes",
        tuple(entry.name for entry in scored),
        tuple(entry.train_id if train_ids else entry.id for entry in scored),
        (255,) if train_ids else void,
        tuple(pack(np.array([entry.color for entry in scored])).tolist()),
    )
