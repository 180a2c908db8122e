"""Numba's disk cache, where there is a place for it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from numba import njit


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit(cache=True)`, which would raise on import if neither the package's folder nor the home is writable."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:
            _warn_once()
            return njit(**options)(function)

    return compile_lazily


@functools.cache
def _warn_once() -> None:
    warnings.warn("Numba has no writable cache, so each start compiles the kernels. Set NUMBA_CACHE_DIR.", stacklevel=1)
