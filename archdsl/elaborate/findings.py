"""Collecting diagnostics, so that checking can go on past an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..diagnostics import ArchError, Diagnostic
from .budget import LimitError

MAX_DIAGNOSTICS = 50


class Findings:
    """The diagnostics so far: one of each code at each place, however often a loop passes it."""

    def __init__(self) -> None:
        self.found: dict[Any, Diagnostic] = {}

    def add(self, diagnostic: Diagnostic) -> None:
        self.found.setdefault((diagnostic.code, diagnostic.span or diagnostic.message), diagnostic)
        if diagnostic.severity == "error" and len(self.found) >= MAX_DIAGNOSTICS:
            raise LimitError

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Record an error and go on."""
        try:
            yield
        except LimitError:
            raise
        except ArchError as problem:
            for diagnostic in problem.diagnostics:
                self.add(diagnostic)
