"""The video or the photos in a path that has no cameras."""

from pathlib import Path
from typing import NamedTuple

from toolkit.common.errors import InputError
from toolkit.common.results import is_run_folder
from toolkit.images.files import matching_images, read_header
from toolkit.images.video import VIDEO_SUFFIXES
from toolkit.surface.scenes.files.archives import unpacked
from toolkit.surface.scenes.readers.recordings import recording_in

_UNREAD_PHOTOS = (".dng", ".cr2", ".cr3", ".nef", ".arw")


class Pictures(NamedTuple):
    source: Path | list[Path]  # a video, or photos
    remarks: list[str]


def find_pictures(given: Path, record: str) -> Pictures:
    """Runs, and scenes that hold a file named `record`, are results and are passed over."""
    path = unpacked(given)
    remarks = [
        f"warning: {given} is a part of the capture {folder}. Name that, to keep its poses, depth and scale."
        for folder in path.absolute().parents[:2]
        if recording_in(folder)
    ]
    if path.is_file():
        return Pictures(path, remarks)
    results = [file.parent for file in path.glob(f"**/{record}")]
    results += [file.parent for file in path.glob("*/**/summary.json") if is_run_folder(file.parent)]
    photos = [photo for photo in matching_images(path, "**/*") if not any(map(photo.is_relative_to, results))]
    videos = [file for file in path.glob("[!.]*") if file.suffix.lower() in VIDEO_SUFFIXES]
    unread = [file for file in path.glob("**/[!.]*") if file.suffix.lower() in _UNREAD_PHOTOS]
    if len(photos) < 3 and len(videos) == 1:
        return Pictures(videos[0], remarks)
    if not photos:
        raise InputError(
            f"data.path: {given} holds no JPEG, HEIC, PNG, WebP, TIFF or BMP photos, and {len(videos)} videos. "
            "Name one video, or convert the photos."
        )
    depth = [photo for photo in photos if photo.suffix.lower() == ".png" and read_header(photo).one_wide_channel]
    if depth and (len(depth) < len(photos) or videos):
        raise InputError(
            f"data.path: {given} holds {len(depth)} depth images, such as {depth[0].relative_to(path)}, but no poses "
            "in a format of docs/scenes.md. Add those, or name the photos alone, which loses the depth and scale."
        )
    remarks.append(f"Found {len(photos)} photos")
    if left_out := videos + unread:
        remarks.append(f"warning: {len(left_out)} videos or raw photos are not used, such as {left_out[0].name}")
    return Pictures(photos, remarks)
