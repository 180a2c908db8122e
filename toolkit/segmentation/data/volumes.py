"""Cases that are more than one picture: NIfTI volumes, TIFF stacks, and images with a file for each channel."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit.common.errors import InputError
from toolkit.images.geotiff import nodata_as_nan
from toolkit.images.nifti import Grid, is_nifti, read_nifti
from toolkit.images.stacks import is_stack, read_stack
from toolkit.segmentation.data.reader import Reader

PLANES = ("axial", "coronal", "sagittal")  # across Z, Y and X
_LABEL_TOLERANCE = 0.05  # a slope and an intercept leave whole numbers a little off
_THICK = 2


class Volume(NamedTuple):
    voxels: np.ndarray  # (Z, Y, X, C)
    axis: int
    """The one across which it is sliced."""
    grid: Grid | None
    notes: list[str]
    """Each completes a sentence that starts with "Volumes"."""

    @property
    def slices(self) -> np.ndarray:
        return np.moveaxis(self.voxels, self.axis, 0)


def is_volume(path: Path, reader: Reader) -> bool:
    return bool(reader.settings and (is_nifti(path) or (reader.settings.pages == "slices" and is_stack(path))))


def read_volume(files: Sequence[Path], reader: Reader) -> Volume:
    """The files' channels, joined. A picture is a volume of one slice."""
    notes: list[str] = []
    voxels, grid = _read(files[0], reader, None, notes)
    parts = [voxels, *(_read(path, reader, grid, notes)[0] for path in files[1:])]
    for path, part in zip(files, parts, strict=True):
        _check_match(files[0], voxels, path, part)
    if len(parts) > 1:
        greys = [part[..., :1] if part.dtype == np.uint8 and (part == part[..., :1]).all() else part for part in parts]
        voxels = np.concatenate(list(map(nodata_as_nan, greys, files)), axis=3)
    elif voxels.dtype != np.uint8:
        voxels = nodata_as_nan(voxels, files[0])
    if voxels.dtype == np.uint8 and (grid or len(parts) > 1):
        voxels = voxels.astype(np.int16)  # measurements, however narrow their type, and not colours
    elif voxels.dtype == np.uint8 and voxels.shape[3] == 1:
        voxels = np.broadcast_to(voxels, (*voxels.shape[:3], 3))
    axis = PLANES.index(reader.settings.plane if reader.settings else "axial")
    if 1 in voxels.shape[:3]:
        axis = voxels.shape.index(1)
    elif grid and (spacing := grid.oriented().spacing).max() > _THICK * spacing[axis]:
        notes.append(f"have thick {PLANES[spacing.argmax()]} slices, and are cut across them (see data.plane)")
    return Volume(voxels, axis, grid, notes)


def read_labels(path: Path, volume: Volume, image: Path, reader: Reader) -> np.ndarray:
    """The slices of the mask of `volume`: (N, H, W) unsigned numbers, or (N, H, W, 3) colours."""
    if not (is_nifti(path) or is_stack(path)):
        raise InputError(
            f"{image} has {len(volume.slices)} slices, but its labels are for one picture. If a TIFF's pages are the "
            "channels of one image, set data.pages=channels. Otherwise give it a mask with as many slices."
        )
    values, _ = _read(path, reader, volume.grid, volume.notes)
    _check_match(image, volume.voxels, path, values)
    values = np.moveaxis(values, volume.axis, 0)
    if values.shape[3] == 3 and values.dtype == np.uint8 and not is_nifti(path):
        return values
    if values.shape[3] > 1:
        raise InputError(f"The mask {path} has {values.shape[3]} channels. Merge them into one number for each class.")
    labels = np.empty(values.shape[:3], np.uint16)
    for whole, stored in zip(labels, values[..., 0], strict=True):
        nearest = np.rint(stored.astype(np.float32))
        if not (valid := (abs(stored - nearest) <= _LABEL_TOLERANCE) & (nearest >= 0) & (nearest < 2**16)).all():
            raise InputError(
                f"{path} holds {stored[~valid][0]:g}, but labels are whole numbers from 0 to 65535. If it was "
                "resampled, do that with the nearest neighbour."
            )
        whole[:] = nearest
    return labels.astype(np.uint8) if labels.max() < 256 else labels


def _read(path: Path, reader: Reader, like: Grid | None, notes: list[str]) -> tuple[np.ndarray, Grid | None]:
    if not is_nifti(path):
        if like:
            raise InputError(f"{path} belongs to a NIfTI volume, but has no position of its own. Save it as NIfTI.")
        alpha = bool(reader.settings and reader.settings.alpha)
        return read_stack(path, alpha) if is_volume(path, reader) else reader.read_stored(path)[None], None
    voxels, grid = read_nifti(path)
    if like and not grid.coincides(like) and grid.shape == like.shape:  # labelling tools often write a blank header
        notes.append("have a mask or channel whose header places it elsewhere, and are paired voxel by voxel")
        grid = like
    return grid.orient(voxels), grid


def _check_match(first: Path, voxels: np.ndarray, second: Path, others: np.ndarray) -> None:
    if is_nifti(first) != is_nifti(second):
        raise InputError(f"Of {first} and {second}, only one is NIfTI, so their axes cannot be matched. Convert one.")
    if voxels.shape[:3] != others.shape[:3]:
        sizes = ["x".join(map(str, each.shape[2::-1])) for each in (voxels, others)]
        raise InputError(f"{first} is {sizes[0]}, but {second} is {sizes[1]}. Resample it to the same grid.")
