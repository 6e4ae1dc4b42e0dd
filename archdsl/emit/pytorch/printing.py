"""Python text for values and calls, laid out as a formatter would."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

from ...ir import Path
from ...ops import Op
from ...ops.code import REQUIRED, Call, Setting, float_text, is_plain_name

LINE = 88
INDENT = "    "


def literal(value: Any) -> str:
    if isinstance(value, str):
        text = ascii(value) if not value.isprintable() else repr(value)
        return f'"{text[1:-1]}"' if text[0] == "'" and '"' not in value else text
    if isinstance(value, float):
        return "-torch.inf" if value == -inf else float_text(value)
    return repr(value)


def submodule(path: Path) -> str:
    if all(map(is_plain_name, path)):
        return ".".join(("self", *path))
    return f"self.get_submodule({literal('.'.join(path))})"


def attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if is_plain_name(name) else f"getattr({owner}, {literal(name)})"


def layer_code(op: Op, path: Path, inputs: list[str], module_at: Callable[[Path], str]) -> str:
    """The expression for one layer, given the expression for the module at any path."""
    if expression := op.expression(*inputs):
        return expression
    return op.use(module_at(path) if op.is_module else attribute(module_at(path[:-1]), path[-1]), inputs[0])


class Text(NamedTuple):
    """A call whose arguments are settled. `items` is None for text that can't be broken."""

    head: str
    items: "list[Text] | None" = None
    comment: str = ""

    def flat(self) -> str:
        return self.head if self.items is None else f"{self.head}({', '.join(item.flat() for item in self.items)})"

    def is_list_of_steps(self) -> bool:
        """Whether it holds so many modules that each deserves a line."""
        inner = [item for item in self.items or () if item.items is not None]
        return len(inner) > 2 or any(item.comment or item.is_list_of_steps() for item in inner)

    def lines(self, depth: int, before: str = "", after: str = "") -> list[str]:
        indent = INDENT * depth
        comment = f"  # {self.comment}" if self.comment else ""
        line = f"{indent}{before}{self.flat()}{after}"
        if not self.items or (len(line) <= LINE and not self.is_list_of_steps()):
            return [line + comment if len(line + comment) <= LINE else line]
        inner = [line for item in self.items for line in item.lines(depth + 1, after=",")]
        return [f"{indent}{before}{self.head}(", *inner, f"{indent}){after}"]


def text_of(call: Call, names: Mapping[Setting, str], comments: Mapping[Call, str]) -> Text:
    """`names` has the expression for each setting that is a parameter of the class."""
    items = []
    for part in call.parts:
        if isinstance(part, Call):
            items.append(text_of(part, names, comments))
        elif part.default is REQUIRED:
            items.append(Text(names.get(part) or literal(part.value)))
        elif part in names or part.value != part.default:
            items.append(Text(f"{part.name}={names.get(part) or literal(part.value)}"))
    return Text(call.head, _fold(items), comments.get(call, ""))


def _fold(items: list[Text]) -> list[Text]:
    """Write each run of three or more calls of a block as one loop."""
    folded: list[Text] = []
    start = 0
    while start < len(items):
        end = start + 1
        stride = _stride(items[start], items[end]) if end < len(items) else None
        while stride and end < len(items) and _stride(items[end - 1], items[end]) == stride:
            end += 1
        if stride and end - start >= 3:
            folded.append(_loop(items[start:end], *stride))
            start = end
        else:
            folded.append(items[start])
            start += 1
    return folded


def _stride(first: Text, second: Text) -> tuple[int, int] | None:
    """Which argument changes from one call to the next and by how much, if at most one number does."""
    if (
        first.items is None
        or second.items is None
        or first.head != second.head
        or len(first.items) != len(second.items)
    ):
        return None
    pairs = [(a.flat(), b.flat()) for a, b in zip(first.items, second.items, strict=True)]
    changed = [index for index, (a, b) in enumerate(pairs) if a != b]
    if not changed:
        return -1, 0
    before, after = pairs[changed[0]]
    if len(changed) == 1 and before.isdigit() and after.isdigit() and not first.head.startswith("nn."):
        return changed[0], int(after) - int(before)
    return None


def _loop(run: list[Text], index: int, step: int) -> Text:
    first = run[0]
    comment = next((item.comment for item in reversed(run) if item.comment), "")
    if not step:
        return Text(f"*[{first.flat()} for _ in range({len(run)})]", comment=comment)
    arguments = list(first.items or ())
    start, arguments[index] = int(arguments[index].head), Text("n")
    numbers = f"range({start}, {start + step * len(run)}, {step})"
    return Text(f"*[{Text(first.head, arguments).flat()} for n in {numbers}]", comment=comment)
