"""Statements over numbered tensors to a `forward`, with names a person would pick."""

from collections import Counter
from itertools import chain, count
from typing import NamedTuple

from ...ir import MAIN
from ...ops.code import HELPERS, RESERVED, is_plain_name
from .printing import INDENT, Text


class Statement(NamedTuple):
    template: str  # an expression with {0}, {1}... for its inputs
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # none if it stores a side output, and then the template is the whole statement
    labels: tuple[str | None, ...] = ()
    only_in_training: bool = False


def forward_lines(statements: list[Statement], sources: dict[int, str], results: tuple[int, ...]) -> list[str]:
    """The method's lines, with its signature. `sources` names its arguments."""
    same: dict[int, int] = {}
    kept = []
    for statement in statements:
        inputs = tuple(same.get(tensor, tensor) for tensor in statement.inputs)
        if statement.template == "{0}":
            same[statement.outputs[0]] = inputs[0]
        elif statement.outputs != statement.inputs[:1]:  # an empty group passes its input on
            kept.append(statement._replace(inputs=inputs))
    sides = [statement for statement in kept if not statement.outputs]
    body, value = _body(kept, dict(sources), tuple(same.get(result, result) for result in results), bool(sides))
    returns = "Tensor" if len(results) == 1 else "tuple[Tensor, ...]"
    if sides:
        body, main = ["outputs = {}", *body], value
        value, returns = f'{{"{MAIN}": {main}, **outputs}}', "dict[str, Tensor]"
        if all(side.only_in_training for side in sides):
            value, returns = f"{value} if self.training else {main}", f"Tensor | {returns}"
    arguments = [Text("self"), *(Text(f"{name}: Tensor") for name in sources.values())]
    head = Text("def forward", arguments).lines(1, after=f" -> {returns}:")
    return head + [INDENT * 2 + line for line in [*body, f"return {value}"]]


def _body(
    statements: list[Statement], names: dict[int, str], results: tuple[int, ...], names_result: bool
) -> tuple[list[str], str]:
    """The lines, and the expression of the result."""
    reads = Counter(chain(results, *(statement.inputs for statement in statements)))
    lines: list[str] = []
    for index, statement in enumerate(statements):
        line = statement.template.format(*(names[tensor] for tensor in statement.inputs))
        if statement.outputs == results and index == len(statements) - 1 and not names_result:
            return lines, line
        reads.subtract(statement.inputs)
        freed = [names.pop(tensor) for tensor in dict.fromkeys(statement.inputs) if not reads[tensor]]
        for output, label in zip(statement.outputs, statement.labels, strict=True):
            if reads[output]:
                goes_on = any(later.inputs == (output,) for later in statements[index + 1 : index + 2])
                is_kept = len(statement.outputs) > 1 or (len(results) > 1 and output in results)
                label = None if reads[output] == 1 and goes_on and not is_kept else label
                names[output] = _name(label, [] if is_kept else freed, set(names.values()))
        if any(reads[output] for output in statement.outputs):
            line = f"{', '.join(names.get(output, '_') for output in statement.outputs)} = {line}"
        if statement.only_in_training and not (index and statements[index - 1].only_in_training):
            lines.append("if self.training:")
        lines.append(INDENT * statement.only_in_training + line)
    return lines, ", ".join(names[result] for result in results)


def _name(label: str | None, freed: list[str], live: set[str]) -> str:
    """An input's general name if that is free now, else the label, else a new general name."""
    general = [name for name in freed if name.rstrip("0123456789") in ("x", "out")]
    is_usable = label and is_plain_name(label) and label.islower() and len(label) > 1
    own = [label] if label and is_usable and label not in RESERVED and label not in HELPERS else []
    choices = chain(general, own, ["x", "out"], (f"out{number}" for number in count(2)))
    return next(name for name in choices if name not in live)
