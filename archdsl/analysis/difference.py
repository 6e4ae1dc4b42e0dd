"""What changed from one network to another."""

from difflib import SequenceMatcher
from typing import Any, NamedTuple

from ..ir import layers_of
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


def difference(before: Report, after: Report) -> Difference:
    def listed(report: Report, sign: str) -> tuple[list[Change], list[Any]]:
        layers = list(layers_of(report.network.body))
        ops = [report.ops[layer.output] for layer in layers]
        changes = [Change(sign, row, op.caption()) for row, op in zip(report.layers, ops, strict=True)]
        # A layer that only follows a change of size before it hasn't changed itself.
        keys = [
            (op.caption(), op.module().key(widths=False), len(layer.inputs))
            for layer, op in zip(layers, ops, strict=True)
        ]
        return changes, keys

    (old, old_keys), (new, new_keys) = listed(before, "-"), listed(after, "+")
    edits = SequenceMatcher(None, old_keys, new_keys, autojunk=len(old_keys) > 2000).get_opcodes()
    changes = [change for kind, i, j, k, m in edits if kind != "equal" for change in old[i:j] + new[k:m]]
    have, need = _stored(before), _stored(after)
    loaded = [name for name in need if have.get(name) == need[name]]
    return Difference(
        changes,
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
