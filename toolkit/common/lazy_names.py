"""A package's public names, imported on first use, so that a command loads only the libraries that it needs."""

import ast
import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any


def lazy_names(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which carry out the imports under its `if TYPE_CHECKING:`.

    Type checkers and editors read those same lines, so there is no second list to keep in step.
    """
    module = sys.modules[package]
    (block,) = (node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.If))
    origins = {
        alias.asname or alias.name: (line.module, alias.name)
        for line in block.body
        if isinstance(line, ast.ImportFrom) and line.module
        for alias in line.names
    }

    def resolve(name: str) -> Any:
        if name in origins:
            source, original_name = origins[name]
            setattr(module, name, value := getattr(importlib.import_module(source), original_name))
            return value
        if name.isidentifier() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}", name=name, obj=module)

    return resolve, lambda: sorted({*vars(module), *origins})
