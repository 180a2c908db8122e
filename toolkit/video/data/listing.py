"""Which videos a folder holds, with their captions, classes and splits. No video is opened."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from toolkit.images.files import IMAGE_SUFFIXES, natural_order, walk_images
from toolkit.images.generated import generated_folder, user_cache
from toolkit.images.video import VIDEO_SUFFIXES
from toolkit.training.errors import InputError
from toolkit.training.randomness import derive_seed
from toolkit.training.reading import read_text
from toolkit.video.data.discs import write_discs
from toolkit.video.data.tables import Row, read_names, read_table
from toolkit.video.settings import DataSettings

_FILE_SUFFIXES = (*VIDEO_SUFFIXES, ".gif")
_TABLES = ("metadata.csv", "metadata.jsonl", "captions.json")
_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
_SPLITS |= {"test": "test", "testing": "test"}
_MOST_NAMED = 10


@dataclass(frozen=True)
class Video:
    name: str
    """Its path below the data's folder."""
    path: Path
    images: tuple[str, ...] = ()
    """A frame folder's files, in order."""
    caption: str = ""
    label: str = ""
    split: str = ""


def list_videos(settings: DataSettings, split: bool = True) -> tuple[list[Video], list[str]]:
    """The videos, each in train or val (all in train without `split`), and notes on what was found amiss."""
    path = settings.path or generated_folder(user_cache() / "discs-1", write_discs)
    root, videos = (path.parent, [Video(path.name, path)]) if path.is_file() else (path, _find(path))
    names, notes = _Names(videos, root), []
    rows: dict[str, Row] = {}
    unmatched = []
    for prefix, table in _tables(root, settings):
        for row in read_table(table):
            if not (name := names.match(prefix + row.name, row.place) or names.match(row.name, row.place)):
                unmatched.append(row.name)
                continue
            cells = list(zip(rows.get(name, row)[2:], row[2:], strict=True))
            if any(earlier and later and earlier != later for earlier, later in cells):
                raise InputError(f"{row.place} and {rows[name].place} both describe {name}. Keep one.")
            rows[name] = Row(row.place, row.name, *(earlier or later for earlier, later in cells))
    if unmatched and not rows and path.is_dir():
        raise InputError(f"No row of {table} names a video in {root}: {some(unmatched)}. Correct the names.")
    if unmatched and path.is_dir():
        notes.append(f"{len(unmatched):,} rows name no video: {some(unmatched)}")

    videos = [_describe(video, rows.get(video.name)) for video in videos]
    if (plain := [video.name for video in videos if not video.caption and video.label]) and len(plain) < len(videos):
        notes.append(f"{len(plain):,} videos have no caption, so their class stands in: {some(plain)}")
    videos = [replace(video, caption=video.caption or _in_words(video.label)) for video in videos]
    return _split(videos, names, settings, notes) if split else [replace(v, split="train") for v in videos], notes


def some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")


def _find(root: Path) -> list[Video]:
    if not root.is_dir():
        raise InputError(f"{root} does not exist. Check data.path.")
    files, images = [], defaultdict(list)
    for name in map(PurePosixPath, walk_images(root, (*_FILE_SUFFIXES, *IMAGE_SUFFIXES))):
        if name.suffix.lower() in _FILE_SUFFIXES:
            files.append(name)
        else:
            images[name.parent].append(name.name)
    # Pictures beside videos, or above them, are thumbnails.
    above = {parent for name in [*files, *images] for parent in name.parents}
    videos = [Video(str(name), root / name) for name in files] + [
        Video(str(folder), root / folder, tuple(sorted(frames, key=lambda frame: natural_order(Path(frame)))))
        for folder, frames in images.items()
        if folder not in above
    ]
    if not videos:
        raise InputError(f"data.path: {root} holds no frame folders, and no videos ({', '.join(_FILE_SUFFIXES)}).")
    return sorted(videos, key=lambda video: video.name)


class _Names:
    """Finds a video by its path or its last part, with or without the suffix, as any system writes them."""

    def __init__(self, videos: list[Video], root: Path) -> None:
        self._root = f"{root}/"
        self._forms: list[dict[str, list[str]]] = [defaultdict(list) for _ in range(4)]
        for video in videos:
            name = PurePosixPath(unicodedata.normalize("NFC", video.name))
            bare = name if video.images else name.with_suffix("")
            for known, form in zip(self._forms, (name, bare, name.name, bare.name), strict=True):
                known[str(form)].append(video.name)

    def match(self, text: str, place: str) -> str | None:
        key = str(PurePosixPath(unicodedata.normalize("NFC", text.removeprefix(self._root).replace("\\", "/"))))
        found = next((known[key] for known in self._forms if key in known), [])
        if len(found) > 1:
            raise InputError(f"{place}: {text} could be {found[0]} or {found[1]}. Give its path in full.")
        return found[0] if found else None


def _tables(root: Path, settings: DataSettings) -> list[tuple[str, Path]]:
    """Each with the folder that its names start from."""
    if settings.captions:
        return [("", settings.captions)]
    prefixes = ["", *sorted(f"{path.name}/" for path in root.iterdir() if path.name.lower() in _SPLITS)]
    return [
        (prefix, root / prefix / name) for prefix in prefixes for name in _TABLES if (root / prefix / name).is_file()
    ]


def _describe(video: Video, row: Row | None) -> Video:
    folders = list(PurePosixPath(video.name).parts[:-1])
    split = _SPLITS[folders.pop(0).lower()] if folders and folders[0].lower() in _SPLITS else ""
    if row and row.split and not (split := _SPLITS.get(row.split.lower(), "")):
        raise InputError(f"{row.place}: there is no split {row.split!r}. Write train, val or test.")
    in_name = re.match(r"v_(.+)_g\d+_c\d+", video.path.name)  # as UCF-101 names its files
    label = (row and row.label) or (in_name and in_name[1]) or (folders[-1] if folders else "")
    beside = video.path.parent / f"{video.path.name if video.images else video.path.stem}.txt"
    sidecar = next((path for path in (beside, video.path / "caption.txt") if path.is_file()), None)
    caption = (row and row.caption) or (" ".join(read_text(sidecar).split()) if sidecar else "")
    return replace(video, caption=caption, label=label, split=split)


def _in_words(label: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_+", " ", label)


def _split(videos: list[Video], names: _Names, settings: DataSettings, notes: list[str]) -> list[Video]:
    held = {video.name for video in videos if video.split == "val"}
    if settings.val_list:
        listed = {text: names.match(text, str(settings.val_list)) for text in read_names(settings.val_list)}
        if unknown := [text for text, name in listed.items() if not name]:
            raise InputError(f"{settings.val_list} names videos that the data lacks: {some(unknown)}. Correct them.")
        held |= set(filter(None, listed.values()))
    if not held:
        candidates = [video.name for video in videos if video.split != "test"]
        candidates.sort(key=lambda name: derive_seed(settings.split_seed, name))
        wanted = max(round(settings.val_fraction * len(candidates)), settings.val_fraction > 0)
        held = set(candidates[: min(wanted, len(candidates) - 1)])
    kept = [video for video in videos if video.split != "test" or video.name in held]
    if len(kept) < len(videos):
        notes.append(f"{len(videos) - len(kept):,} test videos are left out. data.val_list can hold them out instead.")
    return [replace(video, split="val" if video.name in held else "train") for video in kept]
