"""Masks and overlays for images that have no labels."""

import itertools
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from accelerate import Accelerator

from toolkit.common.errors import InputError
from toolkit.common.files import writing_to
from toolkit.common.fingerprints import fingerprint_files
from toolkit.common.progress_bars import progress_bar
from toolkit.common.results import Results
from toolkit.common.sharing import gather_parts, on_main_process
from toolkit.common.text import read_text
from toolkit.data.listing import Listing
from toolkit.images.files import IMAGE_SUFFIXES, natural_order, write_image
from toolkit.images.nifti import without_suffix
from toolkit.images.threads import read_ahead
from toolkit.segmentation.cases import Case, find_cases
from toolkit.segmentation.data.annotations.formats import candidate_files, sort_by_format
from toolkit.segmentation.data.folders import IMAGE_FOLDERS, LEGEND, child
from toolkit.segmentation.data.labels.classes import Classes, show_value
from toolkit.segmentation.data.layouts import volume_suffixes
from toolkit.segmentation.data.reader import Reader
from toolkit.segmentation.data.settings import DataSettings
from toolkit.segmentation.data.volumes import Volume
from toolkit.segmentation.figures import overlay
from toolkit.segmentation.inference import Segmenter
from toolkit.segmentation.losses import IGNORE

_PRODUCTS = ("masks", "overlays")
_SOURCES = ".predicted-from"  # a line for each result, with a fingerprint of its image


def find_images(paths: Sequence[Path], setting: str, data: DataSettings | None) -> dict[str, Path]:
    """The named files and all images below the named folders, by the name that their results take.

    NIfTI files count if `data` reads volumes.
    """
    if not paths:
        raise InputError(f"There are no images to segment. Set {setting} to a file or a folder.")
    found: dict[str, Path] = {}
    suffixes = IMAGE_SUFFIXES + volume_suffixes(data)
    for path in paths:
        if not path.exists():
            raise InputError(f"{setting}: {path} does not exist. Name an image or a folder of images.")
        files = _list_images(path, suffixes) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{setting}: {path} holds no images. Name a folder of PNG, JPEG, TIFF, WebP or BMP files.")
        for file in files:
            name = without_suffix(file.relative_to(path if path.is_dir() else path.parent)).as_posix()
            if found.setdefault(name, file) != file:
                raise InputError(f"{setting}: {found[name]} and {file} would both give {name}.png. Rename one.")
    return found


def _list_images(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    listing = Listing(folder)
    outs = [name.removesuffix(LEGEND) for name in listing.names if name.rpartition("/")[2] == LEGEND]
    results = tuple(out + product for out in outs for product in (LEGEND, *(f"{each}/" for each in _PRODUCTS)))
    images = [name for name in listing.ending_in(suffixes) if not name.startswith(results)]
    listing.use([*images, *(name for name in listing.names if name.startswith(results))])
    for note in listing.notes() if images else ():
        warnings.warn(note, stacklevel=1)
    return sorted((folder / name for name in images), key=natural_order)


def find_previews(folder: Path | None, reader: Reader, most: int = 16) -> dict[str, Path]:
    """A few images from all over a folder. They are read now, so that a broken one cannot end a run later."""
    images = find_images([folder], "preview_images", reader.settings) if folder else {}
    cases = list(find_cases(images, reader).values())
    chosen = cases[:: max(-(-len(cases) // most), 1)]
    for case in chosen:
        case.read()
    files = {path for case in chosen for path in case.files}
    return {name: path for name, path in images.items() if path in files}


def save_previews(folder: Path, segmenter: Segmenter, images: Mapping[str, Path], classes: Classes) -> None:
    """Write folder/NAME.jpg, each image under its predicted classes. Of a volume, the middle slice is shown."""
    reader = segmenter.reader
    for name, case in find_cases(images, reader).items():
        slices = case.read().slices
        image = slices[len(slices) // 2]
        labels = segmenter.of_slices(image[None], case.files[0])[0]
        write_image(folder / f"{name}.jpg", overlay(reader.show(image), labels, classes))


def save_predictions(
    out: Path,
    segmenter: Segmenter,
    images: Mapping[str, Path],
    classes: Classes,
    overlays: bool,
    accelerator: Accelerator,
    inputs: Iterable[Path],
) -> int:
    """Write masks/NAME.png and overlays/NAME.jpg, and count them. Unreadable images are reported after the others.

    The mask of a GeoTIFF, a TIFF stack or a NIfTI volume has that format.
    `inputs` are further files that must stay, such as earlier predictions that have become training masks.
    """
    results = Results(out, "masks", itertools.chain(images.values(), inputs) if (out / LEGEND).exists() else ())

    cases = find_cases(images, segmenter.reader)

    def paths_of(name: str) -> list[Path]:
        return [out / "masks" / f"{name}{cases[name].mask_suffix()}", out / "overlays" / f"{name}.jpg"][: 1 + overlays]

    sources = {path: case.files for name, case in cases.items() for path in paths_of(name)}
    on_main_process(accelerator, lambda: _claim(results, classes, sources))
    names = list(cases)[accelerator.process_index :: accelerator.num_processes]
    decoded: Iterable[Volume | str] = read_ahead(_read_or_explain, (cases[name] for name in names), threads=1)
    segmented = segmenter.of_each(decoded, lambda volume: () if isinstance(volume, str) else volume.slices)
    faults, refusals = [], []
    for name, (volume, found) in zip(
        names, progress_bar(segmented, total=len(names), unit="image", delay=2), strict=True
    ):
        if isinstance(volume, str):
            faults.append(volume)
            continue
        for note in volume.notes:
            warnings.warn(f"Volumes in {cases[name].files[0].parent} {note}.", stacklevel=1)
        labels = np.where(segmenter.reader.missing(volume.slices, cases[name].files[0]), IGNORE, found)
        mask_path, *overlay_paths = paths_of(name)
        try:
            with results.writing(mask_path) as partial:
                cases[name].write_mask(partial, np.moveaxis(labels, 0, volume.axis), classes)
            for path in overlay_paths:
                with results.writing(path) as partial:
                    shown = _most_varied(labels)
                    write_image(partial, overlay(segmenter.reader.show(volume.slices[shown]), labels[shown], classes))
        except InputError as error:
            refusals.append(error)
            break
    if refusals := gather_parts(accelerator, refusals):
        raise refusals[0]
    if faults := gather_parts(accelerator, faults):
        heading = f"{len(cases) - len(faults):,} masks are in {out / 'masks'}, but {len(faults):,} images have none:"
        raise InputError("\n  ".join([heading, *faults]))
    return len(cases)


def _most_varied(labels: np.ndarray) -> int:
    """The slice whose commonest class covers the least."""
    return int(np.argmin([np.bincount(each.ravel() - IGNORE).max() for each in labels])) if len(labels) > 1 else 0


def _read_or_explain(case: Case) -> Volume | str:
    try:
        return case.read()
    except InputError as error:
        return str(error)


def _claim(results: Results, classes: Classes, sources: Mapping[Path, tuple[Path, ...]]) -> None:
    out = results.folder
    if out.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"out={out} is the name of a picture, but predict writes a folder. Name a folder.")
    for folder in (out / product for product in _PRODUCTS):
        if folder.is_dir() and any(folder.iterdir()) and not (out / LEGEND).exists():
            raise InputError(f"{folder} holds files that predict did not write, and might overwrite. Set another out.")
    becomes_layout = out.is_dir() and not (out / LEGEND).exists() and child(out, IMAGE_FOLDERS)
    if becomes_layout and (found := sort_by_format(candidate_files(out))):
        raise InputError(
            f"{out} holds images with annotations, such as {found[0][1][0]}. Training and evaluate would take "
            "predicted masks beside them for the truth. Set another out."
        )
    legend = [
        {
            "name": name,
            "value": show_value(value, True) if classes.by_color else value,
            "color": show_value(color, True),
        }
        for name, value, color in zip(classes.names, classes.values, classes.colors, strict=True)
    ]
    if not (out / LEGEND).exists():
        results.write_json(out / LEGEND, legend)
    elif read_text(out / LEGEND).split() != json.dumps(legend, indent=2).split():
        raise InputError(f"{out} holds masks of other classes. Set another out.")
    results.check(*sources)
    _note_sources(out, sources)


def _note_sources(out: Path, sources: Mapping[Path, tuple[Path, ...]]) -> None:
    """Cameras and scanners reuse names, so a result is replaced only for an image with the same content."""
    fingerprints = {files: fingerprint_files(files) for files in set(sources.values())}
    with writing_to(out), (out / _SOURCES).open("a+", encoding="ascii") as record:
        record.seek(0)
        earlier = {name: fingerprint for name, _, fingerprint in (line.rstrip().partition("\t") for line in record)}
        lines = []
        for path, files in sources.items():
            name = json.dumps(path.relative_to(out).as_posix())
            if earlier.get(name) != fingerprints[files]:
                if name in earlier and path.exists():
                    raise InputError(f"{path} was predicted for another image than {files[0]}. Set another out.")
                lines.append(f"\n{name}\t{fingerprints[files]}")
        record.write("".join(lines))
