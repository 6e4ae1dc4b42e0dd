"""Triton kernels for dense runs and weighted merges: the GPU's side of the functions in `cpu.backend`."""

from .mixture import dots, mix, spread
from .norms import coefficients, finish, measure, project, project_backward

__all__ = ["coefficients", "dots", "finish", "measure", "mix", "project", "project_backward", "spread"]
