"""The one exception for input that the user can correct."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A bad setting or file. The message names it, the cause and the way out."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or nothing. Dotted keys also match by their last part."""
    choices = list(choices)
    leaf = word.rpartition(".")[2]
    same_leaf = [choice for choice in choices if choice.rpartition(".")[2] == leaf]
    matches = (
        difflib.get_close_matches(word, choices, n=1, cutoff=0.8)
        or same_leaf[:3]
        or difflib.get_close_matches(word, choices, n=1)
    )
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def printable(text: str) -> str:
    """A file's name need not be valid Unicode, which fonts and streams refuse. Its stray bytes become escapes."""
    return text.encode(errors="backslashreplace").decode()


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. Run: pip install 'plainloop[{extra}]'"
        ) from None
