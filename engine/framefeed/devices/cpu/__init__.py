"""The CPU executor and its Numba kernels."""
