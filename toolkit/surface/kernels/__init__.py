"""Fused kernels, each beside a plain PyTorch version that is its reference and fallback."""
