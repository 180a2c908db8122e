"""CamVid's masks, written out in each annotation format and read back.

python benchmarks/label_formats.py CAMVID OUT

Each connected region becomes a shape with its holes filled, so the rule for overlaps has to restore what lay in them.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks
from scipy import ndimage
from skimage.measure import approximate_polygon, find_contours

from toolkit import RunSettings, make_accelerator
from toolkit.segmentation import DataSettings, load_data

NAMES = (
    "sky",
    "building",
    "pole",
    "road",
    "pavement",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "bicyclist",
    "void",
)
SPLITS = ("train", "val", "test")


class Region(NamedTuple):
    label: int
    left: int
    top: int
    inside: np.ndarray
    outline: np.ndarray
    """(N, 2) x and y, between the region's pixels and their neighbours."""
    rim: np.ndarray
    """The same through its outermost pixels, by their indices, as LabelMe counts."""


class Frame(NamedTuple):
    image: Path
    mask: np.ndarray
    regions: list[Region]


Frames = dict[str, list[Frame]]


def regions_of(mask: np.ndarray, tolerance: float) -> Iterator[Region]:
    for label in np.unique(mask).tolist():
        numbered, _ = ndimage.label(mask == label)
        for number, (rows, columns) in enumerate(ndimage.find_objects(numbered), 1):
            inside = ndimage.binary_fill_holes(numbered[rows, columns] == number)
            traced = [max(find_contours(np.pad(inside, 1), level), key=len)[:, ::-1] for level in (0.5, 0.99)]
            outlines = []
            for points in (traced[0] + 0.5, traced[1].round()):
                simple = approximate_polygon(points, tolerance)
                outlines.append((simple if len(simple) > 3 else points) + np.array([columns.start, rows.start]) - 1)
            yield Region(label, columns.start, rows.start, inside, *outlines)


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_coco(out: Path, frames: Frames, as_runs: bool) -> None:
    def segmentation(frame: Frame, region: Region) -> Any:
        if not as_runs:
            return [region.outline.ravel().tolist()]
        whole = np.zeros(frame.mask.shape, np.uint8, order="F")
        whole[region.top :, region.left :][: len(region.inside), : region.inside.shape[1]] = region.inside
        return {"size": whole.shape, "counts": coco_masks.encode(whole)["counts"].decode()}

    for split, own in frames.items():
        content = {
            "categories": [{"id": 2 * label + 1, "name": name} for label, name in enumerate(NAMES)],
            "images": [{"id": index, "file_name": frame.image.name} for index, frame in enumerate(own)],
            "annotations": [
                {"image_id": index, "category_id": 2 * region.label + 1, "segmentation": segmentation(frame, region)}
                for index, frame in enumerate(own)
                for region in frame.regions
            ],
        }
        write(out / f"annotations/instances_{split}.json", json.dumps(content))


def write_yolo(out: Path, frames: Frames) -> None:
    write(out / "data.yaml", "".join(f"{split}: images/{split}\n" for split in frames) + f"names: {list(NAMES)}")
    for split, own in frames.items():
        for image, mask, regions in own:
            rows = ([region.label, *(region.outline / mask.shape[::-1]).ravel()] for region in regions)
            text = "\n".join(" ".join(f"{value:.6g}" for value in row) for row in rows)
            write(out / f"labels/{split}/{image.stem}.txt", text)


def write_labelme(out: Path, frames: Frames) -> None:
    for split, own in frames.items():
        for image, _, regions in own:
            shapes = [{"label": NAMES[region.label], "points": region.rim.tolist()} for region in regions]
            content = {"shapes": shapes, "imagePath": f"../../images/{split}/{image.name}"}
            write(out / f"labels/{split}/{image.stem}.json", json.dumps(content))


def write_cvat(out: Path, frames: Frames, as_runs: bool) -> None:
    def shape(region: Region, layer: int) -> str:
        common = f'label="{NAMES[region.label]}" z_order="{layer}"'
        if not as_runs:
            return f'<polygon {common} points="{";".join(f"{x:.2f},{y:.2f}" for x, y in region.outline.tolist())}"/>'
        changes = np.flatnonzero(np.diff(region.inside.ravel(), prepend=False))
        counts = ", ".join(map(str, np.diff([0, *changes, region.inside.size])))
        height, width = region.inside.shape
        box = f'left="{region.left}" top="{region.top}" width="{width}" height="{height}"'
        return f'<mask {common} rle="{counts}" {box}/>'

    lines = ["<annotations>"]
    for split, own in frames.items():
        for image, _, regions in own:
            shapes = [shape(region, layer) for layer, region in enumerate(regions)]
            lines += [f'<image name="{image.name}" subset="{split}">', *reversed(shapes), "</image>"]
    write(out / "annotations.xml", "\n".join([*lines, "</annotations>"]))


WRITERS: dict[str, Callable[[Path, Frames], None]] = {
    "COCO, run lengths": lambda out, frames: write_coco(out, frames, True),
    "COCO, polygons": lambda out, frames: write_coco(out, frames, False),
    "YOLO": write_yolo,
    "LabelMe": write_labelme,
    "CVAT, masks": lambda out, frames: write_cvat(out, frames, True),
    "CVAT, polygons": lambda out, frames: write_cvat(out, frames, False),
}


def read_back(out: Path, frames: Frames) -> str:
    settings = DataSettings(path=out, cache_dir=out.parent / "cache", uncovered="ignore", ignore_labels=("void",))
    accelerator, seconds = make_accelerator(RunSettings()), []
    for _ in range(2):
        started = time.process_time()
        data = load_data(settings, accelerator)
        seconds.append(time.process_time() - started)
    original = np.array([NAMES.index(name) for name in (*data.classes.names, "void")])
    pixels = different = off_edges = 0
    for split, own in frames.items():
        masks = {pair.name: pair.mask for pair in data.splits[split].pairs}
        assert len(masks) == len(own)
        for image, mask, _ in own:
            wrong = original[data.classes.read_mask(masks[image.stem])] != mask
            edges = ndimage.maximum_filter(mask, 3) != ndimage.minimum_filter(mask, 3)
            edges[[0, -1]] = edges[:, [0, -1]] = True  # the picture's border is an edge of polygons too
            pixels += mask.size
            different += wrong.sum()
            off_edges += (wrong & ~edges).sum()
    return f"{different:,} of {pixels:,} | {off_edges:,} | {seconds[0]:.1f} s | {seconds[1]:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("camvid", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--tolerance", type=float, default=0.01, help="pixels by which outlines are simplified")
    arguments = parser.parse_args()
    frames: Frames = {split: [] for split in SPLITS}
    for split, own in frames.items():
        for image in sorted((arguments.camvid / split).iterdir()):
            mask = np.array(Image.open(arguments.camvid / f"{split}annot/{image.stem}.png"))
            regions = sorted(regions_of(mask, arguments.tolerance), key=lambda region: -region.inside.sum())
            own.append(Frame(image, mask, regions))
    print(f"{sum(len(frame.regions) for own in frames.values() for frame in own):,} shapes")
    print("| Format | Pixels that differ | Of those, not at an edge | First start, CPU | Second |")
    for index, (name, writer) in enumerate(WRITERS.items()):
        (out := arguments.out / str(index)).joinpath("images").mkdir(parents=True)
        for split in SPLITS:
            (out / "images" / split).symlink_to((arguments.camvid / split).resolve())
        writer(out, frames)
        print(f"| {name} | {read_back(out, frames)} |", flush=True)


if __name__ == "__main__":
    main()
