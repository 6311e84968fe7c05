"""Compiles kernels with Numba, and provides the machine operations that they are written in."""
