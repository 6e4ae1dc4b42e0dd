"""How each known node is lowered. A rule has the signature of PyTorch's function, with a `Trace` in front."""

from . import arithmetic, norms, products, views, windows  # noqa: F401 (each fills the table)
from .table import RULES, Rule

__all__ = ["RULES", "Rule"]
