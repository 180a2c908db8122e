"""The pictures of a folder, packed by the libraries that people pack them with."""

import io
import tarfile
from pathlib import Path

import datasets

CLASSES = ["blue", "green", "red"]
FEATURES = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)})


def pictures(split, root="data"):
    """Each one's bytes and class number, in the order in which the folder is read."""
    return [(path.read_bytes(), CLASSES.index(path.parent.name)) for path in sorted(Path(root, split).glob("*/*.png"))]


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:" + {".gz": "gz", ".bz2": "bz2", ".xz": "xz"}.get(Path(path).suffix, "")) as archive:
        for name, content in members:
            member, content = tarfile.TarInfo(name), content if isinstance(content, bytes) else str(content).encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def samples(rows):
    for key, (image, label) in enumerate(rows):
        yield from ((f"{key}.png", image), (f"{key}.cls", label))


def table(rows):
    columns = {"image": [{"bytes": image, "path": f"{row}.png"} for row, (image, _) in enumerate(rows)]}
    return datasets.Dataset.from_dict(columns | {"label": [label for _, label in rows]}, FEATURES)


def pack(kind, root=None):
    """Writes data/ into the folder `kind`, with its training images in two shards."""
    root, train, val = root or kind, pictures("train"), pictures("val")
    parts = {"train-00000-of-00002": train[:7], "train-00001-of-00002": train[7:], "validation-00000-of-00001": val}
    if kind == "arrow":
        splits = datasets.DatasetDict(train=table(train), validation=table(val))
        splits.save_to_disk(root, num_shards={"train": 2, "validation": 1})
    elif kind == "parquet":
        for name, rows in parts.items():
            table(rows).to_parquet(f"{root}/data/{name}.parquet", batch_size=3)
    elif kind == "archive":
        Path(root).mkdir()
        with tarfile.open(f"{root}/all.tar", "w") as archive:
            for path in sorted(Path("data").rglob("*"), reverse=True):
                archive.add(path, f"./wrapper/{path}", recursive=False)
    else:
        for name, rows in parts.items():
            write_tar(f"{root}/{name}.{kind}", samples(rows))
        Path(root, "classnames.txt").write_text("\n".join(CLASSES))
    return root
