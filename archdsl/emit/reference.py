"""The op reference, written from the ops themselves."""

import inspect

from ..elaborate.values import show
from ..ops import OPS, MergeOp, Op, load_plugins


def usage(op: type[Op]) -> str:
    arguments = [
        name if parameter.default is parameter.empty else f"{name} = {show(parameter.default)}"
        for name, parameter in op.signature().items()
    ]
    call = f"{op.name}({', '.join(arguments)})" if arguments else op.name
    return f"{call} [...]" if issubclass(op, MergeOp) else call


def description(op: type[Op]) -> str:
    return " ".join(inspect.cleandoc(op.__doc__ or "").split())


def op_reference() -> str:
    """Markdown, which reads well enough in a terminal too."""
    load_plugins()
    families: dict[str, list[str]] = {family: [] for family in ("convolution", "linear", "pool", "norm", "activation")}
    for op in OPS.values():
        families.setdefault(op.family, []).append(f"- `{usage(op)}`:\n  {description(op)}")
    sections = (f"## {family.title()}\n\n" + "\n".join(lines) for family, lines in families.items())
    note = "Axes count from 0, without the batch axis. `[...]` marks an op that joins branches."
    return "\n\n".join(["# Ops", note, *sections])
