"""The Numba kernels and their building blocks. Nothing imports this package except to compile."""
