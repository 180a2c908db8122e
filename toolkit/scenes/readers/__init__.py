"""A reader per capture format, chosen by what a path holds."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from toolkit.common.errors import InputError, did_you_mean
from toolkit.common.results import is_run_folder
from toolkit.common.text import read_json
from toolkit.data.listing import Listing, the_only
from toolkit.images.files import IMAGE_SUFFIXES
from toolkit.images.video import VIDEO_SUFFIXES
from toolkit.scenes.capture import Capture
from toolkit.scenes.files.archives import unpacked
from toolkit.scenes.files.listings import PHOTO_SUFFIXES, is_file, photos_in
from toolkit.scenes.files.unread import some
from toolkit.scenes.readers.cameras_npz import read_cameras_npz
from toolkit.scenes.readers.colmap import find_model, other_models, read_colmap
from toolkit.scenes.readers.meta_data import read_meta_data
from toolkit.scenes.readers.metashape import is_metashape, read_metashape
from toolkit.scenes.readers.other_tools import EXPORT_ADVICE, tool_of
from toolkit.scenes.readers.recordings import record3d, recording_in, recording_of
from toolkit.scenes.readers.rgbd import is_scannet, pose_files, read_rgbd, read_scannet, read_sequences, sequences_in
from toolkit.scenes.readers.transforms import read_transforms

PREPARE_RECORD = "prepare.json"
CAMERA_FILES = ("meta_data.json", "transforms.json", "transforms_train.json", "cameras.npz", "cameras_sphere.npz")
_BOTH = "{} also holds an RGB-D recording, which is not read. To read that, name its own file of poses as data.path."


class NoCamerasError(InputError):
    """The path holds no camera file of any known format."""


class BarePicturesError(NoCamerasError):
    """It holds a video or photos, from which poses can be estimated."""


def read_capture(path: Path, crop: str = "auto", images: Path | None = None) -> Capture:
    """Read a scene's folder, zip or camera file. `crop` is for MonoSDF's cameras, and `images` for COLMAP's."""
    return choose_reader(path, crop, images)()


def choose_reader(path: Path, crop: str = "auto", images: Path | None = None) -> Callable[[], Capture]:
    """What `read_capture` calls. The choice goes by the files' names, so it is quick."""
    if not path.exists():
        siblings = [str(other) for other in path.parent.glob("*") if other.name[:2] == path.name[:2]]
        raise InputError(f"data.path: {path} does not exist.{did_you_mean(str(path), siblings)} Name a scene folder.")
    place = unpacked(path)
    if reader := (_folder_reader if place.is_dir() else _file_reader)(place, crop, images):
        return partial(_accounted, reader)
    if below := _scenes_below(place, crop, images):
        shown = place if place == path else Path()
        choices = {f"data.path={shown / folder.relative_to(place)}": reader for folder, reader in below.items()}
        reader = the_only(choices, f"{path} holds {len(below)} captures.{' Unpack it.' * (place != path)}")
        if own := [name for name in _pictures(place) if name.parent == place]:
            warning = f"the scene in {next(iter(below))} is read, and not {some([file.name for file in own], 5)}."
            reader = partial(_with_warning, reader, warning)
        return partial(_accounted, reader)
    if tool := place.is_file() and tool_of(place):
        raise InputError(f"data.path: {path} holds {tool}'s cameras, which cannot be read. {EXPORT_ADVICE}")
    if place.suffix.lower() in VIDEO_SUFFIXES or _pictures(place):
        raise BarePicturesError(f"data.path: {path} has pictures but no cameras. The prepare verb makes a scene of it.")
    if place.is_file() and {".tar", ".tgz", ".7z", ".rar"} & set(place.suffixes):
        raise InputError(f"data.path: {path} is an archive, but no zip. Unpack it, and name the folder.")
    raise NoCamerasError(
        f"data.path: {path} is not a scene. Name a scanning app's export, an RGB-D sequence, or a folder that holds "
        "meta_data.json, transforms.json, cameras.npz, Metashape's XML or a COLMAP model. "
        "docs/scenes.md describes them."
    )


def is_result(folder: Path) -> bool:
    return (folder / PREPARE_RECORD).is_file() or is_run_folder(folder)


def _pictures(folder: Path) -> list[Path]:
    """Photos and videos up to two folders down, without those in runs and prepared scenes."""
    files = (file for depth in range(3) for file in folder.glob("[!.]*/" * depth + "[!.]*"))
    pictures = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES + VIDEO_SUFFIXES]
    folders = {file.parent for file in pictures}
    results = {each for each in folders - {folder} if is_result(each) or is_result(each.parent)}
    return sorted(file for file in pictures if file.parent not in results)


def _scenes_below(folder: Path, crop: str, images: Path | None) -> dict[Path, Callable[[], Capture]]:
    """Those one level down, or else two, as downloads wrap them. Beside pictures, our own results do not count."""
    for pattern in ("[!.]*/", "[!.]*/[!.]*/"):
        places = [
            place for place in sorted(folder.glob(pattern)) if place.parent == folder or not is_result(place.parent)
        ]
        # Photo libraries and models have a metadata.json too, so that is no sign of a scene here.
        found = [place for place in places if not is_result(place) and _folder_reader(place, crop, images, False)]
        if not found and not _pictures(folder):
            found = [place for place in places if (place / PREPARE_RECORD).is_file()]
        if readers := {place: reader for place in found if (reader := _folder_reader(place, crop, images))}:
            return readers
    return {}


def _accounted(read: Callable[[], Capture]) -> Capture:
    """The capture, with a count of the pictures among its photos that it does not use."""
    capture = read()
    photos = [shot.photo for shot in capture.shots if isinstance(shot.photo, Path) and is_file(shot.photo)]
    if capture.decode or not photos:
        return capture
    root = Path(os.path.commonpath([os.path.abspath(photo.parent) for photo in photos]))  # noqa: PTH100 (keeps links)
    if len(root.parts) < len(Path(os.path.abspath(capture.source)).parts) - 4:  # noqa: PTH100 (from all over a disk)
        return capture
    shots = [*capture.shots, *capture.depth_shots]
    listing, maps = Listing(root), (source.name for shot in shots for source in shot.maps.values())
    listing.use(used := {Path(os.path.abspath(file)) for file in (*map(str, photos), *maps)})  # noqa: PTH100
    listing.use(set(listing.names) - set(listing.ending_in(IMAGE_SUFFIXES)))  # the readers name unread camera files
    # COLMAP alone keeps no record of a photo that it failed to place.
    if "COLMAP" in capture.format and capture.up is None:
        listing.leave_out(listing.names, "The model has no pose for them, so the mesh may lack what they show.")
        unposed = [name for name in listing.ending_in(IMAGE_SUFFIXES) if root / name not in used]
        return replace(capture, warnings=(*capture.warnings, *listing.notes()), left_out=(("with no pose", unposed),))
    return replace(capture, notes=(*capture.notes, *listing.notes()))


def _folder_reader(path: Path, crop: str, images: Path | None, guess: bool = True) -> Callable[[], Capture] | None:
    if (path / PREPARE_RECORD).is_file() and not (path / "meta_data.json").is_file():
        raise InputError(f"{path} is not fully prepared. Repeat the command that began it, which continues.")
    recording = recording_in(path)

    def instead_of_the_recording(read: Callable[[], Capture]) -> Callable[[], Capture]:
        return partial(_with_warning, read, _BOTH.format(path)) if recording else read

    if name := next((name for name in CAMERA_FILES if (path / name).is_file()), None):
        reader = _file_reader(path / name, crop, None)
        return reader and instead_of_the_recording(reader)
    if pose_files(path):
        return partial(read_rgbd, path)
    if is_scannet(path):
        return partial(read_scannet, path)
    # The model in ScanNet++'s folder is a part of the recording. One that has photos of its own is the user's.
    own_photos = images is not None or (path / "images").is_dir()
    if (model := find_model(path)) and (not recording or own_photos):
        others = other_models(model) if model != path else ()
        return instead_of_the_recording(partial(read_colmap, model, images, others))
    if sequences_in(path):
        return partial(read_sequences, path)
    if exports := {f"data.path={file}": file for file in sorted(path.glob("[!.]*.[xX][mM][lL]")) if is_metashape(file)}:
        export = the_only(exports, f"{path} holds {len(exports)} exports of Metashape.")
        return instead_of_the_recording(partial(read_metashape, export, images))
    if guess and (path / "metadata.json").is_file() and not recording and not photos_in(path):
        return partial(_read_json_capture, path / "metadata.json")
    return recording


def _file_reader(path: Path, crop: str, images: Path | None) -> Callable[[], Capture] | None:
    if path.stem in ("cameras", "images", "points3D") and path.suffix in (".bin", ".txt"):
        passed_over = [path] if path.suffix == ".txt" and path.with_name("cameras.bin").is_file() else []
        return partial(read_colmap, path.parent, images, passed_over)
    if recording := recording_of(path):
        return recording
    if is_metashape(path):
        return partial(read_metashape, path, images)
    if path.suffix.lower() == ".json" and not tool_of(path):
        return partial(_read_json_capture, path)
    if path.suffix.lower() == ".npz":
        return partial(read_cameras_npz, path, crop)
    return None


def _with_warning(read: Callable[[], Capture], warning: str) -> Capture:
    capture = read()
    return replace(capture, warnings=(*capture.warnings, warning))


def _read_json_capture(path: Path) -> Capture:
    """By its keys, since the files' names are not reliable."""
    content = read_json(path)
    keys = set(content) if isinstance(content, dict) else set()
    if {"poses", "K"} <= keys:
        return record3d.read_metadata(path)
    frames = content["frames"] if "frames" in keys else None
    if isinstance(frames, list) and frames and isinstance(frames[0], dict):
        keys |= set(frames[0])
    nerf = keys & {"transform_matrix", "file_path"} and "camtoworld" not in keys
    return read_transforms(path, content) if nerf else read_meta_data(path, content)
