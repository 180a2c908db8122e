"""The recipe's own variables, which is where state hides that no checkpoint holds."""

import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from toolkit.commands.checking.snapshots import Digests, digest
from toolkit.training.run.run import Run

_OPAQUE = ("toolkit.training", "toolkit.common", "accelerate", "builtins", "typing")


def loop_variables() -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The locals and globals of the function that iterates over `run.steps()`. Only its frame can list them."""
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outer = [each for each in stack if not each.f_globals["__name__"].startswith(("toolkit.commands", *_OPAQUE))]
    # A wrapper such as tqdm may lie between the recipe and the run.
    frame = next((each for each in outer if any(isinstance(v, Run) for v in each.f_locals.values())), outer[0])
    return frame.f_locals, frame.f_globals


def variable_digests(local: Mapping[str, Any], module_level: Mapping[str, Any]) -> Digests:
    """Of the variables, and of their items and attributes two levels down."""
    found: Digests = {}

    def visit(value: Any, name: str, depth: int) -> None:
        if isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) > 2**24:  # data, not state
            return
        if (own := digest(value)) is not None:
            found[name] = own
        elif isinstance(value, Mapping | list | tuple):
            found[name] = str(len(value))
            if len(value) <= 64 and depth:
                for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                    visit(item, f"{name}[{key!r}]", depth - 1)
        elif isinstance(value, nn.Module):
            for path, module in value.named_modules(prefix=name):
                for key, item in vars(module).items():
                    if not key.startswith("_") and key != "training" and (own := digest(item)) is not None:
                        found[f"{path}.{key}"] = own
        elif depth and not type(value).__module__.startswith(_OPAQUE):
            for key, item in getattr(value, "__dict__", {}).items() if not isinstance(value, type) else ():
                visit(item, f"{name}.{key}", depth - 1)

    for label, variables in (("the variable", local), ("the global", module_level)):
        for name, value in variables.items():
            if not name.startswith("__") and name != "cfg":
                visit(value, f"{label} {name}", 2)
    return found
