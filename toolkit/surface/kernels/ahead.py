"""Compiling a step's large kernels in other processes, while a first run prepares its scene.

Numba compiles one function at a time in a process, and only once it is called. So the arguments' types are listed here.
A wrong row costs time and changes no result: that kernel is then compiled at its first call.
"""

import atexit
import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

# By module, the slowest first. f4:2 is a contiguous float32 array of two dimensions.
KERNELS = {
    "step.heads": {
        "_forward": "f4:2 " * 7 + "f4:1 f8 f8 b1 f4:2 f4:2",
        "_backward": "f4:2 " * 7 + "f4:1 f8 f8 b1 " + "f4:2 " * 7 + "f4:3 f4:2",
    },
    "step.sdf": {
        "_forward": "f4:2 f4:3 f4:2 f4:2 f4:2 f4:2 f4:2 f4:1 f4:1 f4:2",
        "_backward": "f4:2 f4:3 f4:2 f4:2 f4:2 f4:2 f4:1 f4:2 f4:2 f4:3 f4:3 f4:2",
    },
    "step.sampling": {"_place_queries": "f4:3 f4:2 f4 i8 f4 f4:2", "_place_samples": "f4:2 f4:2 f4:2 f4:2 f4 f4"},
    "step.lattice": {"_look_up": "u2:1 i4:1 f4:2 i8 f4:2 f4:1 f4:2"},
    "step.adam": {"_update": "f4:1 " * 5},
    "grid.cpu": {"_each_level": "f4:2 f4:1 f4:1 i8 f4:1 i8:1 i8:1 b1 i8:1 i8 b1"},
}
_compilers: dict[str, subprocess.Popen[bytes]] = {}


def compile_ahead(device: torch.device) -> None:
    """Start compiling the CPU kernels that Numba's cache lacks, on all cores. Call it before the scene is loaded."""
    if device.type != "cpu" or os.environ.get("LOCAL_RANK", "0") != "0" or torch.get_num_threads() == 1 or _compilers:
        return
    from toolkit.common.numba_cache import announce_compiling

    missing = [module for module in KERNELS if not all(_is_stored(kernel) for kernel, _ in signatures(module))]
    count, paths = min(torch.get_num_threads(), len(missing)), {"PYTHONPATH": os.pathsep.join(sys.path)}
    for share in (missing[first::count] for first in range(count)):
        announce_compiling()
        command, quiet = [sys.executable, "-P", "-m", __name__, *share], subprocess.DEVNULL
        compiler = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, env=os.environ | paths)
        atexit.register(compiler.kill)
        _compilers.update(dict.fromkeys(share, compiler))


@functools.cache
def load_kernels(module: str) -> ModuleType:
    """Numba is slow to import, so a module is loaded with its first kernel that runs, and once it is compiled."""
    if compiler := _compilers.get(module):
        compiler.wait()
    return importlib.import_module(f"{__package__}.{module}")


def signatures(module: str) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each of a module's large kernels, with the types of its arguments."""
    from numba import types

    for name, words in KERNELS[module].items():
        parts = (word.partition(":") for word in words.split())
        kinds = [types.Array(getattr(types, a), int(axes), "C") if axes else getattr(types, a) for a, _, axes in parts]
        kernel = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        yield kernel, (types.int64, types.BaseTuple.from_types(kinds))


def _is_stored(kernel: Any) -> bool:
    """Also true if there is no cache to fill."""
    if kernel.signatures or kernel.stats.cache_path is None:
        return True
    source = Path(kernel.py_func.__code__.co_filename)
    indices = Path(kernel.stats.cache_path).glob(f"{source.stem}.{kernel.__name__}-*.nbi")
    return any(index.stat().st_mtime >= source.stat().st_mtime for index in indices)


if __name__ == "__main__":
    from toolkit.common.numba_threads import match_torch_threads

    match_torch_threads()  # which loads the pool that the kernels are linked with
    for each in sys.argv[1:]:
        for function, signature in signatures(each):
            function.compile(signature)
