"""Triton kernels, each beside a reference that runs on a CPU."""
