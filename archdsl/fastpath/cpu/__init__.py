"""Runs a flat graph on the CPU: each stretch of known nodes becomes one program of kernels, forward and backward."""
