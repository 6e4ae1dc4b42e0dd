"""Every op, one class each. Defining a subclass of `Op` with a name registers it in `OPS`."""

from . import (
    activations,
    attention,
    convolution,
    merges,
    noise,
    normalization,
    pooling,
    products,
    resampling,
    reshaping,
    tensors,
    windows,
)
from .base import OPS, AxisMap, MergeOp, Op, Window, load_plugins, op_of
from .code import Call, Setting, helper, width

__all__ = [
    "OPS",
    "AxisMap",
    "Call",
    "MergeOp",
    "Op",
    "Setting",
    "Window",
    "activations",
    "attention",
    "convolution",
    "helper",
    "load_plugins",
    "merges",
    "noise",
    "normalization",
    "op_of",
    "pooling",
    "products",
    "resampling",
    "reshaping",
    "tensors",
    "width",
    "windows",
]
