"""What can be known of a network without running it."""

from .lints import lint
from .receptive_field import ReceptiveField
from .report import Report, Row, analyze

__all__ = ["ReceptiveField", "Report", "Row", "analyze", "lint"]
