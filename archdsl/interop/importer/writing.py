"""Steps to text: modules that differ only in their settings share a block, and repeats become loops."""

import re
from collections.abc import Iterator
from inspect import Parameter
from itertools import chain
from typing import Any, NamedTuple

from ...diagnostics import Source
from ...elaborate.expressions import TENSOR_FACTS
from ...elaborate.operators import BUILTINS
from ...ir import dims_text
from ...ops import OPS
from ...ops.code import HELPERS, RESERVED, float_text, fresh_name, is_plain_name
from ...support.folding import counter_of, runs
from ...syntax import KEYWORDS
from ...syntax.formatter import formatted
from .flow import Flow
from .lines import Argument, Line, Lines, Local, Name, quoted
from .nesting import is_path_label, nest
from .running import Rehearsal
from .sizes import SAME

WIDTH, INDENT = 116, "    "
SHORT_NAMES = {
    "out_channels": "width",
    "out_features": "width",
    "kernel_size": "kernel",
    "p": "rate",
    "shape": "dims",
    "size": "side",
    "values": "data",
}
TAKEN = {*OPS, *BUILTINS, *KEYWORDS, *TENSOR_FACTS, "input", "same", "margin"}
ONE_SIZE = "# Some numbers below were worked out from the input's size, so the spec takes no other."


class Spec(NamedTuple):
    text: str
    sides: list[str]  # the keys of its side outputs, in the model's order


def _value(value: Any) -> str:
    if isinstance(value, Name):
        return value
    if isinstance(value, list):
        return _value(tuple(part.value for part in value))
    if isinstance(value, tuple):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e9 else float_text(value)
    return str(value).lower() if value is None or isinstance(value, bool) else repr(value)


def _class_name(name: str) -> str:
    name = re.sub(r"\W", "", name, flags=re.ASCII).lstrip("_0123456789")
    name = name[:1].upper() + name[1:]
    return name if is_plain_name(name) else f"Net{name}"


def _inner(line: Line) -> list[Line]:
    """The lines that are written within this one."""
    return [*chain.from_iterable(line.branches), *(line.body or () if not line.head else ())]


def _arguments(lines: list[Line]) -> Iterator[Argument]:
    for line in lines:
        for argument in line.arguments:
            yield from argument.value if isinstance(argument.value, list) else [argument]
        yield from _arguments(_inner(line))


def _form_of(argument: Argument) -> Any:
    """What two calls of one block have in common. Axes are part of a block's structure, and no setting."""
    if isinstance(argument.value, list):
        return tuple(map(_form_of, argument.value))
    is_fixed = isinstance(argument.value, Local) or argument.name in ("axis", "axes", "equation")
    return (argument.name, argument.value) if is_fixed else (argument.name,)


class _Blocks:
    def __init__(self) -> None:
        self.forms: dict[Any, int] = {}
        self.calls: list[list[Line]] = []  # for each form; inner blocks come first

    def form(self, line: Line) -> Any:
        """What a step looks like with its settings left out. Files the calls of blocks on the way."""
        body = line.body and tuple(map(self.form, line.body))
        if line.head and line.body is not None:
            number = self.forms.setdefault((line.head, body), len(self.forms))
            if number == len(self.calls):
                self.calls.append([])
            self.calls[number].append(line)
            return line.prefix, line.label, number
        arguments = tuple(map(_form_of, line.arguments))
        return (
            line.prefix,
            line.label,
            line.head,
            arguments,
            body,
            tuple(tuple(map(self.form, branch)) for branch in line.branches),
        )


def _block(name: str, calls: list[Line]) -> str:
    """The block's text. Its calls are given its name and their arguments."""
    parameters: dict[tuple[str, ...], str] = {}
    taken = set(TAKEN)
    for column in zip(*(_arguments(call.body or []) for call in calls), strict=True):
        texts = tuple(_value(argument.value) for argument in column)
        if len(set(texts)) == 1 and "classes" not in texts[0]:
            continue
        if texts not in parameters:
            parameters[texts] = fresh_name(SHORT_NAMES.get(column[0].name, column[0].name), taken)
            for call, argument in zip(calls, column, strict=True):
                call.arguments.append(Argument(parameters[texts], argument.value))
        column[0].value = Name(parameters[texts])
    for call in calls:
        call.head = name
    declared = f"({', '.join(parameters.values())})" if parameters else ""
    return "\n".join([f"block {name}{declared} {{", *_text(calls[0].body or [], 1), "}"])


def _step(line: Line, depth: int) -> str:
    """One step without its label. Braces may span lines."""
    if not line.head:
        inner = _text(line.body or [], depth + 1)
        is_short = len(inner) == 1 and len(inner[0]) < WIDTH - 30
        return f"{{ {inner[0].strip()} }}" if is_short else "\n".join(["{", *inner, INDENT * depth + "}"])
    written, is_in_order = [], True
    for argument in line.arguments:
        is_in_order &= argument.default is Parameter.empty
        if isinstance(argument.value, Name) or argument.value != argument.default:
            written.append(_value(argument.value) if is_in_order else f"{argument.name} = {_value(argument.value)}")
    head = f"{line.head}({', '.join(written)})" if written else line.head
    if not line.branches:
        return head
    branches = [[row.strip() for row in _text(branch, depth + 1)] for branch in line.branches]
    flat = f"{head} [{', '.join(map(' -> '.join, branches))}]"
    if "\n" not in flat and len(INDENT * depth + flat) <= WIDTH:
        return flat
    return "\n".join([f"{head} [", *(_wrapped(rows, depth + 1) + "," for rows in branches), "]"])


def _wrapped(rows: list[str], depth: int) -> str:
    """The steps of a branch, on one line if they fit."""
    flat = " -> ".join(rows)
    return flat if "\n" not in flat and len(INDENT * depth + flat) <= WIDTH else "\n-> ".join(rows)


def _label(line: Line) -> str:
    if not line.label:
        return line.prefix
    return f"{line.prefix}{line.label if is_path_label(line.label) else quoted(line.label)}: "


def _text(lines: list[Line], depth: int) -> list[str]:
    steps = [_step(line, depth) for line in lines]

    # Equal for steps that one loop can write. Labels can be in a loop only if each counts on from the one before.
    keys: list[int | str] = []
    for position, (line, step) in enumerate(zip(lines, steps, strict=True)):
        counter, before = counter_of(line.label or ""), lines[position - 1].label if position else None
        if line.prefix or not line.takes_position or "\n" in step or step == "identity":
            keys.append(position)
        elif counter and counter[0] and before == f"{counter[0]}{counter[1] - 1}" and step == steps[position - 1]:
            keys.append(position if lines[position - 1].prefix else keys[-1])
        else:
            keys.append(position if line.label else step)

    rows: list[str] = []
    joins = False
    for start, period, times in runs(keys):
        if times > 1:
            body = " -> ".join(steps[start : start + period])
            if counter := counter_of(lines[start].label or ""):
                name, first = counter
                loop = f'for i in range({first}, {first + times}) {{ "{name}{{i}}": {body} }}'
            else:
                loop = f"repeat {times} {{ {body} }}"
            rows.append(INDENT * depth + loop)
            joins = False
        else:
            line, step = lines[start], steps[start]
            text = _label(line) + step
            # An op with no weights goes on the line of the step that it follows, and a step on that of its reference.
            is_tail = line.body is None and line.takes_position and not (line.has_state and line.head != "batchnorm")
            if (
                rows
                and ((joins and is_tail) or (rows[-1].lstrip().startswith("@") and " " not in rows[-1].strip()))
                and len(rows[-1]) + len(text) < WIDTH
            ):
                rows[-1] += f" -> {text}"
            else:
                rows.append(INDENT * depth + text)
            joins = "\n" not in step and not line.prefix
    return rows


def write(flow: Flow, rehearsal: Rehearsal, name: str) -> Spec:
    shared, blocks = Lines(flow, rehearsal), _Blocks()
    lines = shared.of_network(nest(flow))
    for line in lines:
        blocks.form(line)
    taken = {*RESERVED, *HELPERS}
    name = fresh_name(_class_name(name), taken)
    parts = [_block(fresh_name(_class_name(calls[0].head), taken), calls) for calls in blocks.calls]
    sizes = {key: dims_text(flow.dims[tensor]) for key, tensor in flow.inputs.items()}
    several = "{" + ", ".join(f"{key!r}: {size}" for key, size in sizes.items()) + "}"
    classes = f", classes = {flow.classes}" if flow.classes else ""
    head = f"network {name}(input = {several if len(sizes) > 1 else dims_text(flow.dims[0])}{classes}) {{"
    remarks = [ONE_SIZE] if any(item.op == "require_size" for item in flow.items) else []
    parts.append("\n".join([head, *remarks, *_text(lines, 1), "}"]))
    tables = "\n".join(f"let {table} = '{packed}'" for packed, table in shared.tables.items())
    functions = SAME if any("[same(" in part for part in parts) else ""
    text = "\n\n".join(filter(None, [tables, functions, *parts])) + "\n"
    return Spec(formatted(Source("imported.arch", text)), shared.sides)
