"""Indexing a Parquet or Arrow file, by where each image's bytes lie in an uncompressed Arrow file."""

import glob
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.common.errors import InputError, import_extra
from toolkit.pretraining.data.shards.index import (
    Columns,
    ShardIndex,
    damaged,
    label_candidates,
    no_images,
    several_images,
)


def index_table(shard: Path, columns: Columns, folder: Path) -> ShardIndex:
    """Parquet has no random access, so `datasets` first converts its images into Arrow files in `folder`."""
    pa = import_extra("pyarrow", "streams")
    try:
        return _index(pa, shard, columns, folder)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise damaged(shard, str(error).rstrip(". ")) from None


def _index(pa: Any, shard: Path, columns: Columns, folder: Path) -> ShardIndex:
    if is_parquet := shard.suffix.lower() == ".parquet":
        parquet = import_extra("pyarrow.parquet", "streams").ParquetFile(shard)
        schema = parquet.schema_arrow
    else:
        table = _mapped(pa, shard)[0]
        schema = table.schema
    features = _features(shard, schema)
    image = _image_column(pa, shard, schema, features, columns.image)
    candidates = _label_columns(pa, shard, schema, features, columns.label)
    label = candidates[0] if len(candidates) == 1 else None
    if is_parquet:
        table = parquet.read([label] if label else [])
    values = table[label].to_pylist() if label else [None] * table.num_rows

    files = (_converted(shard, image, folder) if values else []) if is_parquet else [shard]
    paths: list[str | None] = []
    places = [np.zeros((0, 3), np.int64)]
    for number, file in enumerate(files):
        table, whole = _mapped(pa, file)
        for chunk in table[image].chunks:
            parts = {"bytes": chunk}
            if pa.types.is_struct(chunk.type):
                parts = dict(zip((each.name for each in chunk.type), chunk.flatten(), strict=True))
            paths += parts["path"].to_pylist() if "path" in parts else [None] * len(chunk)
            places.append(_places(pa, shard, parts["bytes"], whole, number))
    if values and not any(part[:, 2].any() for part in places):
        raise InputError(
            f"{shard} holds no bytes in its column {image}, only paths such as {paths[0]}. "
            "Name the folder of those images, or write the data set with save_to_disk, which embeds them."
        )
    return ShardIndex(
        [f"{row}:{Path(path).name}" if path else str(row) for row, path in enumerate(paths)],
        np.concatenate(places),
        [int(value) if isinstance(value, bool) else value for value in values],
        copies=[str(file.relative_to(folder)) for file in files if file != shard],
        label_columns=candidates,
        other_columns=[name for name in schema.names if name not in (image, *candidates)],
        class_names=list(map(str, features.get(label or "", {}).get("names", []))),
    )


def _mapped(pa: Any, path: Path) -> tuple[Any, Any]:
    """The table, whose buffers point into the second result: the whole file, memory-mapped."""
    with pa.memory_map(str(path)) as file:
        whole = file.read_buffer()
    opener = pa.ipc.open_file if whole[:6].to_pybytes() == b"ARROW1" else pa.ipc.open_stream
    return opener(whole).read_all(), whole


def _features(shard: Path, schema: Any) -> dict[str, dict[str, Any]]:
    """What `datasets` wrote about each column, such as {"_type": "ClassLabel", "names": [...]}."""
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (ValueError, AttributeError):
        raise damaged(shard, "its huggingface metadata cannot be read") from None


def _image_column(pa: Any, shard: Path, schema: Any, features: dict[str, Any], chosen: str | None) -> str:
    def holds_bytes(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return any(part.name == "bytes" and holds_bytes(part.type) for part in kind)
        return kind in (pa.binary(), pa.large_binary())

    kinds = {each.name: features.get(each.name, {}).get("_type", "Value") for each in schema if holds_bytes(each.type)}
    if chosen:
        found = [chosen] if chosen in kinds else []
    else:
        found = [name for name in kinds if kinds[name] == "Image"] or [name for name in kinds if kinds[name] == "Value"]
    if len(found) != 1:
        raise several_images(shard, found) if found else no_images(shard, chosen, schema.names)
    return found[0]


def _label_columns(pa: Any, shard: Path, schema: Any, features: dict[str, Any], chosen: str | None) -> list[str]:
    def could_be_a_class(kind: Any) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return pa.types.is_integer(kind) or kind in (pa.string(), pa.large_string(), pa.bool_(), pa.null())

    usable = [each.name for each in schema if could_be_a_class(each.type)]
    if chosen in schema.names and chosen not in usable:
        raise InputError(
            f"The column {chosen} of {shard} holds {schema.field(chosen).type}, but a class is one integer or string. "
            "Correct data.label_column."
        )
    declared = [name for name in usable if features.get(name, {}).get("_type") == "ClassLabel"]
    return declared if declared and not chosen else label_candidates(usable, chosen)


def _converted(shard: Path, column: str, folder: Path) -> list[Path]:
    datasets = import_extra("datasets", "streams")
    try:
        with _without_progress_bars(datasets):
            converted = datasets.Dataset.from_parquet(glob.escape(str(shard)), cache_dir=str(folder), columns=[column])
    except datasets.exceptions.DatasetGenerationError as error:
        cause = error.__cause__
        raise cause if isinstance(cause, OSError) else damaged(shard, cause) from None
    return [folder / Path(file["filename"]).resolve().relative_to(folder.resolve()) for file in converted.cache_files]


@contextmanager
def _without_progress_bars(datasets: Any) -> Iterator[None]:
    """It would leave one for each shard."""
    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()


def _places(pa: Any, shard: Path, values: Any, whole: Any, file_number: int) -> np.ndarray:
    """Arrow lays a binary array out as validity bits, N + 1 offsets, and the values end to end."""
    places = np.zeros((len(values), 3), np.int64)
    _, offsets, content = values.buffers()
    places[:, 0] = file_number
    if len(values) and content is not None and content.size:
        if not 0 <= (start := content.address - whole.address) < whole.size:
            raise InputError(f"{shard} is a compressed Arrow file. Write it without compression, or as Parquet.")
        width = np.int64 if values.type == pa.large_binary() else np.int32
        bounds = np.frombuffer(offsets, width, values.offset + len(values) + 1)[values.offset :].astype(np.int64)
        places[:, 1], places[:, 2] = start + bounds[:-1], np.diff(bounds) * np.asarray(values.is_valid())
    return places
