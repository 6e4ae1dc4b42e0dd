"""Numba kernels for the CPU, in float32 and channels-last order, with the autograd functions around them."""
