"""Caption tables, lists of names and prompt files, as people save them."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.training.errors import InputError
from toolkit.training.reading import parse_json, read_json, read_text

_COLUMNS = {
    "name": ("file_name", "filename", "file", "video", "video_path", "path", "name"),
    "caption": ("caption", "text", "prompt", "description"),
    "label": ("label", "class", "category"),
    "split": ("split",),
}


class Row(NamedTuple):
    place: str
    """The file and the line, for messages."""
    name: str
    caption: str
    label: str
    split: str


def read_table(path: Path) -> list[Row]:
    """A cell that is absent is empty."""
    readers = {".csv": _csv_records, ".tsv": _csv_records, ".jsonl": _line_records, ".json": _json_records}
    if path.suffix.lower() not in readers:
        raise InputError(f"{path} is not a table of captions. Save it as {', '.join(readers)}.")
    rows = [_row(place, record) for place, record in readers[path.suffix.lower()](path)]
    if not any(row.caption or row.label or row.split for row in rows):
        raise InputError(f"{path} holds no caption, label or split. It needs a row for each video, under such names.")
    return rows


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank, stripped."""
    if not (lines := [line.strip() for line in read_text(path).split("\n") if line.strip()]):
        raise InputError(f"{path} is empty. Write one entry on each line.")
    return lines


def read_names(path: Path) -> list[str]:
    if path.suffix.lower() != ".json":
        return read_lines(path)
    names = read_json(path)
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise InputError(f'{path} is not a list of names. Write it as ["a.mp4", "b.mp4"].')
    return names


def _row(place: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise InputError(f'{place} is not a record. Write it as {{"file_name": "a.mp4", "caption": "a dog"}}.')
    cells = {"_".join(key.lower().split()): value for key, value in record.items() if value is not None}
    found = {}
    for field, titles in _COLUMNS.items():
        value = next((cells[title] for title in titles if title in cells), "")
        if isinstance(value, list | dict):
            raise InputError(f"{place}: the {field} is a list or a map. Give each video one text.")
        found[field] = str(value).strip()
    if not found["name"]:
        raise InputError(f"{place} names no video. It needs a file_name, and has: {', '.join(cells)}.")
    return Row(place, **found | {"caption": " ".join(found["caption"].split())})


def _csv_records(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    heading = next((line for line in text.split("\n") if line.strip()), "")
    delimiter = max(",;\t", key=heading.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    titles: list[str] = []
    try:
        for cells in reader:
            place = f"{path}, line {reader.line_num}"
            if not "".join(cells).strip() or cells[0].lower() == "sep=":  # the latter is Excel's hint
                continue
            if not titles:
                titles = [cell.strip().lower() for cell in cells]
                if twice := [title for title in titles if title and titles.count(title) > 1]:
                    raise InputError(f"{place} has the column {twice[0]} twice. Keep one.")
            elif "".join(cells[len(titles) :]).strip():
                raise InputError(
                    f"{place} has more cells than the first line. Put a text with {delimiter!r} in quotes."
                )
            else:
                yield place, dict(zip(titles, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _line_records(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", parse_json(line, path, number)


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """A list of records, or a map from names to captions or to records."""
    content = read_json(path)
    if isinstance(content, dict):
        content = [(v if isinstance(v, dict) else {"caption": v}) | {"file_name": k} for k, v in content.items()]
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"{path}, entry {number}", record
