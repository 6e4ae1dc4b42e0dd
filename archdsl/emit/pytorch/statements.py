"""The statements of a `forward`, one for each step, and how a person would shorten them."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

# Indexing is short, binds tightly, and can as well be done where its result is used.
INDEXING = re.compile(r"\{0\}\[[-\d:, ]*\]")
MOST_INDEXED = 4


class Statement(NamedTuple):
    template: str  # an expression with {0}, {1}... for its inputs
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # none if it stores a side output, and then the template is the whole statement
    labels: tuple[str | None, ...] = ()
    member: int | None = None  # if it is the first call of one of the class's own modules, that one's index
    comment: str = ""
    only_in_training: bool = False


def tidied(statements: list[Statement], results: tuple[int, ...]) -> tuple[list[Statement], tuple[int, ...]]:
    same: dict[int, int] = {}
    kept = []
    for statement in statements:
        inputs = tuple(same.get(tensor, tensor) for tensor in statement.inputs)
        if statement.template == "{0}":
            same[statement.outputs[0]] = inputs[0]
        elif statement.outputs != statement.inputs[:1]:  # an empty group passes its input on
            kept.append(statement._replace(inputs=inputs))
    results = tuple(same.get(result, result) for result in results)
    return _indexed_in_place(list(_unpacked(kept)), results), results


def _unpacked(statements: list[Statement]) -> Iterator[Statement]:
    """`a, b = x.chunk(2)`, where each part is taken in turn."""

    def whole(statement: Statement) -> tuple[str, tuple[int, ...], bool]:
        return statement.template.rpartition("[")[0], statement.inputs, statement.only_in_training

    for (template, _, _), run in groupby(statements, whole):
        parts = list(run)
        is_chunk = template.startswith(f"{{0}}.chunk({len(parts)},") and len(parts) > 1
        if is_chunk and all(part.template == f"{template}[{index}]" for index, part in enumerate(parts)):
            outputs, labels = zip(*((*part.outputs, *part.labels) for part in parts), strict=True)
            yield parts[0]._replace(template=template, outputs=outputs, labels=labels)
        else:
            yield from parts


def _indexed_in_place(statements: list[Statement], results: tuple[int, ...]) -> list[Statement]:
    """`torch.cat([x[:, 0], x[:, 2]])`, with no line for each branch."""
    reads = Counter(chain(results, *(statement.inputs for statement in statements)))
    kept: list[Statement] = []
    for statement in statements:
        while 1 < len(statement.inputs) <= MOST_INDEXED and kept and INDEXING.fullmatch((last := kept[-1]).template):
            (tensor,) = last.outputs
            if tensor not in statement.inputs or reads[tensor] > 1:
                break
            at = statement.inputs.index(tensor)
            statement = statement._replace(
                template=re.sub(rf"(?<!\{{)\{{{at}\}}", last.template.format(f"{{{at}}}"), statement.template),
                inputs=(*statement.inputs[:at], *last.inputs, *statement.inputs[at + 1 :]),
            )
            kept.pop()
        kept.append(statement)
    return kept
