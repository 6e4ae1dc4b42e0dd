"""Statements over numbered tensors to a `forward`, with names a person would pick."""

import re
from ast import literal_eval
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, count, groupby, pairwise
from typing import NamedTuple

from ...ir import MAIN
from ...ops.code import HELPERS, RESERVED, fresh_name, is_plain_name
from ...support.folding import aligned
from .printing import INDENT, Text
from .statements import Statement, tidied

INHERITED = ["return super().forward(x)"]
SHORTEST_LOOP = 4
# A number, unless it is in a string or a comment, or picks a member or an axis.
NUMBER = re.compile(
    r"""#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|self(?:\[\d+\]|\.\w+)+|shape\[[^]]*\]|for .*:|[^\W\d]\w*"""
    r"|((?:(?<==)-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
)


class Forward(NamedTuple):
    statements: list[Statement]
    sources: dict[int, str]  # the method's arguments
    results: tuple[int, ...]

    def inheriting(self, members: int) -> "Forward":
        """If it calls all its members one after another, `nn.Sequential` can do that."""
        start = next((index for index, statement in enumerate(self.statements) if statement.member == 0), 0)
        calls = self.statements[start : start + members]
        reads = Counter(chain(self.results, *(statement.inputs for statement in self.statements)))
        if [call.member for call in calls] != list(range(members)) or any(
            call.outputs != following.inputs or reads[call.outputs[0]] != 1 for call, following in pairwise(calls)
        ):
            return self
        whole = Statement("super().forward({0})", calls[0].inputs, calls[-1].outputs, calls[-1].labels)
        return self._replace(statements=[*self.statements[:start], whole, *self.statements[start + members :]])

    def signature(self) -> list[str]:
        returns = "Tensor" if len(self.results) == 1 else "tuple[Tensor, ...]"
        if sides := [statement for statement in self.statements if not statement.outputs]:
            is_optional = all(side.only_in_training for side in sides)
            returns = "Tensor | dict[str, Tensor]" if is_optional else "dict[str, Tensor]"
        arguments = [Text("self"), *(Text(f"{name}: Tensor") for name in self.sources.values())]
        return Text("def forward", arguments).lines(1, after=f" -> {returns}:")

    def body(self, keeps_inputs: bool = False) -> list[str]:
        """An entry may have several lines. With `keeps_inputs`, no argument is overwritten and the result is named."""
        kept, results = tidied(self.statements, self.results)
        sides = [statement for statement in kept if not statement.outputs]
        reads = Counter(chain(results, self.sources if keeps_inputs else (), *(each.inputs for each in kept)))
        lines, value = _named(kept, dict(self.sources), reads, results, bool(sides) or keeps_inputs)
        if sides:
            lines, main = ["outputs = {}", *lines], value
            value = f'{{"{MAIN}": {main}, **outputs}}'
            if all(side.only_in_training for side in sides):
                value = f"{value} if self.training else {main}"
        return [*_looped(lines, fresh_name("i", {*self.sources.values()})), f"return {value}"]


def _named(
    statements: list[Statement],
    names: dict[int, str],
    reads: Counter[int],
    results: tuple[int, ...],
    names_result: bool,
) -> tuple[list[str], str]:
    """The lines, and the expression of the result."""
    lines: list[str] = []
    for index, statement in enumerate(statements):
        line = statement.template.format(*(names[tensor] for tensor in statement.inputs))
        comment = f"  # {statement.comment}" if statement.comment else ""
        if statement.outputs == results and index == len(statements) - 1 and not names_result:
            return lines, line + comment
        reads.subtract(statement.inputs)
        freed = [names.pop(tensor) for tensor in dict.fromkeys(statement.inputs) if not reads[tensor]]
        for output, label in zip(statement.outputs, statement.labels, strict=True):
            if reads[output]:
                goes_on = reads[output] == 1 and any(
                    output in later.inputs for later in statements[index + 1 : index + 2]
                )
                is_one_of_many = output in results if len(results) > 1 else len(statement.outputs) > 1
                is_plain = not is_one_of_many and (goes_on or (output,) == results)
                names[output] = _name(None if is_plain else label, freed, set(names.values()), is_one_of_many)
        if any(reads[output] for output in statement.outputs):
            line = f"{', '.join(names.get(output, '_') for output in statement.outputs)} = {line}"
        if statement.only_in_training and not (index and statements[index - 1].only_in_training):
            lines.append("if self.training:")
        lines.append(INDENT + line + comment if statement.only_in_training else line + comment)
    return lines, ", ".join(names[result] for result in results)


def _name(label: str | None, freed: list[str], live: set[str], prefers_label: bool) -> str:
    """An input's general name if that is free now, else the label, else a new general name."""
    general = [name for name in freed if name.rstrip("0123456789") in ("x", "out")]
    is_usable = label and is_plain_name(label) and label.islower() and len(label) > 1
    own = [label] if label and is_usable and label not in RESERVED and label not in HELPERS else []
    choices = chain(own if prefers_label else (), general, own, ["x", "out"], (f"out{number}" for number in count(2)))
    return next(name for name in choices if name not in live)


def _looped(lines: list[str], counter: str) -> Iterator[str]:
    """With one loop for each run of calls of neighbouring members."""

    def call(numbered: tuple[int, str]) -> tuple[str, int] | None:
        found = re.fullmatch(r"(\w+) = self\[(\d+)\]\(\1\)(  #.*)?", numbered[1])
        return (found[1], int(found[2]) - numbered[0]) if found else None

    for key, numbered in groupby(enumerate(lines), call):
        run = list(numbered)
        if key and len(run) >= SHORTEST_LOOP:
            name, first = key[0], run[0][0] + key[1]
            bounds = f"{first}, {first + len(run)}" if first else len(run)
            yield f"for {counter} in range({bounds}):\n{INDENT}{name} = self[{counter}]({name})"
        else:
            yield from (line for _, line in run)


class Number(NamedTuple):
    """A number in a line, which differs between the uses of a class."""

    keyword: str
    column: dict[int, float]


class Section(NamedTuple):
    rows: frozenset[int]  # the uses that run these lines
    lines: list[list[str | Number]]

    def has(self, text: str) -> bool:
        return any(text in piece for line in self.lines for piece in line if isinstance(piece, str))


def _pieces(line: str) -> list[str]:
    """Text and numbers in turn."""
    numbers = [found.span(1) for found in NUMBER.finditer(line) if found[1]]
    return [line[start:end] for start, end in pairwise([0, *chain.from_iterable(numbers), len(line)])]


def outline(body: list[str]) -> tuple[tuple[str, ...], ...]:
    """The lines without their numbers."""
    return tuple(tuple(_pieces(line)[::2]) for line in body)


def _shared(lines: dict[int, str]) -> list[str | Number]:
    if len(set(lines.values())) == 1:
        return [*set(lines.values())]
    shared: list[str | Number] = []
    for texts in zip(*map(_pieces, lines.values()), strict=True):
        if len(set(texts)) == 1:
            shared.append(texts[0])
        else:
            keyword = re.search(r"(\w+)=$", str(shared[-1]))
            shared.append(
                Number(keyword[1] if keyword else "value", dict(zip(lines, map(literal_eval, texts), strict=True)))
            )
    return shared


def merged(forwards: Sequence[Forward]) -> list[Section]:
    """One body for all uses of a class, in which each runs exactly its own lines."""

    def sections(keeps_inputs: bool) -> list[Section]:
        bodies = {row: forward.body(keeps_inputs) for row, forward in enumerate(forwards)}
        runs = groupby(aligned({row: outline(body) for row, body in bodies.items()}), frozenset)
        return [Section(rows, [_shared({row: bodies[row][at[row]] for row in at}) for at in run]) for rows, run in runs]

    plain = sections(False)
    if len(plain) == 1:
        return plain
    return min(plain, sections(True), key=lambda body: optional_lines(body, len(forwards)))


def optional_lines(sections: list[Section], uses: int) -> int:
    return sum(len(section.lines) + 1 for section in sections if len(section.rows) < uses)
