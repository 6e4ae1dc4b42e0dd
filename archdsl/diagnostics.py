"""Source positions, messages and the one exception that carries them."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal, NamedTuple

MOST_CHOICES = 2000  # a suggestion looks at no more
MOST_LISTED = 30


class Source(NamedTuple):
    name: str
    text: str

    def __repr__(self) -> str:
        return f"Source({self.name!r})"


class Span(NamedTuple):
    """A run of characters in a source, as offsets."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def source_line(self) -> str:
        end = self.source.text.find("\n", self.start)
        return self.source.text[self.start - self.column + 1 : None if end < 0 else end]

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> list[str]:
        """The span's first line, with carets under the span."""
        from rich.cells import cell_len  # Chinese characters are two columns wide

        line = self.source_line.replace("\t", " ")
        skipped = max(0, self.column - 100)
        line, indent = line[skipped : skipped + 160], self.column - 1 - skipped
        carets = "^" * max(1, cell_len(line[indent : indent + self.end - self.start]))
        margin = " " * len(str(self.line))
        return [f"{margin}--> {self}", f"{self.line} | {line}", f"{margin} | {' ' * cell_len(line[:indent])}{carets}"]


class Diagnostic(NamedTuple):
    code: str
    message: str
    span: Span | None = None
    hint: str | None = None
    severity: Literal["error", "warning", "advice"] = "error"
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.severity}[{self.code}]: {self.message}"]
        lines += self.span.excerpt() if self.span else []
        lines += [f"  {note}" for note in self.notes]
        lines += [f"  hint: {self.hint}"] if self.hint else []
        return "\n".join(lines)

    def to_json(self, file: str) -> dict[str, object]:
        """The form that `check --json` prints. A message with no position points at the start of `file`."""
        return {
            "file": self.span.source.name if self.span else file,
            "line": self.span.line if self.span else 1,
            "column": self.span.column if self.span else 1,
            "severity": self.severity,
            "code": self.code,
            "message": f"{self.message}; {self.hint}" if self.hint else self.message,
        }


class ArchError(Exception):
    """A mistake in the user's input. `diagnostics` holds every one that was found."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))

    def at(self, span: Span) -> "ArchError":
        """The same error, with `span` wherever it has no position yet."""
        return type(self)(*(found._replace(span=found.span or span) for found in self.diagnostics))


def error(code: str, message: str, span: Span | None = None, hint: str | None = None) -> ArchError:
    return ArchError(Diagnostic(code, message, span, hint))


def first_line(problem: BaseException) -> str:
    """Of another library's error, for a message of ours."""
    return (str(problem).strip().splitlines() or [type(problem).__name__])[0]


def either(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else "".join(words)


def closest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is a slip for, if any."""
    from difflib import SequenceMatcher

    typed = word.lower()[:100]

    def likeness(option: str) -> tuple[bool, float]:
        # Swapped letters are the commonest slip, and a plain ratio undervalues them.
        return sorted(typed) == sorted(option.lower()), SequenceMatcher(None, typed, option.lower()[:100]).ratio()

    best = max(islice(choices, MOST_CHOICES), key=likeness, default=None)
    return best if best is not None and likeness(best) >= (False, 0.65) else None


def suggest(word: str, choices: Iterable[str]) -> str | None:
    """A hint that names the closest choice, or all of them when none is close and they are few."""
    options = list(dict.fromkeys(choices))
    if best := closest(word, options):
        return f"did you mean {best!r}?"
    return f"choose from {', '.join(map(repr, options))}" if 0 < len(options) <= MOST_LISTED else None
