"""Steps to text: modules that differ only in their settings share a block, and repeats become loops."""

import re
from collections.abc import Iterator
from inspect import Parameter
from itertools import chain, groupby
from typing import Any

from ...elaborate.expressions import TENSOR_FACTS
from ...elaborate.operators import BUILTINS
from ...ops import OPS
from ...ops.code import HELPERS, RESERVED, float_text, fresh_name, is_plain_name
from ...syntax import KEYWORDS
from .flow import Flow
from .lines import Argument, Line, Lines, Name, quoted
from .nesting import Scope

WIDTH, INDENT = 116, "    "
SHORT_NAMES = {
    "out_channels": "width",
    "out_features": "width",
    "kernel_size": "kernel",
    "p": "rate",
    "shape": "dims",
    "size": "side",
}
TAKEN = {*OPS, *BUILTINS, *KEYWORDS, *TENSOR_FACTS, "input"}


def _value(value: Any) -> str:
    if isinstance(value, Name):
        return value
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
        yield from line.arguments
        yield from _arguments(_inner(line))


class _Blocks:
    def __init__(self) -> None:
        self.forms: dict[Any, int] = {}
        self.calls: list[list[Line]] = []  # for each form; inner blocks come first

    def form(self, line: Line) -> Any:
        """What a step looks like with its settings left out. Files the calls of blocks on the way."""
        body = line.body and tuple(map(self.form, line.body))
        if line.head and line.body is not None:
            number = self.forms.setdefault((line.head, body), len(self.forms))
            self.calls += [[]] if number == len(self.calls) else []
            self.calls[number].append(line)
            return line.prefix, line.label, number
        # `channels` means what it does only where it stands, so it can't be passed in.
        arguments = tuple((argument.name, argument.value == "channels") for argument in line.arguments)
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
        if len(set(texts)) == 1 and texts[0] != "classes":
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
    written = [
        _value(argument.value) if argument.default is Parameter.empty else f"{argument.name} = {_value(argument.value)}"
        for argument in line.arguments
        if isinstance(argument.value, Name) or argument.value != argument.default
    ]
    branches = (" -> ".join(_label(step) + _step(step, depth) for step in branch) for branch in line.branches)
    return line.head + f"({', '.join(written)})" * bool(written) + f" [{', '.join(branches)}]" * bool(line.branches)


def _label(line: Line) -> str:
    if not line.label:
        return line.prefix
    is_path = "." in line.label and re.fullmatch(r"[^\W\d]\w*(\.\w+)+", line.label)
    return f"{line.prefix}{line.label if is_path else quoted(line.label)}: "


def _text(lines: list[Line], depth: int) -> list[str]:
    def likeness(numbered: tuple[int, Line]) -> Any:
        position, line = numbered
        counter = re.fullmatch(r"([A-Za-z_]\w*?)(0|[1-9][0-9]*)", line.label or "")
        return line.prefix, (counter[1], int(counter[2]) - position) if counter else line.label, _step(line, depth)

    rows: list[str] = []
    joins = False
    for (_, label, step), numbered in groupby(enumerate(lines), likeness):
        run = list(numbered)
        if len(run) > 1 and "\n" not in step and not (run[0][1].prefix or step == "identity"):
            first = label and label[1] + run[0][0]
            loop = (
                f'for i in range({first}, {first + len(run)}) {{ "{label[0]}{{i}}": {step} }}'
                if label
                else f"repeat {len(run)} {{ {step} }}"
            )
            rows.append(INDENT * depth + loop)
            joins = False
            continue
        for _, line in run:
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


def write(root: Scope, flow: Flow, name: str) -> str:
    shared, blocks = Lines(flow), _Blocks()
    lines = shared.of_network(root)
    for line in lines:
        blocks.form(line)
    taken = {*RESERVED, *HELPERS}
    name = fresh_name(_class_name(name), taken)
    texts = [_block(fresh_name(_class_name(calls[0].head), taken), calls) for calls in blocks.calls]
    sizes = {key: str(flow.shapes[tensor]) for key, tensor in flow.inputs.items()}
    inputs = (
        "{" + ", ".join(f"{key!r}: {size}" for key, size in sizes.items()) + "}" if len(sizes) > 1 else flow.shapes[0]
    )
    classes = f", classes = {flow.shapes[flow.outputs[0]]}" * bool(shared.classifier)
    return (
        "\n\n".join([*texts, "\n".join([f"network {name}(input = {inputs}{classes}) {{", *_text(lines, 1), "}"])])
        + "\n"
    )
