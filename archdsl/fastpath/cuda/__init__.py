"""Runs a flat graph on a GPU: cuDNN convolves, and Triton kernels do dense runs and weighted merges."""
