"""How elaboration came to a step: the loops and block calls around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..diagnostics import Span
from .values import Scope, show

MOST_NOTES = 8


class Via(NamedTuple):
    """A turn of a loop, or with a `block`, a call."""

    values: dict[str, Any]
    block: str | None = None
    span: Span | None = None
    turn: int = 0
    around: Scope | None = None  # the scope outside a loop

    def note(self) -> str:
        values = ", ".join(f"{name} = {show(value, 40)}" for name, value in self.values.items())
        if self.block:
            call = f"{self.block}({values})" if values else self.block
            return f"in {call}, called at {self.span}"
        return f"with {values}" if values else f"in turn {self.turn} of repeat"


class Trail:
    def __init__(self) -> None:
        self._entries: list[Via] = []

    @contextmanager
    def through(self, entry: Via) -> Iterator[None]:
        self._entries.append(entry)
        try:
            yield
        finally:
            self._entries.pop()

    @property
    def is_in_block(self) -> bool:
        return any(entry.block for entry in self._entries)

    @property
    def around_loop(self) -> Scope | None:
        """The scope outside the nearest loop of this block."""
        return self._entries[-1].around if self._entries else None

    def notes(self) -> tuple[str, ...]:
        """For a diagnostic, innermost first."""
        notes = tuple(entry.note() for entry in reversed(self._entries[-MOST_NOTES:]))
        return (*notes, "...") if len(self._entries) > MOST_NOTES else notes
