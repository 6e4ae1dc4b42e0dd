"""Rewrites of the IR that keep its function and its weights, and the kernels that they call."""

from .module import fast_path_of, optimized
from .verify import disagreement

__all__ = ["disagreement", "fast_path_of", "optimized"]
