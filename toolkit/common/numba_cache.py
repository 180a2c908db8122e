"""Compiling with Numba, into its disk cache where there is a place for it."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from numba import njit
from numba.core import event


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit(cache=True)`, which would raise on import if neither the package's folder nor the home is writable."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, no_cfunc_wrapper=True, **options)(function)
        except RuntimeError:
            _warn_once()
            return njit(**options)(function)

    return compile_lazily


@functools.cache
def _warn_once() -> None:
    warnings.warn("Numba has no writable cache, so each start compiles the kernels. Set NUMBA_CACHE_DIR.", stacklevel=1)


def helper(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit` for a function that only kernels call. Its wrappers for Python would double the time that it compiles."""
    return njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", **options)


@functools.cache
def announce_compiling() -> None:
    print("Compiling CPU kernels as they are needed: up to a minute in all, and only once.", file=sys.stderr)


class _Notice(event.Listener):
    """Says why the run seems to hang, when a kernel is not found in the cache."""

    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"].py_func.__module__.startswith("toolkit."):
            announce_compiling()

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _Notice())
