"""The XML that Agisoft Metashape's Export Cameras writes."""

from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, parse

import numpy as np

from toolkit.common.errors import InputError
from toolkit.data.listing import files_below
from toolkit.data.names import clean_name
from toolkit.images.files import IMAGE_SUFFIXES, natural_order
from toolkit.scenes.capture import Capture, Shot
from toolkit.scenes.files.listings import begins_with
from toolkit.scenes.files.matrices import as_intrinsics, as_pose, as_similarity
from toolkit.scenes.files.unread import not_used, some
from toolkit.scenes.lens import Lens, Size


def is_metashape(path: Path) -> bool:
    return path.suffix.lower() == ".xml" and begins_with(path, b"<document", b"<chunk")


def read_metashape(path: Path, images_folder: Path | None = None) -> Capture:
    try:
        (chunk,) = parse(path).findall("chunk")
        return _read_chunk(chunk, path, images_folder)
    except InputError:
        raise
    except (ParseError, OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is not as Metashape writes it ({error}). Export one chunk's cameras again.") from None


def _read_chunk(chunk: Element, path: Path, images_folder: Path | None) -> Capture:
    cameras = chunk.findall("cameras//camera")  # groups hold some of them
    aligned = [camera for camera in cameras if camera.findtext("transform")]
    if not aligned:
        raise InputError(f"{path} has no aligned camera. Run Align Photos in Metashape, and export the cameras again.")
    # Each component has coordinates of its own.
    ((component, _),) = Counter(camera.get("component_id") for camera in aligned).most_common(1)
    used = [c for c in aligned if c.get("component_id") == component and c.get("enabled") not in ("false", "0")]
    sensors = {sensor.get("id"): sensor for sensor in chunk.findall("sensors/sensor")}
    folder = images_folder or (path.parent / "images" if (path.parent / "images").is_dir() else path.parent)
    photos, shots = _photos_by_label(folder), []
    for camera in sorted(used, key=lambda camera: natural_order(Path(camera.attrib["label"]))):
        label = camera.attrib["label"]
        photo, *others = photos.get(clean_name(label)) or [folder / label]
        if others:
            raise InputError(f"{path}: {label} may be {photo} or {others[0]}. Name the photos' folder as data.images.")
        size, matrix, lens = _calibration(sensors[camera.get("sensor_id")], path)
        pose = as_pose(_numbers(camera, "transform").reshape(4, 4), f"{path}: the transform of {label}")
        shots.append(Shot(photo.stem, photo, pose, partial(as_intrinsics, matrix, f"{path}: {label}"), size, lens))

    own = (each.find("transform") for each in chunk.findall("components/component") if each.get("id") == component)
    placement = next((each for each in (chunk.find("transform"), *own) if each is not None and len(each)), Element(""))
    rotation = _numbers(placement, "rotation", "1 0 0 0 1 0 0 0 1").reshape(3, 3)
    rows = np.column_stack([_numbers(placement, "scale", "1") * rotation, _numbers(placement, "translation", "0 0 0")])
    warnings = not_used(path, [name for name in ("p3", "p4") if chunk.find(f"sensors//{name}") is not None])
    if left_out := [camera.get("label", "") for camera in cameras if camera not in used]:
        warnings.append(
            f"{len(left_out)} of {len(cameras)} cameras in {path} are disabled, not aligned, or in a smaller "
            f"component, and are left out: {some(left_out)}."
        )
    return Capture(
        "Metashape's cameras",
        path,
        shots,
        as_similarity(rows, f"{path}: the chunk's transform"),
        ignores_exif=True,
        warnings=tuple(warnings),
        left_out=(("disabled, not aligned, or in a smaller component", left_out),),
        metric=placement.find("scale") is not None and _numbers(placement, "scale").item() != 1,
    )


def _calibration(sensor: Element, path: Path) -> tuple[Size, list[list[float]], Lens]:
    """u = w/2 + cx + (f + b1) x' + b2 y' and v = h/2 + cy + f y', with p1 and p2 the other way round from OpenCV's."""
    if (kind := sensor.get("type", "frame")) not in ("frame", "fisheye"):
        raise InputError(f"{path} has a {kind} camera. Panoramas cannot be read: align ordinary views of them instead.")
    found = [*sensor.findall("calibration[@class='adjusted']"), *sensor.findall("calibration")]
    if not found or (resolution := sensor.find("resolution")) is None:
        raise ValueError(f"sensor {sensor.get('id')} has no calibration")
    height, width = int(resolution.attrib["height"]), int(resolution.attrib["width"])
    keys = ("f", "fx", "fy", "skew", "cx", "cy", "b1", "b2", "p1", "p2", "k1", "k2", "k3", "k4")
    f, fx, fy, skew, cx, cy, b1, b2, p1, p2, *radial = (float(found[0].findtext(key) or 0) for key in keys)
    if fx or fy or skew:
        raise ValueError("its calibration is in PhotoScan's early form")
    matrix: list[list[float]] = [[f + b1, b2, width / 2 + cx], [0, f, height / 2 + cy], [0, 0, 1]]
    return (height, width), matrix, Lens(tuple(radial), (p2, p1), fisheye=kind == "fisheye")


def _photos_by_label(folder: Path) -> dict[str, list[Path]]:
    """A label is a file's name, with or without its suffix."""
    photos = defaultdict(list)
    for photo in (folder / name for name in sorted(files_below(folder)) if name.lower().endswith(IMAGE_SUFFIXES)):
        for label in (photo.name, photo.stem):
            photos[clean_name(label)].append(photo)
    return photos


def _numbers(parent: Element, tag: str, default: str = "") -> np.ndarray:
    return np.array((parent.findtext(tag) or default).split(), dtype=float)
