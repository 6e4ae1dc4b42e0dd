"""Python text for values and calls, laid out as a formatter would."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from ...ir import Path
from ...ops import Op
from ...ops.code import float_text, is_plain_name

LINE = 88
INDENT = "    "


class Code(str):
    """A value that is written as it stands. One that `needs_classes` means something only in the top class."""

    needs_classes = False


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        text = ascii(value) if not value.isprintable() else repr(value)
        return f'"{text[1:-1]}"' if text[0] == "'" and '"' not in value else text
    if isinstance(value, float):
        tidy = float(f"{value:.12g}")  # 0.3 for 0.1 + 0.2
        return "-torch.inf" if value == -inf else float_text(tidy if f"{tidy:.15g}" == f"{value:.15g}" else value)
    if type(value) is tuple:
        return f"({literal(value[0])},)" if len(value) == 1 else f"({', '.join(map(literal, value))})"
    return repr(value)


def submodule(path: Path, owner: str = "self") -> str:
    if all(map(is_plain_name, path)):
        return ".".join((owner, *path))
    return f"{owner}.get_submodule({literal('.'.join(path))})"


def attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if is_plain_name(name) else f"getattr({owner}, {literal(name)})"


def layer_code(op: Op, path: Path, inputs: list[str], module_at: Callable[[Path], str]) -> str:
    """The expression for one layer, given the expression for the module at any path."""
    if expression := op.expression(*inputs):
        return expression
    return op.use(module_at(path) if op.is_module else attribute(module_at(path[:-1]), path[-1]), inputs[0])


class Text(NamedTuple):
    """A call, or other brackets around items. `items` is None for text that can't be broken."""

    head: str
    items: "list[Text] | None" = None
    comment: str = ""
    brackets: str = "()"
    comma: str = ","  # none between the clauses of a comprehension

    def flat(self) -> str:
        return self.head if self.items is None else f"{self.head}{self.brackets[0]}{self._inside()}{self.brackets[1]}"

    def _inside(self) -> str:
        return f"{self.comma} ".join(item.flat() for item in self.items or ())

    def is_list_of_steps(self) -> bool:
        """Whether it holds so many modules that each deserves a line."""
        inner = [item for item in self.items or () if item.items is not None]
        return len(inner) > 2 or any(item.comment or item.is_list_of_steps() for item in inner)

    def lines(self, depth: int, before: str = "", after: str = "") -> list[str]:
        indent = INDENT * depth
        comment = f"  # {self.comment}" if self.comment else ""
        is_list, items = self.is_list_of_steps(), self.items or []
        line = "" if is_list else f"{indent}{before}{self.flat()}{after}"
        if not items or (line and len(line) <= LINE):
            return [line + comment if len(line + comment) <= LINE else line]
        first, last = f"{indent}{before}{self.head}{self.brackets[0]}", f"{indent}{self.brackets[1]}{after}"
        if not is_list and self.brackets == "()" and len(together := indent + INDENT + self._inside()) <= LINE:
            return [first, together, last + comment]
        comma = self.comma if len(items) > 1 or self.brackets == "[]" else ""
        return [first, *(line for item in items for line in item.lines(depth + 1, after=comma)), last]
