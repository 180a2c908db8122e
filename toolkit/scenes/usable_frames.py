"""The frames of a capture that are used, and what the user should know about how they are read."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from toolkit.common.errors import InputError
from toolkit.common.progress_bars import if_slow
from toolkit.scenes.capture import Capture, LeftOut, MapKind, Shot
from toolkit.scenes.extra_maps import with_extra_map
from toolkit.scenes.files.unread import some
from toolkit.scenes.frames import Frame, Photo, examine, make_frame, stretched_maps
from toolkit.scenes.lens import Lens, cropped_share, field_of_view, resized
from toolkit.scenes.settings import SceneSettings
from toolkit.scenes.splits import choose_shots

_LARGE_CROP = 0.15  # ordinary lenses lose a few percent


def usable_frames(capture: Capture, settings: SceneSettings) -> tuple[list[Frame], LeftOut, list[str], list[str]]:
    """The frames that are used, the photos that are not, and notes and warnings."""
    shots, warnings = capture.shots, list(capture.warnings)
    missing = [Path(str(shot.photo)) for shot in shots if isinstance(shot.photo, Path) and not shot.photo.is_file()]
    if len(missing) == len(shots):
        raise InputError(
            f"{capture.source} describes {len(shots)} camera(s) as {capture.format}, but none of its images exists. "
            f"The first should be {missing[0]}.{_where_photos_may_be(capture, missing[0])}"
        )
    absent = set(missing)
    present = [shot for shot in shots if not (isinstance(shot.photo, Path) and shot.photo in absent)]
    lost = [shot.name for shot in present if shot.camera_to_world is None]
    if len(lost) == len(present):
        raise InputError(f"No frame of {capture.source} has both an image and a finite pose. Estimate them again.")
    causes = {"no image": [path.name for path in missing], "a pose that is not finite": lost}
    if skipped := [f"{len(names)} with {cause} ({some(names)})" for cause, names in causes.items() if names]:
        warnings.append(f"skipped {len(missing) + len(lost)} of {len(shots)} frames: {'; '.join(skipped)}.")

    every = settings.every or capture.every
    posed = [shot for shot in present if shot.camera_to_world is not None]
    shots, notes = choose_shots(posed, every, settings.held_out, capture.source)
    chosen = set(map(id, shots))
    others = [shot for shot in posed if id(shot) not in chosen]
    left_out = (
        *capture.left_out,
        *((f"with {cause}", names) for cause, names in causes.items()),
        ("passed over (data.every)", [shot.name for shot in others if shot.split == "train"]),
        ("outside the capture's training split", [shot.name for shot in others if shot.split != "train"]),
    )
    notes += capture.notes
    if capture.decode:
        shots = capture.decode(shots)
    if settings.object_masks:
        renamed: dict[MapKind, MapKind] = {"pixel_mask": "object_mask"}
        shots = [replace(shot, maps={renamed.get(kind, kind): m for kind, m in shot.maps.items()}) for shot in shots]
    for name in settings.maps:
        shots = with_extra_map(shots, name, settings.path or capture.source, notes)
    photos = [examine(shot, capture.ignores_exif) for shot in if_slow(shots, "examining photos")]
    if every > 1:
        notes.append(f"One frame in {every} is used (data.every)")
    downscales = _downscales(photos, settings, notes)
    if guessed := [shot.name for shot, photo in zip(shots, photos, strict=True) if photo.guessed]:
        warnings.append(
            f"{len(guessed)} photos ({some(guessed)}) have an EXIF rotation, and their size does not tell whether the "
            f"cameras include it. They are read {'as stored' if capture.ignores_exif else 'upright'}."
        )
    if stretched := stretched_maps(shots[0], photos[0], settings.ignore):
        warnings.append(
            f"{stretched[0]} has another shape than its photo. Such maps are stretched over the whole photo, "
            "which is wrong if they were made from a crop."
        )
    for kind, meaning in (("pixel_mask", "are used whole"), ("object_mask", "count as all object")):
        bare = [shot.name for shot, photo in zip(shots, photos, strict=True) if not _has_mask(shot, photo, kind)]
        if any(kind in shot.maps for shot in shots) and bare and kind not in settings.ignore:
            warnings.append(f"{len(bare)} of {len(shots)} frames have no {kind} and {meaning}: {some(bare)}.")
    frames = [make_frame(*each, settings.ignore) for each in zip(shots, photos, downscales, strict=True)]
    if any(shot.lens.distorts for shot in shots):
        share, loss = _undistortion(shots, photos, frames)
        if share > _LARGE_CROP:
            warnings.append(
                f"undistortion {loss}. To train on the rim too, resample each photo into several pinhole views."
            )
        else:
            notes.append(f"Lens distortion is undone, which {loss}")
    return frames, left_out, notes, warnings


def _downscales(photos: list[Photo], settings: SceneSettings, notes: list[str]) -> list[float]:
    """What divides each photo's sides. Adds a note if it is not the user's own choice."""
    if settings.downscale is not None:
        return [settings.downscale] * len(photos)
    megapixels = sum(math.prod(photo.size) for photo in photos) / 1e6
    least = math.ceil(math.sqrt(megapixels / settings.max_megapixels))
    factors: list[float] = [max(least, max(photo.size) // settings.side if settings.side else 1) for photo in photos]
    if (most := max(factors)) > least:
        some_less = "up to " * (min(factors) < most)
        notes.append(f"Downscaled by {some_less}{most}, which leaves data.side={settings.side} pixels or more")
    elif least > 1:
        notes.append(f"Downscaled by {least}, as {megapixels:.4g} megapixels exceed data.max_megapixels")
    return factors


def _has_mask(shot: Shot, photo: Photo, kind: str) -> bool:
    return kind in shot.maps or (kind == "object_mask" and photo.has_alpha)


def _where_photos_may_be(capture: Capture, photo: Path) -> str:
    """nerfstudio's and Mip-NeRF 360's scenes are often passed on with only their reduced copies."""
    hint = " data.images names another folder." * ("COLMAP" in capture.format or "Metashape" in capture.format)
    for folder in (photo.parent.parent / f"{photo.parent.name}_{factor}" for factor in (2, 4, 8)):
        if folder.is_dir():
            return f" {folder} holds reduced copies: rename it to {photo.parent.name} to train on those.{hint}"
    return hint


def _undistortion(shots: Sequence[Shot], photos: Sequence[Photo], frames: Sequence[Frame]) -> tuple[float, str]:
    """The largest share that any frame loses, and that frame's loss in words."""
    losses = []
    for shot, photo, frame in zip(shots, photos, frames, strict=True):
        if shot.lens.distorts:
            declared = shot.size or photo.size
            intrinsics = resized(shot.intrinsics(declared), declared, frame.size)
            losses.append((cropped_share(shot.lens, intrinsics, frame.intrinsics, frame.size), shot, intrinsics, frame))
    share, shot, intrinsics, frame = max(losses, key=lambda loss: loss[0])
    before, after = (
        field_of_view(shot.lens, intrinsics, frame.size),
        field_of_view(Lens(), frame.intrinsics, frame.size),
    )
    return share, f"crops up to {share:.1%} of a picture and keeps {after:.0f} of its {before:.0f} degrees across"
