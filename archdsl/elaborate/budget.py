"""The limits that make reading any spec end soon."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isfinite
from typing import Any

from ..diagnostics import ArchError, Diagnostic

MAX_WORK = 1_000_000
MAX_DEPTH = 60
MAX_INTEGER = 2**63
MAX_VALUES = 10**15  # in one tensor. PyTorch counts a batch's bytes in 63 bits.
STEP_COST = 8  # a step takes about as long as this many expression nodes


class LimitError(ArchError):
    """Ends elaboration at once, where other errors let it go on."""


def over_limit(message: str) -> LimitError:
    return LimitError(Diagnostic("limit", message))


class Budget:
    def __init__(self) -> None:
        self.work = 0
        self.depth = 0

    def spend(self, work: int = 1) -> None:
        self.work += work
        if self.work > MAX_WORK:
            raise over_limit(f"this spec needs more than the limit of {MAX_WORK:,} units of work")

    def admit(self, value: Any) -> Any:
        """Pay for a new value by its whole size, so that no later use of it can take long."""
        self.spend()
        if type(value) is str:
            self.spend(len(value) // 8)
        elif type(value) in (tuple, dict):
            with self.nested():
                for item in value.values() if type(value) is dict else value:
                    self.admit(item)
        elif (isinstance(value, int) and abs(value) > MAX_INTEGER) or (
            isinstance(value, float) and not isfinite(value)
        ):
            raise over_limit("this number is too large")
        return value

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self.depth >= MAX_DEPTH:
            raise over_limit(f"calls, groups or lists nest more than {MAX_DEPTH} deep; does something call itself?")
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
