"""The pieces from which an op describes its PyTorch module."""

from dataclasses import dataclass
from typing import Any

REQUIRED: Any = object()

# Source that a generated file includes when it uses the name.
HELPERS: dict[str, str] = {}


@dataclass(eq=False, slots=True)
class Setting:
    """An argument of a constructor. One with a default is written by keyword, and only when it differs."""

    name: str
    value: Any
    default: Any = REQUIRED
    is_width: bool = False


class Call:
    def __init__(self, head: str, *parts: "Call | Setting") -> None:
        self.head = head
        self.parts = parts

    def key(self) -> tuple[Any, ...]:
        """Equal for calls that build the same module."""
        return (self.head, *(part.key() if isinstance(part, Call) else part.value for part in self.parts))


def width(name: str, value: int) -> Setting:
    return Setting(name, value, is_width=True)


def per_axis(name: str, values: tuple[int, ...], default: Any = REQUIRED) -> Setting:
    """A setting that PyTorch takes as one number when all axes agree."""
    return Setting(name, collapse(values), default)


def collapse(values: tuple[int, ...]) -> int | tuple[int, ...]:
    return values[0] if len(set(values)) == 1 else values


def helper(source: str) -> str:
    """Register a class or function for generated files, and return its name."""
    name = source.split()[1].partition("(")[0]
    HELPERS[name] = source.strip()
    return name
