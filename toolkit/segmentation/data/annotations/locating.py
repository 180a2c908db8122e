"""Finding the image, and the split, that an annotation file means."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from toolkit.common.errors import InputError
from toolkit.images.files import images_below
from toolkit.segmentation.data.folders import IMAGE_FOLDERS, SPLITS

_SPLIT_OF = {name: split for split, names in SPLITS.items() for name in names}
_PLAIN_FOLDERS = (*IMAGE_FOLDERS, "data", "default")


def split_named(names: Iterable[str]) -> str | None:
    """The split in the last of the names that has one as a word, such as instances_val2017."""
    words = (word for name in names for word in re.findall("[a-z]+", name.lower()))
    return next((_SPLIT_OF[word] for word in reversed(list(words)) if word in _SPLIT_OF), None)


def folder_split(path: Path, top: Path) -> str | None:
    """The split that a folder between `top` and a file is named after. One like test_tubes is not."""
    folders = path.parent.relative_to(top).parts if path.parent.is_relative_to(top) else ()
    return split_named(filter(_is_plain, folders))


def pair_name(image: Path, top: Path) -> str:
    """Its path without the suffix, and without folders like images/train, as a pair with a mask would be called."""
    parts = list(image.with_suffix("").relative_to(top if image.is_relative_to(top) else image.parent).parts)
    while len(parts) > 1 and _is_plain(parts[0]):
        del parts[0]
    return "/".join(parts)


def _is_plain(folder: str) -> bool:
    word = re.sub(r"[_-]?(\d+|images)$", "", folder.lower())
    return folder.lower() in _PLAIN_FOLDERS or word in _SPLIT_OF


class ImageFinder:
    """Only ever returns a file below its folder, wherever a stated path leads."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.images = folder, images_below(folder)
        self._known = set(self.images)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            for name in (image.name, image.stem):  # CVAT names a video's frames without their suffix
                self._by_name[name.lower()].append(image)

    def find(self, stated: str, source: Path, split: str | None, subset: str = "") -> Path | None:
        """The path as it stands; or else the best match of its end, since it may start on another machine."""
        parts = PureWindowsPath(stated).parts  # takes both kinds of slash
        for home in (source.parent / "images" / subset, source.parent):
            if (path := Path(os.path.normpath(home.joinpath(*parts)))) in self._known:
                return path
        wanted = [part.lower() for part in parts]
        if not wanted:
            return None
        near = {part.lower() for part in (*source.parent.parts, subset)}
        ranked = defaultdict(list)
        for image in self._by_name.get(wanted[-1]) or self._by_name.get(unquote(wanted[-1]), []):
            folders = [part.lower() for part in image.parent.relative_to(self.folder).parts]
            own_split = folder_split(image, self.folder.parent if _is_plain(self.folder.name) else self.folder)
            matched = 1
            while folders and matched < len(wanted) and folders[-1] == wanted[-matched - 1]:
                folders.pop()
                matched += 1
            # scene1/0.png must not stand in for scene2/0.png, nor val/0.png for an image of train.
            elsewhere = matched < len(wanted) and not all(_is_plain(each) or each in near for each in folders)
            if not elsewhere and not (split and own_split and split != own_split):
                ranked[matched, own_split == split, sum(each in near for each in folders)].append(image)
        best = ranked[max(ranked)] if ranked else []
        if len(best) > 1:
            raise InputError(
                f"{source} names {stated}, which may be {best[0]} or {best[1]}. Remove one, or set data.images to the "
                "right folder and data.masks to the annotations."
            )
        return best[0] if best else None
