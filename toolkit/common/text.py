"""Reading text as editors save it, within limits that no real file reaches."""

import json
from pathlib import Path
from typing import Any

import yaml

from toolkit.common.errors import InputError

MAX_TEXT_BYTES = 2**31
MAX_SETTINGS_BYTES = 2**20
MAX_LEVELS = 32
MAX_YAML_VALUES = 100_000


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark, and unify the line ends."""
    raw = bytearray()
    try:
        too_large = path.stat().st_size > max_bytes
        with path.open("rb") as file:
            while not too_large and (part := file.read(2**20)):  # a pipe or a device gives no size beforehand
                raw += part
                too_large = len(raw) > max_bytes
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if too_large:
        raise InputError(f"{path} is over the limit of {max_bytes // 2**20:,} MiB for such a file. Check the path.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise InputError(f"{path} gives {key} twice, differently. Keep one.")
        return found

    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}, is not valid JSON: {error.msg}. "
            "JSON has double quotes, no comments and no comma after a last item."
        ) from None
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError:
        raise InputError(f"{path} holds a number of thousands of digits. Check the file.") from None
    level = [content]
    for _ in range(MAX_LEVELS):
        members = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [member for each in members for member in each if isinstance(member, dict | list)]):
            return content
    raise _too_deep(path)


def check_yaml_size(text: str, source: Path | str) -> None:
    """Counts values as they would be with every alias written out, from the parser's events alone."""
    sizes: dict[str | None, int] = {}  # of each anchor's value
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_YAML_VALUES  # an alias inside its own value has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else isinstance(event, yaml.NodeEvent)
        if len(opened) > MAX_LEVELS:
            raise _too_deep(source)
        if count > MAX_YAML_VALUES:
            raise InputError(
                f"{source} is over the limit of {MAX_YAML_VALUES:,} values, with its aliases written out. Shorten it."
            )


def _too_deep(source: Path | str) -> InputError:
    return InputError(f"{source} is nested beyond the limit of {MAX_LEVELS} levels. Check the file.")
