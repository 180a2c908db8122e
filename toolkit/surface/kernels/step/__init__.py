"""The rest of a training step as Numba kernels. Each has a plain PyTorch version, which explains it."""
