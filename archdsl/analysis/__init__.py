"""What can be known of a network without running it."""

from .advice import advise
from .receptive_field import ReceptiveField
from .report import Report, Row

__all__ = ["ReceptiveField", "Report", "Row", "advise"]
