"""Triton kernels for dense runs and weighted merges."""

from .mixture import dots, mix, spread
from .norms import Norm, Stages, coefficients, finish, measure, project, project_backward

__all__ = [
    "Norm",
    "Stages",
    "coefficients",
    "dots",
    "finish",
    "measure",
    "mix",
    "project",
    "project_backward",
    "spread",
]
