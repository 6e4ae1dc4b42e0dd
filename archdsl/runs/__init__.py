"""What can be read from run folders without torch: their settings and their results."""

from .folder import RunFolder, is_run, program_of
from .record import Record

__all__ = ["Record", "RunFolder", "is_run", "program_of"]
