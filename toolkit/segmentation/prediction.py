"""Masks and overlays for images that have no labels."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from accelerate import Accelerator

from toolkit.common.errors import InputError
from toolkit.common.progress_bars import progress_bar
from toolkit.common.results import Results
from toolkit.common.sharing import gather_parts, on_main_process
from toolkit.common.text import read_text
from toolkit.images.files import IMAGE_SUFFIXES, images_below, read_rgb, warn_of_bands, write_image
from toolkit.images.threads import read_ahead
from toolkit.segmentation.data.labels.classes import Classes, show_value
from toolkit.segmentation.figures import overlay
from toolkit.segmentation.inference import Segmenter

_LEGEND = "predicted_classes.json"  # also marks a folder of results
_PRODUCTS = ("masks", "overlays")


def find_images(paths: Sequence[Path], setting: str) -> dict[str, Path]:
    """The named files and all images below the named folders, by the name that their results take."""
    if not paths:
        raise InputError(f"There are no images to segment. Set {setting} to a file or a folder.")
    found: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{setting}: {path} does not exist. Name an image or a folder of images.")
        if path.is_dir():
            results = [legend.parent / product for legend in path.glob(f"**/{_LEGEND}") for product in _PRODUCTS]
            files = [file for file in images_below(path) if not any(map(file.is_relative_to, results))]
        else:
            files = [path]
        if not files:
            raise InputError(f"{setting}: {path} holds no images. Name a folder of PNG, JPEG, TIFF, WebP or BMP files.")
        for file in files:
            name = file.relative_to(path if path.is_dir() else path.parent).with_suffix("").as_posix()
            if found.setdefault(name, file) != file:
                raise InputError(f"{setting}: {found[name]} and {file} would both give {name}.png. Rename one.")
    return found


def find_previews(folder: Path | None, most: int = 16) -> dict[str, Path]:
    """A few images from all over a folder. They are read now, so that a broken one cannot end a run later."""
    found = list(find_images([folder], "preview_images").items()) if folder else []
    chosen = dict(found[:: max(-(-len(found) // most), 1)])
    for path in chosen.values():
        read_rgb(path)
    return chosen


def save_previews(folder: Path, segmenter: Segmenter, images: Mapping[str, Path], classes: Classes) -> None:
    for name, path in images.items():
        image = read_rgb(path)
        write_image(folder / f"{name}.jpg", overlay(image, segmenter(image), classes))


def save_predictions(
    out: Path,
    segmenter: Segmenter,
    images: Mapping[str, Path],
    classes: Classes,
    overlays: bool,
    accelerator: Accelerator,
    inputs: Iterable[Path] = (),
) -> None:
    """Write masks/NAME.png and overlays/NAME.jpg. Unreadable images are reported once the others are done.

    `inputs` are further files that must stay, such as earlier predictions that have become training masks.
    """
    results = Results(out, "masks", itertools.chain(images.values(), inputs) if (out / _LEGEND).exists() else ())

    def paths_of(name: str) -> list[Path]:
        return [out / "masks" / f"{name}.png", out / "overlays" / f"{name}.jpg"][: 1 + overlays]

    on_main_process(accelerator, lambda: _claim(results, classes, [path for name in images for path in paths_of(name)]))
    names = list(images)[accelerator.process_index :: accelerator.num_processes]
    decoded: Iterable[np.ndarray | str] = read_ahead(_read_or_explain, (images[name] for name in names), threads=1)
    faults, refusals = [], []
    for name, image in zip(names, progress_bar(decoded, total=len(names), unit="image", delay=2), strict=True):
        if isinstance(image, str):
            faults.append(image)
            continue
        labels, (mask_path, *overlay_paths) = segmenter(image), paths_of(name)
        try:
            with results.writing(mask_path) as partial:
                classes.write_mask(partial, labels)
            for path in overlay_paths:
                with results.writing(path) as partial:
                    write_image(partial, overlay(image, labels, classes))
        except InputError as error:
            refusals.append(error)
            break
    if refusals := gather_parts(accelerator, refusals):
        raise refusals[0]
    if faults := gather_parts(accelerator, faults):
        heading = f"{len(images) - len(faults):,} masks are in {out / 'masks'}, but {len(faults):,} images have none:"
        raise InputError("\n  ".join([heading, *faults]))


def _read_or_explain(path: Path) -> np.ndarray | str:
    try:
        warn_of_bands(path)
        return read_rgb(path)
    except InputError as error:
        return str(error)


def _claim(results: Results, classes: Classes, paths: Sequence[Path]) -> None:
    out = results.folder
    if out.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"out={out} is the name of a picture, but predict writes a folder. Name a folder.")
    for folder in (out / product for product in _PRODUCTS):
        if folder.is_dir() and any(folder.iterdir()) and not (out / _LEGEND).exists():
            raise InputError(f"{folder} holds files that predict did not write, and might overwrite. Set another out.")
    legend = [
        {
            "name": name,
            "value": show_value(value, True) if classes.by_color else value,
            "color": show_value(color, True),
        }
        for name, value, color in zip(classes.names, classes.values, classes.colors, strict=True)
    ]
    if not (out / _LEGEND).exists():
        results.write_json(out / _LEGEND, legend)
    elif read_text(out / _LEGEND).split() != json.dumps(legend, indent=2).split():
        raise InputError(f"{out} holds masks of other classes. Set another out.")
    results.check(*paths)
