"""python docs/write_settings.py [FOLDER]

Writes the reference, by default into docs/settings, from the recipes' config classes.
"""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter

from toolkit import RecipeConfig
from toolkit.commands.shipped import shipped_recipes
from toolkit.training.config.command_line import describe_settings
from toolkit.training.settings import leaf_fields

HEAD = "| Key | Default | Values | Meaning |\n|---|---|---|---|\n"
LIMITS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}
KINDS = {"string": "text", "boolean": "true or false"}


def in_words(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(in_words, schema["anyOf"]))
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return ", ".join(map(str, choices))
    if "prefixItems" in schema:
        return f"list of {len(schema['prefixItems'])}"
    if "items" in schema:
        return f"list of ({in_words(schema['items'])})"
    limits = ", ".join(f"{sign} {schema[key]:g}" for key, sign in LIMITS.items() if key in schema)
    return f"{schema.get('format') or KINDS.get(schema['type'], schema['type'])} {limits}".strip()


def rows(config: type[RecipeConfig]) -> dict[str, str]:
    fields = {key: (field.annotation, marks) for key, field, marks in leaf_fields(config)}
    found = {}
    for key, default, meaning in describe_settings(config):
        annotation, marks = fields[key]
        constrained: Any = Annotated[annotation, None, *marks]
        values = in_words(TypeAdapter(constrained).json_schema())
        sign = " ††" if "per command" in marks else " †" if "adjustable" in marks else ""
        meaning = meaning.replace("|", "\\|").replace("*", "\\*")
        found[key] = f"| `{key}`{sign} | `{default}` | {values} | {meaning} |\n"
    return found


def pages() -> Iterator[tuple[str, str]]:
    shared, names = {key: row for key, row in rows(RecipeConfig).items() if key.startswith("run.")}, shipped_recipes()
    yield (
        "README.md",
        f"# Settings\n\n{', '.join(f'[{name}]({name}.md)' for name in names)}.\n\n"
        "These pages are written from the config classes by `python docs/write_settings.py`.\n"
        "† may change when a run resumes. †† may too, and is not inherited from the run by later commands.\n\n"
        f"## In every recipe\n\n{HEAD}{''.join(shared.values())}",
    )
    for name in names:
        own = rows(importlib.import_module(f"toolkit.recipes.{name}").Config)
        table = "".join(row for key, row in own.items() if row != shared.get(key))
        intro = "The [`run` keys and the marks](README.md) are the same in every recipe."
        yield f"{name}.md", f"# Settings of `{name}.py`\n\n{intro}\n\n{HEAD}{table}"


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("settings")
    folder.mkdir(exist_ok=True)
    for file, text in pages():
        (folder / file).write_text(text, encoding="utf-8")
