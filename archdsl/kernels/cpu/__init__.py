"""Kernels for the CPU: Python functions that LLVM compiles for this machine's vectors."""
