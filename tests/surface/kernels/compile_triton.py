"""Compiles the Triton kernels to machine code, which needs no GPU, and prints each one's target."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from toolkit.surface.kernels.grid import gpu as grid_triton
from toolkit.surface.kernels.grid.layout import make_layout


class Compiler:
    """Stands in for a kernel, so that the signature is that of the real launch."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, programs):
        return self.compile

    def compile(self, *arguments, **keywords):
        constants = {name: keywords.pop(name) for name in self.kernel.arg_names[len(arguments) :]}
        types = [*map(mangle_type, arguments), *["constexpr"] * len(constants)]
        source = ASTSource(self.kernel, dict(zip(self.kernel.arg_names, types, strict=True)), constants)
        for capability in (80, 90):
            code = triton.compile(source, GPUTarget("cuda", capability, 32), keywords).asm
            assert code["cubin"] and "fma." not in code["ptx"] and ".f64" not in code["ptx"]
            print(re.search(r"\.target (\w+)", code["ptx"])[1])


if __name__ == "__main__":
    grid_triton.gather_kernel = Compiler(grid_triton.gather_kernel)
    grid_triton.scatter_kernel = Compiler(grid_triton.scatter_kernel)
    for jacobian in (False, True):
        layout, points = make_layout(2, 4, 8, 8, jacobian), torch.zeros(5, 3)
        table, channels = torch.zeros(int(layout.offsets[-1]), 2), torch.zeros(4 if jacobian else 1, 4, 5)
        grid_triton.gather(points, table, layout, 2, channels)
        for deterministic in (False, True):
            torch.use_deterministic_algorithms(deterministic)
            grid_triton.scatter(points, channels, layout, 2, table)
