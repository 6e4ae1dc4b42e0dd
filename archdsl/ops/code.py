"""The pieces from which an op describes its PyTorch module."""

import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from ..ir.lengths import TENSOR, Measured

REQUIRED: Any = object()

# Source that a generated file includes when it uses the name.
HELPERS: dict[str, str] = {}
# The other names that generated code relies on.
RESERVED = frozenset(
    {"self", "torch", "nn", "F", "Tensor", "x", "outputs", "super", "getattr", "setattr", "range", "reversed", "zip"}
    | {"int", "float", "tuple", "bool", "dict", "str", "slice"}
    | {"math", "enumerate", "abs", "max", "min", "round", "sum"}
)


def fresh_name(name: str, taken: set[str]) -> str:
    """`name`, numbered if it is taken. The result joins `taken`."""
    separator = "_" if name[-1].isdigit() else ""
    fresh = next(each for each in chain([name], (f"{name}{separator}{n}" for n in count(2))) if each not in taken)
    taken.add(fresh)
    return fresh


def float_text(value: float) -> str:
    """1e-6, where Python writes 1e-06."""
    return repr(value).replace("e-0", "e-").replace("e+", "e")


def length_code(value: Any, inputs: Sequence[str]) -> str:
    """An argument as a Python expression, in which lengths are read from the layer's `inputs`."""
    if isinstance(value, Measured):
        return TENSOR.sub(lambda found: inputs[int(found[1])], value.formula)
    if type(value) is not tuple:
        return repr(value)
    items = [length_code(item, inputs) for item in value]
    owner = re.fullmatch(r"(\S+\.shape)\[-1\]", items[-1]) if items else None
    if owner and items == [f"{owner[1]}[{axis}]" for axis in range(-len(items), 0)]:
        return f"{owner[1]}[-{len(items)}:]"
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def is_plain_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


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

    def key(self, widths: bool = True) -> tuple[Any, ...]:
        """Equal for calls that build the same module, or without `widths`, the same but for those."""
        parts = (part for part in self.parts if widths or isinstance(part, Call) or not part.is_width)
        return (self.head, *(part.key(widths) if isinstance(part, Call) else part.value for part in parts))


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


def function_module(name: str, expression: str, **annotations: str) -> str:
    """Register a module that returns `expression`, of `x` and of its own settings, and return its name."""
    parameters = "".join(f", {setting}: {kind}" for setting, kind in annotations.items())
    stores = "".join(f"        self.{setting} = {setting}\n" for setting in annotations)
    constructor = f"    def __init__(self{parameters}) -> None:\n        super().__init__()\n{stores}\n"
    forward = f"    def forward(self, x: Tensor) -> Tensor:\n        return {expression}"
    return helper(f"class {name}(nn.Module):\n{constructor if annotations else ''}{forward}")


def by_keyword(head: str, **values: Any) -> Call:
    return Call(head, *(Setting(name, value, object()) for name, value in values.items()))
