"""Counting the operations of a step, in this checkout or in a released one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from numba.core.dispatcher import Dispatcher
from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def each_operator(note: Callable[[], None]) -> Iterator[None]:
    """Calls `note` for each PyTorch operator that is not a view, and for each Numba kernel. Compile those first."""

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not operator.is_view:
                note()
            return operator(*args, **(kwargs or {}))

    def noted(kernel: Dispatcher) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            note()
            return kernel(*arguments)

        return call

    with ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("toolkit.")]:
            for name, value in list(vars(module).items()):
                if isinstance(value, Dispatcher) and value.signatures:
                    stack.enter_context(patch.object(module, name, noted(value)))
        with Noting():
            yield
