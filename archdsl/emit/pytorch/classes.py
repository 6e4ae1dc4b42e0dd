"""Groups instances that differ only in numbers, and writes one class for each group."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...ir import Group, Network
from ...ops.code import HELPERS, REQUIRED, RESERVED, Call, Setting, fresh_name, is_plain_name
from .printing import INDENT, Text, literal, submodule, text_of
from .structure import Instance, Member, Structure


def class_sources(network: Network) -> list[str]:
    structure = Structure(network)
    numbers: dict[Instance, int] = {}
    forms: dict[Any, int] = {}
    groups: dict[int, list[Instance]] = {}
    for instance in structure.instances:
        members = tuple((member.path, _form(member.call, numbers)) for member in instance.members)
        form = (instance.name, instance is structure.root, members, tuple(instance.forward or ()))
        numbers[instance] = forms.setdefault(form, len(forms))
        groups.setdefault(numbers[instance], []).append(instance)

    taken = {*RESERVED, *HELPERS, network.name}
    sources = []
    for instances in groups.values():
        is_root = instances[0] is structure.root
        name = network.name if is_root else _fresh(instances[0].name, "Block", taken)
        parameters, names = ({}, {}) if is_root else _parameters(instances, network)
        for index, instance in enumerate(instances):
            instance.head = name
            instance.parts = tuple(
                Setting(parameter, column[index].value, REQUIRED, column[0].is_width)
                for parameter, column in parameters.items()
            )
        # A shape is worth a comment only if it is the same in every use.
        columns = zip(*(_parts(instance, Call) for instance in instances), strict=True)
        comments = {
            calls[0]: structure.shapes[calls[0]]
            for calls in columns
            if calls[0] in structure.shapes and len(set(map(structure.shapes.get, calls))) == 1
        }
        docstring = _docstring(network) if is_root else ""
        sources.append(_class_source(instances[0], docstring, parameters, names, comments))
    return sources


def _docstring(network: Network) -> str:
    def shape(tensor: int) -> str:
        return f"({', '.join(map(str, ('batch', *network.shapes[tensor].dims)))})"

    return f"Maps {' and '.join(map(shape, network.inputs.values()))} to {shape(network.body.output)}."


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, tuple)


def _form(part: Call | Setting, numbers: dict[Instance, int]) -> Any:
    """What a call looks like with its numbers left out."""
    if isinstance(part, Instance):
        return numbers[part]
    if isinstance(part, Call):
        return (part.head, *(_form(inner, numbers) for inner in part.parts))
    return (part.name,) if _is_number(part.value) else (part.name, part.value)


def _parts(instance: Instance, kind: type) -> Iterator[Any]:
    """Every call, or every setting, in an instance's constructor."""

    def visit(parts: Iterable[Call | Setting]) -> Iterator[Call | Setting]:
        for part in parts:
            yield part
            if isinstance(part, Call):
                yield from visit(part.parts)

    return (part for part in visit(member.call for member in instance.members) if isinstance(part, kind))


def _fresh(name: str, fallback: str, taken: set[str]) -> str:
    return fresh_name(name if is_plain_name(name) and not name.startswith("_") else fallback, taken)


def _parameters(
    instances: list[Instance], network: Network
) -> tuple[dict[str, tuple[Setting, ...]], dict[Setting, str]]:
    """The class's parameters with their value in each instance, and the expression for each setting they feed."""
    known = _known_names(instances, network)
    parameters: dict[str, tuple[Setting, ...]] = {}
    names: dict[Setting, str] = {}
    expressions: dict[tuple[Any, ...], str] = {}
    taken = {*RESERVED, *HELPERS, "n"}
    for column in zip(*(_parts(instance, Setting) for instance in instances), strict=True):
        values = tuple(setting.value for setting in column)
        varies = len(set(values)) > 1
        # A constant stays in place, unless it is a width that the block's caller chose.
        if not (varies or (column[0].is_width and len(known.get(values, ())) == 1)):
            continue
        if values not in expressions:
            multiple = None if values in known else _as_multiple(values, parameters)
            expressions[values] = multiple or _fresh(known.get(values, [column[0].name])[0], "value", taken)
            if not multiple:
                parameters[expressions[values]] = column
        names[column[0]] = expressions[values]
    return parameters, names


def _known_names(instances: list[Instance], network: Network) -> dict[tuple[Any, ...], list[str]]:
    """What the spec calls each column of values: the block's arguments, and its input width."""
    steps = [instance.step for instance in instances]
    known: dict[tuple[Any, ...], list[str]] = {}
    for name in steps[0].arguments if isinstance(steps[0], Group) else ():
        known.setdefault(tuple(getattr(step, "arguments", {}).get(name) for step in steps), []).append(name)
    before = tuple(network.shapes[step.inputs[0]].channels for step in steps)
    after = tuple(network.shapes[step.output].channels for step in steps)
    known.setdefault(before, []).append("channels" if before == after else "in_channels")
    return known


def _as_multiple(values: tuple[Any, ...], parameters: dict[str, tuple[Setting, ...]]) -> str | None:
    for name, column in parameters.items():
        bases = [setting.value for setting in column]
        if column[0].is_width and all(type(value) is int for value in values):
            factor = values[0] // bases[0]
            if factor > 1 and values == tuple(factor * base for base in bases):
                return f"{factor} * {name}"
    return None


def _annotation(column: tuple[Setting, ...]) -> str:
    kinds = {type(setting.value) for setting in column}
    number = ["float"] if float in kinds else ["int"] * (int in kinds)
    return " | ".join(number + ["tuple[int, ...]"] * (tuple in kinds))


def _class_source(
    instance: Instance,
    docstring: str,
    parameters: dict[str, tuple[Setting, ...]],
    names: dict[Setting, str],
    comments: dict[Call, str],
) -> str:
    lines = [f"class {instance.head}({'nn.Module' if instance.forward else 'nn.Sequential'}):"]
    lines += [f'{INDENT}"""{docstring}"""', ""] if docstring else []
    if instance.members:
        declared = [Text(f"{name}: {_annotation(column)}") for name, column in parameters.items()]
        lines += Text("def __init__", [Text("self"), *declared]).lines(1, after=" -> None:")
        in_order = [] if instance.forward else [member.call for member in instance.members]
        lines += text_of(Call("super().__init__", *in_order), names, comments).lines(2)
    if instance.forward:
        for member in instance.members:
            lines += _registration(member, text_of(member.call, names, comments))
        lines += [""] * bool(instance.members) + instance.forward
    return "\n".join(lines)


def _registration(member: Member, module: Text) -> list[str]:
    *parents, name = member.path
    owner = submodule(tuple(parents))
    if is_plain_name(name):
        return module.lines(2, before=f"{owner}.{name} = ")
    arguments = [Text(literal(name)), module._replace(comment="")]
    if module.head in ("nn.Parameter", "nn.Buffer"):
        return Text("setattr", [Text(owner), *arguments]).lines(2)
    return Text(f"{owner}.add_module", arguments, module.comment).lines(2)
