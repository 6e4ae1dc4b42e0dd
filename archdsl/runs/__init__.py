"""What can be read from run folders without torch: their settings and their results."""

from .folder import Record, RunFolder, is_run, program_of

__all__ = ["Record", "RunFolder", "is_run", "program_of"]
