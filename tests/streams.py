"""Small streams of numbered samples, in each form that people have them."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset


class Counter(IterableDataset):
    def __init__(self, length):
        self.length, self.next = length, 0

    def __iter__(self):
        while self.next < self.length:
            self.next += 1
            yield {"cls": self.next - 1}

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def picture(number, side=8):
    pixels = np.random.default_rng(number).integers(0, 128, (side, side, 3), np.uint8)
    pixels[..., number % 3] += 127
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_tars(folder, sizes, split="train", label=lambda number: number, side=8):
    Path(folder).mkdir(exist_ok=True)
    paths = [f"{folder}/{split}-{index:03d}.tar" for index in range(len(sizes))]
    for path, numbers in zip(paths, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True):
        with tarfile.open(path, "w") as archive:
            for number in numbers.tolist():
                for ending, content in (("jpg", picture(number, side)), ("cls", str(label(number)).encode())):
                    member = tarfile.TarInfo(f"{number:05d}.{ending}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return paths


def open_stream(kind, sizes):
    """Each sample's "cls" is its number."""
    if kind == "iterable":
        return Counter(sum(sizes))
    import datasets
    import pyarrow.parquet

    if kind == "table":
        return datasets.Dataset.from_dict({"cls": list(range(sum(sizes)))}).to_iterable_dataset(len(sizes))
    if kind == "webdataset":
        paths = write_tars("shards", sizes)
    else:
        paths = [f"part-{index}.parquet" for index in range(len(sizes))]
        for path, numbers in zip(paths, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True):
            pyarrow.parquet.write_table(pyarrow.table({"cls": numbers}), path, row_group_size=5)
    return datasets.load_dataset(kind, data_files=paths, split="train", streaming=True, cache_dir="cache")
