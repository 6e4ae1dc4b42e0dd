"""Statements over numbered tensors to a `forward`, with names a person would pick."""

from collections import Counter
from itertools import chain, count
from typing import NamedTuple

from ...ir import MAIN
from ...ops.code import HELPERS, RESERVED, is_plain_name
from .printing import INDENT, Text

SIDE_OUTPUT = -1


class Statement(NamedTuple):
    template: str  # an expression with {0}, {1}... for its inputs
    inputs: tuple[int, ...]
    output: int  # or SIDE_OUTPUT, and then the template is the whole statement
    label: str | None = None
    only_in_training: bool = False


def forward_lines(statements: list[Statement], sources: dict[int, str], result: int) -> list[str]:
    """The method's lines, with its signature. `sources` names its arguments."""
    same: dict[int, int] = {}
    kept = []
    for statement in statements:
        inputs = tuple(same.get(tensor, tensor) for tensor in statement.inputs)
        if statement.template == "{0}":
            same[statement.output] = inputs[0]
        elif statement.output != statement.inputs[0]:  # an empty group passes its input on
            kept.append(statement._replace(inputs=inputs))
    sides = [statement for statement in kept if statement.output == SIDE_OUTPUT]
    body, value = _body(kept, dict(sources), same.get(result, result), bool(sides))
    returns = "Tensor"
    if sides:
        body, main = ["outputs = {}", *body], value
        value, returns = f'{{"{MAIN}": {main}, **outputs}}', "dict[str, Tensor]"
        if all(side.only_in_training for side in sides):
            value, returns = f"{value} if self.training else {main}", f"Tensor | {returns}"
    arguments = [Text("self"), *(Text(f"{name}: Tensor") for name in sources.values())]
    head = Text("def forward", arguments).lines(1, after=f" -> {returns}:")
    return head + [INDENT * 2 + line for line in [*body, f"return {value}"]]


def _body(statements: list[Statement], names: dict[int, str], result: int, names_result: bool) -> tuple[list[str], str]:
    """The lines, and the expression of the result."""
    reads = Counter(chain([result], *(statement.inputs for statement in statements)))
    lines: list[str] = []
    for index, statement in enumerate(statements):
        line = statement.template.format(*(names[tensor] for tensor in statement.inputs))
        if statement.output == result and index == len(statements) - 1 and not names_result:
            return lines, line
        reads.subtract(statement.inputs)
        freed = [names.pop(tensor) for tensor in dict.fromkeys(statement.inputs) if not reads[tensor]]
        if reads[statement.output]:
            goes_on = any(later.inputs == (statement.output,) for later in statements[index + 1 : index + 2])
            label = None if reads[statement.output] == 1 and goes_on else statement.label
            names[statement.output] = _name(label, freed, set(names.values()))
            line = f"{names[statement.output]} = {line}"
        if statement.only_in_training and not (index and statements[index - 1].only_in_training):
            lines.append("if self.training:")
        lines.append(INDENT * statement.only_in_training + line)
    return lines, names[result]


def _name(label: str | None, freed: list[str], live: set[str]) -> str:
    """An input's general name if that is free now, else the label, else a new general name."""
    general = [name for name in freed if name.rstrip("0123456789") in ("x", "out")]
    is_usable = label and is_plain_name(label) and label.islower() and len(label) > 1
    own = [label] if label and is_usable and label not in RESERVED and label not in HELPERS else []
    choices = chain(general, own, ["x", "out"], (f"out{number}" for number in count(2)))
    return next(name for name in choices if name not in live)
