"""Looking up folders by the names that data sets give them, in any case."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.common.errors import InputError

LEGEND = "predicted_classes.json"  # marks a folder of predict's results
SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir", "leftimg8bit", "jpegimages")
MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "ann_dir", "gt", "gtfine", "segmentationclass")


def subfolders(folder: Path) -> dict[str, Path]:
    try:
        return {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir() and path.name[0] != "."}
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder}: {error.strerror}. Check data.path.") from None


def child(folder: Path | None, names: Sequence[str]) -> Path | None:
    children = subfolders(folder) if folder else {}
    return next((children[name] for name in names if name in children), None)
