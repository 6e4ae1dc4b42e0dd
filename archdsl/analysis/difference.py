"""What changed from one network to another."""

from collections.abc import Hashable, Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from ..ir import MAIN, layers_of
from ..ops import MergeOp
from .report import Report, Row


class Change(NamedTuple):
    sign: str  # "-" for a layer of the first network, "+" for one of the second
    row: Row
    caption: str


class Difference(NamedTuple):
    changes: list[Change]
    # The layers with weights, by what would become of the first network's weights in the second.
    loaded: list[str]
    mismatched: list[str]
    missing: list[str]
    unexpected: list[str]
    loaded_parameters: int


def _stored(report: Report) -> dict[str, tuple[Any, int]]:
    """For each layer with weights: what fixes their shapes, and how many it has."""
    ops = {layer.name: report.ops[layer.output] for layer in layers_of(report.network.body)}
    return {name: (op.weight_shapes(), op.parameters) for name, op in ops.items() if op.parameters or op.buffers}


class _Entry(NamedTuple):
    """A layer or an output of the network."""

    row: Row
    caption: str
    key: Hashable  # equal for those that compute the same from their inputs
    inputs: tuple[int, ...]
    output: int | None


def _entries(report: Report) -> list[_Entry]:
    network, entries = report.network, []
    for layer, row in zip(layers_of(network.body), report.layers, strict=True):
        op = report.ops[layer.output]
        # A layer that only follows a change of size before it hasn't changed itself.
        names = [f"x{index}" for index in range(len(layer.inputs))]
        code = op.expression(*names) if isinstance(op, MergeOp) else op.module().key(widths=False)
        inputs = layer.operands if op.reads_input else ()
        entries.append(_Entry(row, op.caption(), (op.caption(), code), inputs, layer.output))
    captions = {MAIN: "output"}
    for side in network.side_outputs:
        captions[side.key] = f"output of weight {side.weight:g}" + (" in training" if side.only_in_training else "")
    for key, tensor in network.outputs.items():
        row = Row(key, "output", network.shapes[tensor].dims, None, 0, 0, 0, 0, 0)
        entries.append(_Entry(row, captions[key], (key, captions[key]), (tensor,), None))
    return entries


def _changes(before: Report, after: Report) -> Iterator[Change]:
    old, new = _entries(before), _entries(after)
    keys = [[entry.key for entry in entries] for entries in (old, new)]
    edits = SequenceMatcher(None, keys[0], keys[1], autojunk=len(old) > 2000).get_opcodes()
    kept = [pair for kind, i, j, k, m in edits if kind == "equal" for pair in zip(old[i:j], new[k:m], strict=True)]
    twins = dict(zip(before.network.inputs.values(), after.network.inputs.values(), strict=False))
    twins |= {a.output: b.output for a, b in kept if a.output is not None and b.output is not None}
    with_twins = set(twins.values())

    def is_rewired(a: _Entry, b: _Entry) -> bool:
        """To read from a layer that has come or gone is no further change."""
        return any(x in twins and y in with_twins and twins[x] != y for x, y in zip(a.inputs, b.inputs, strict=True))

    def reading(report: Report, entry: _Entry) -> str:
        return f"{entry.caption} of {', '.join(map(report.name_of, entry.inputs))}"

    for kind, i, j, k, m in edits:
        if kind != "equal":
            yield from (Change("-", entry.row, entry.caption) for entry in old[i:j])
            yield from (Change("+", entry.row, entry.caption) for entry in new[k:m])
            continue
        for a, b in zip(old[i:j], new[k:m], strict=True):
            if is_rewired(a, b):
                yield from (Change("-", a.row, reading(before, a)), Change("+", b.row, reading(after, b)))


def difference(before: Report, after: Report) -> Difference:
    have, need = _stored(before), _stored(after)
    loaded = [name for name in need if have.get(name) == need[name]]
    return Difference(
        list(_changes(before, after)),
        loaded,
        mismatched=[name for name in need if name in have and have[name] != need[name]],
        missing=[name for name in need if name not in have],
        unexpected=[name for name in have if name not in need],
        loaded_parameters=sum(need[name][1] for name in loaded),
    )


def widest_field(report: Report) -> str:
    """The receptive field of the last layer that has a local one."""
    layer = report.last_local(layers_of(report.network.body))
    return str((layer and report.field(layer.output)) or "none")
