"""Statements over numbered tensors to the body of a `forward`, with names a person would pick."""

from collections import Counter
from itertools import chain, count
from typing import NamedTuple

from ...ops.code import HELPERS
from .printing import is_plain_name

RESERVED = frozenset({"self", "torch", "nn", "F", "Tensor", "x", "range", "super", "int", "float", "tuple", "bool"})


class Statement(NamedTuple):
    template: str  # an expression with {0}, {1}... for its inputs
    inputs: tuple[int, ...]
    output: int
    label: str | None = None


def forward_lines(statements: list[Statement], source: int, result: int) -> list[str]:
    same: dict[int, int] = {}
    kept = []
    for statement in statements:
        inputs = tuple(same.get(tensor, tensor) for tensor in statement.inputs)
        if statement.template == "{0}":
            same[statement.output] = inputs[0]
        else:
            kept.append(statement._replace(inputs=inputs))
            if statement.output == statement.inputs[0]:
                kept.pop()  # an empty group passes its input on
    result = same.get(result, result)
    reads = Counter(chain([result], *(statement.inputs for statement in kept)))
    names = {source: "x"}
    lines = []
    for index, statement in enumerate(kept):
        expression = statement.template.format(*(names[tensor] for tensor in statement.inputs))
        if statement.output == result and index == len(kept) - 1:
            return [*lines, f"return {expression}"]
        reads.subtract(statement.inputs)
        freed = [names.pop(tensor) for tensor in dict.fromkeys(statement.inputs) if not reads[tensor]]
        if not reads[statement.output]:
            lines.append(expression)
            continue
        is_passing = reads[statement.output] == 1 and any(
            s.inputs == (statement.output,) for s in kept[index + 1 : index + 2]
        )
        names[statement.output] = _name(None if is_passing else statement.label, freed, set(names.values()))
        lines.append(f"{names[statement.output]} = {expression}")
    return [*lines, f"return {names[result]}"]


def _name(label: str | None, freed: list[str], live: set[str]) -> str:
    """An input's general name if that is free now, else the label, else a new general name."""
    general = [name for name in freed if name.rstrip("0123456789") in ("x", "out")]
    is_usable = label and is_plain_name(label) and label.islower() and len(label) > 1
    own = [label] if label and is_usable and label not in RESERVED and label not in HELPERS else []
    choices = chain(general, own, ["x", "out"], (f"out{number}" for number in count(2)))
    return next(name for name in choices if name not in live)
