"""Every op, one class each. Importing a module registers its ops in `OPS`."""

from . import activations, convolution, merges, normalization, pooling, reshaping
from .base import OPS, MergeOp, Op, Window, op_of

__all__ = [
    "OPS",
    "MergeOp",
    "Op",
    "Window",
    "activations",
    "convolution",
    "merges",
    "normalization",
    "op_of",
    "pooling",
    "reshaping",
]
