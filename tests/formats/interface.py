"""What programs are written against, one fact on each line. A later release may add lines and must keep all."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import toolkit
from tests.tiny import RECIPES
from toolkit.training.settings import flatten, leaf_fields


def arguments(name, function):
    """An argument's position counts unless it must be named, and so does its having a default."""
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name}({each.name})" if each.kind is each.KEYWORD_ONLY else f"{name}({index}: {each.name})"
        if each.default is not each.empty:
            yield f"{name}({each.name}) is optional"


def describe(name, value):
    yield name
    if not str(getattr(value, "__module__", "")).startswith(("toolkit", "recipes")):
        return
    if inspect.isfunction(value):
        yield from arguments(name, value)
    elif inspect.isclass(value) and issubclass(value, toolkit.Settings):
        yield from (f"{name}({key})" for key in value.model_fields)
    elif inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith(("toolkit", "recipes"))]
        if dataclasses.is_dataclass(value) or any({"__init__", "_fields"} & set(vars(base)) for base in own):
            yield from arguments(name, value)
        for key in {key for base in own for key in vars(base) if not key.startswith("_")}:
            yield from describe(f"{name}.{key}", inspect.getattr_static(value, key))


def interface():
    lines = set()
    packages = [each.name for each in pkgutil.iter_modules(toolkit.__path__, "toolkit.") if each.ispkg]
    for module in map(importlib.import_module, ["toolkit", *packages]):
        for name in getattr(module, "__all__", ()):
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    shared = flatten({"run": toolkit.RunSettings().model_dump(mode="json")})
    for name in RECIPES:
        recipe = importlib.import_module(f"recipes.{name}")
        for verb in re.search(r"main\((train.*)\)", inspect.getsource(recipe))[1].split(", "):
            lines.add(f"{name}.py {verb}")
        lines.update(describe(f"{name}.py build_model", recipe.build_model) if hasattr(recipe, "build_model") else ())
        defaults = flatten(recipe.Config().model_dump(mode="json"))
        for key, _, _ in leaf_fields(recipe.Config):
            usual = key in shared and defaults[key] == shared[key]
            lines.add(f"{'every recipe' if usual else f'{name}.py'} {key}={defaults[key]!r}")
    return lines
