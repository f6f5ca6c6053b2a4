"""Numba kernels for the CPU platform, each beside a PyTorch reference.

A kernel has two halves. A Python function takes tensors, and passes their addresses and sizes to
`threads.launch`. A compiled `worker` reads those integers back, in the same order, and does the arithmetic.

Numba's cache follows only the file that defines a worker. After changing a module that workers import, such
as `simd.py`, run `make install`, which deletes the cache's `*.nbi` and `*.nbc` files and compiles again.
"""
