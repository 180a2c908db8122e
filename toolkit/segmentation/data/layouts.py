"""Finding a data set's images and masks, pairing them by name, and dividing them into splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from toolkit.images.files import images_below, walk_images
from toolkit.segmentation.settings import DataSettings
from toolkit.training.errors import InputError
from toolkit.training.randomness import derive_seed
from toolkit.training.reading import read_text

_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir", "leftimg8bit", "jpegimages")
_MASK_FOLDERS = ("masks", "mask", "labels", "label", "annotations", "ann_dir", "gt", "gtfine", "segmentationclass")
_MASK_FOLDER_ENDINGS = ("annot", "_labels", "_masks")  # beside a split's own folder, as in CamVid's trainannot
_MASK_NAME_ENDING = re.compile(r"[_-](mask|labels?|gt|seg|segmentation|l)$", re.IGNORECASE)
_CITYSCAPES_IMAGE = re.compile(r"_leftImg8bit$")
_CITYSCAPES_MASK = re.compile(r"(.*)_gt(?:Fine|Coarse)_(\w+)")


class Pair(NamedTuple):
    name: str
    image: Path
    mask: Path


@dataclass
class Layout:
    splits: dict[str, list[Pair]] = field(default_factory=dict)
    convention: str | None = None
    """The well-known data set that the names point to."""
    notes: list[str] = field(default_factory=list)
    held_out_here: bool = False
    """Whether the validation images were taken from the training folder, so that they depend on all that it holds."""


def some(names: Iterable[object], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(map(str, names))
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def find_layout(settings: DataSettings, root: Path | None) -> Layout:
    """The pairs of each split that the data has, or is given here. `root` stands in for data.path."""
    layout = Layout()
    folders = _detect_folders(root, layout) if root else {}
    if settings.images and settings.masks:
        folders["train"] = settings.images, settings.masks
    if settings.val_images and settings.val_masks:
        folders["val"] = settings.val_images, settings.val_masks
    for split, (images, masks) in folders.items():
        if pairs := _pair_up(images, masks, layout, required=split != "test"):
            layout.splits[split] = pairs
    if root and layout.convention == "voc":
        _apply_voc_lists(root, layout)
    if "train" in layout.splits and "val" not in layout.splits:
        _hold_out(layout, settings)
    elif settings.val_names or settings.val_fraction != DataSettings().val_fraction:
        raise InputError(
            "data.val_names and data.val_fraction are for data without a validation split, and this has one. "
            "Leave them out, or set data.val_names=[]."
        )
    trained = {pair.image for pair in layout.splits.get("train", [])}
    if both := [pair.name for pair in layout.splits.get("val", []) if pair.image in trained]:
        layout.notes.append(f"{len(both):,} validation images are training images too: {some(both)}")
    return layout


def pair_folders(images: Path, masks: Path, notes: list[str]) -> list[Pair]:
    return _pair_up(images, masks, Layout(notes=notes), required=True)


def _subfolders(folder: Path) -> dict[str, Path]:
    try:
        return {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir() and path.name[0] != "."}
    except OSError as error:
        raise InputError(f"Cannot open the folder {folder}: {error.strerror}. Check data.path.") from None


def _child(folder: Path | None, names: Sequence[str]) -> Path | None:
    children = _subfolders(folder) if folder else {}
    return next((children[name] for name in names if name in children), None)


def _holds_named_masks(folder: Path) -> bool:
    return any(_MASK_NAME_ENDING.search(Path(name).stem) for name in walk_images(folder) if "/" not in name)


def _detect_folders(root: Path, layout: Layout) -> dict[str, tuple[Path, Path]]:
    images, masks = _child(root, _IMAGE_FOLDERS), _child(root, _MASK_FOLDERS)
    if voc_masks := _child(root, ["segmentationclass"]):  # VOC's Annotations folder holds boxes
        masks, layout.convention = voc_masks, "voc"

    def candidates(names: Sequence[str]) -> Iterator[tuple[Path | None, Path | None]]:
        own = _child(root, names)
        yield _child(images, names), _child(masks, names)
        yield _child(own, _IMAGE_FOLDERS), _child(own, _MASK_FOLDERS)
        beside = _child(root, [name + ending for name in names for ending in _MASK_FOLDER_ENDINGS])
        yield own or _child(root, [f"{name}_images" for name in names]), beside
        yield own, own if own and _holds_named_masks(own) else None

    found = {}
    for split, names in _SPLITS.items():
        if whole := [(first, second) for first, second in candidates(names) if first and second]:
            found[split] = whole[0]
        elif alone := [first for first, _ in candidates(names) if first]:
            layout.notes.append(f"{alone[0]} has no folder of masks, so it is left out.")
    if "train" in found and found["train"][1].name.lower() == "trainannot":
        layout.convention = "camvid"
    used = [folder for pair in found.values() for folder in pair]
    if images and masks and not any(folder.is_relative_to(images) for folder in used):
        found.setdefault("train", (images, masks))
    elif not found and _holds_named_masks(root):
        found["train"] = root, root
    elif found:
        known = {name for names in _SPLITS.values() for name in names}
        others = [path for name, path in _subfolders(images or root).items() if name not in known]
        if unused := [path for path in others if path not in used and any(walk_images(path))]:
            layout.notes.append(f"{some(unused)} is not named like a split (train, val, test), so it is left out.")
    if not found:
        held = some((f"{path.name}/" for path in _subfolders(root).values()), 6) or "no folders"
        raise InputError(
            f"data.path: {root} holds {held}, which is no known layout. It needs images/ and masks/, with or without "
            "train/ and val/, or the folders of CamVid, VOC or Cityscapes. Or set data.images and data.masks."
        )
    return found


def _by_name(folder: Path, paths: Iterable[Path], ending: re.Pattern[str] | None = None) -> dict[str, list[Path]]:
    named = defaultdict(list)
    for path in paths:
        name = path.relative_to(folder).with_suffix("").as_posix()
        named[ending.sub("", name) if ending else name].append(path)
    return named


def _pair_up(image_folder: Path, mask_folder: Path, layout: Layout, required: bool) -> list[Pair]:
    for folder in (image_folder, mask_folder):
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Check the data settings.")
    mask_files, image_files = images_below(mask_folder), images_below(image_folder)
    if image_folder == mask_folder:
        mask_files = [path for path in mask_files if _MASK_NAME_ENDING.search(path.stem)]
    elif image_folder.is_relative_to(mask_folder):
        mask_files = [path for path in mask_files if not path.is_relative_to(image_folder)]
    known_masks = set(mask_files)
    images = _by_name(image_folder, (path for path in image_files if path not in known_masks), _CITYSCAPES_IMAGE)

    kinds = {match[2] for path in mask_files if (match := _CITYSCAPES_MASK.fullmatch(path.stem))}
    if kind := next((kind for kind in ("labelIds", "labelTrainIds") if kind in kinds), None):
        layout.convention = f"cityscapes {kind}"
        ending = re.compile(rf"_gt(Fine|Coarse)_{kind}$")
        masks = _by_name(mask_folder, (path for path in mask_files if ending.search(path.stem)), ending)
    else:
        masks = defaultdict(list)
        for name, paths in _by_name(mask_folder, mask_files).items():
            masks[name if name in images else _MASK_NAME_ENDING.sub("", name)] += paths

    pairs = []
    for name in filter(masks.__contains__, images):
        if len(rivals := max(images[name], masks[name], key=len)) > 1:
            raise InputError(f"{rivals[0]} and {rivals[1]} both stand for {name}. Rename or remove one.")
        pairs.append(Pair(name, images[name][0], masks[name][0]))
    if required and not pairs:
        raise InputError(
            f"No image in {image_folder} ({some(images) or 'it has none'}) has a mask of the same name in "
            f"{mask_folder} ({some(masks) or 'it has none'}). Name each mask like its image, as in a.jpg and a.png."
        )
    for what, own, other in (("images have no mask", images, masks), ("masks have no image", masks, images)):
        if unpaired := [paths[0] for name, paths in own.items() if name not in other]:
            layout.notes.append(f"{len(unpaired):,} {what} and are left out: {some(unpaired)}")
    return pairs


def _apply_voc_lists(root: Path, layout: Layout) -> None:
    lists = _child(_child(root, ["imagesets"]), ["segmentation"])
    if lists is None or not (lists / "train.txt").is_file() or "train" not in layout.splits:
        return
    pairs = {pair.name: pair for pair in layout.splits.pop("train")}
    for split in _SPLITS:
        if not (path := lists / f"{split}.txt").is_file() or split in layout.splits:
            continue
        names = list(dict.fromkeys(filter(None, map(str.strip, read_text(path).split("\n")))))
        missing = [name for name in names if name not in pairs]
        if split != "test" and (missing or not names):
            problem = f"lists {some(missing)}, with no image and mask" if missing else "lists no names"
            raise InputError(f"{path} {problem}. Give one name on each line, without its folder or suffix.")
        if missing:
            layout.notes.append(f"{len(missing):,} names in {path} have no image and mask: {some(missing)}")
        if len(missing) < len(names):
            layout.splits[split] = [pairs[name] for name in names if name in pairs]


def _hold_out(layout: Layout, settings: DataSettings) -> None:
    pairs, layout.held_out_here = layout.splits["train"], True
    if settings.val_names:
        held: set[str] = set()
        for pattern in settings.val_names:
            if not (matches := {pair.name for pair in pairs if fnmatchcase(pair.name, pattern)}):
                raise InputError(f"data.val_names: {pattern} matches no image. Names look like {pairs[0].name}.")
            held |= matches
    else:
        # Ranked by a hash of the name, so that adding or removing files moves few of the others.
        ranked = sorted((pair.name for pair in pairs), key=lambda name: derive_seed(settings.split_seed, name))
        held = set(ranked[: max(round(settings.val_fraction * len(pairs)), settings.val_fraction > 0)])
        if held:
            layout.notes.append(
                f"{len(held):,} random images are held out for validation. If neighbouring images look alike, that "
                "flatters the scores: hold out whole groups with data.val_names."
            )
    if len(held) == len(pairs):
        raise InputError(
            "Every image would be held out for validation. Narrow data.val_names, or set data.val_fraction=0."
        )
    layout.splits["train"] = [pair for pair in pairs if pair.name not in held]
    if held:
        layout.splits["val"] = [pair for pair in pairs if pair.name in held]
