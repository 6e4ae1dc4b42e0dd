"""Syntax tree to IR: imports, expressions, loops and shapes."""

from .program import Expression, Program, elaborate
from .sources import Sources, bundled_specs

__all__ = ["Expression", "Program", "Sources", "bundled_specs", "elaborate"]
