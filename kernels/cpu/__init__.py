"""Numba kernels for the CPU platform, each beside a PyTorch reference."""
