"""Opening and reading the same small JPEG images as a folder and as shards, in CPU seconds on one thread.

python benchmarks/shard_folders.py NEW_FOLDER [--images 100000]
"""

import argparse
import io
import json
import os
import tarfile
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image

from toolkit.pretraining import DataSettings, load_data

CLASSES, SHARDS, SAMPLES_READ, ROUNDS = 10, 10, 5000, 5


def write(folder: Path, count: int) -> None:
    generator, images = np.random.default_rng(0), []
    labels = [index * CLASSES // count for index in range(count)]
    for index, label in enumerate(labels):
        coarse = Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8))
        coarse.resize((32, 32)).save(encoded := io.BytesIO(), "JPEG")
        images.append(encoded.getvalue())
        (folder / f"folder/{label}").mkdir(parents=True, exist_ok=True)
        (folder / f"folder/{label}/{index:07}.jpg").write_bytes(images[-1])
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(num_classes=CLASSES))
    table = datasets.Dataset.from_dict({"image": images, "label": labels}, features)
    table.save_to_disk(str(folder / "arrow"), num_shards=SHARDS)
    (folder / "tar").mkdir()
    for shard, indices in enumerate(np.array_split(np.arange(count), SHARDS)):
        table.shard(SHARDS, shard).to_parquet(folder / f"parquet/train-{shard:05}-of-{SHARDS:05}.parquet")
        with tarfile.open(folder / f"tar/train-{shard:04}.tar", "w") as archive:
            for index in indices.tolist():
                for field, content in (("jpg", images[index]), ("cls", b"%d" % labels[index])):
                    member = tarfile.TarInfo(f"{index:07}.{field}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def cpu_seconds(action: Callable[[], object]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=100_000)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    os.environ["XDG_CACHE_HOME"] = str(arguments.folder.absolute() / "cache")
    torch.set_num_threads(1)
    write(arguments.folder, arguments.images)

    results, splits = {}, {}
    for kind in ("folder", "tar", "parquet", "arrow"):
        settings = DataSettings(path=arguments.folder / kind, val_fraction=0)
        first, later = (cpu_seconds(lambda: load_data(settings, (32, 32)).facts) for _ in range(2))  # noqa: B023
        results[kind] = {"first_open_seconds": first, "later_open_seconds": later}
        splits[kind] = load_data(settings, (32, 32)).train
    # The formats take turns, so that a busy spell of the machine slows them all.
    seconds: dict[str, list[float]] = {kind: [] for kind in splits}
    for indices in np.random.default_rng(0).integers(arguments.images, size=(ROUNDS, SAMPLES_READ)).tolist():
        for kind, images in splits.items():
            seconds[kind].append(cpu_seconds(lambda: [images[index] for index in indices]))  # noqa: B023
    for kind, times in seconds.items():
        print(json.dumps({"format": kind, **results[kind], "samples_per_second": SAMPLES_READ / np.median(times)}))


if __name__ == "__main__":
    main()
