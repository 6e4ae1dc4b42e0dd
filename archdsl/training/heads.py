"""Carrying a trained head over to other classes, row by row and by name."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..data.samples import listed, numbered
from ..ir import Network, layers_of


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))


def _head_layers(model: nn.Module, network: Network | None) -> set[str]:
    """From each output back to the last convolution or linear layer, as those have a row for each class."""
    modules = dict(model.named_modules())
    if network is None:
        names = list(modules)
        return set(names[max((index for index, name in enumerate(names) if _has_matrix(modules[name])), default=0) :])
    found, wanted = set(), set(network.outputs.values()) | {side.step.output for side in network.side_outputs}
    for layer in reversed(list(layers_of(network.body))):
        if layer.output in wanted:
            found.add(layer.name)
            if not (layer.name in modules and _has_matrix(modules[layer.name])):
                wanted.update(layer.inputs)
    return found


def with_rows_by_name(
    model: nn.Module, network: Network | None, weights: dict[str, Tensor], theirs: Sequence[str], ours: Sequence[str]
) -> tuple[dict[str, Tensor], list[str]]:
    """`weights`, whose classes were `theirs`, for a model whose classes are `ours`; and what to tell the user."""
    has_no_names = len(theirs) == len(ours) and numbered(len(ours)) in (list(theirs), list(ours))
    if not (theirs and ours) or tuple(theirs) == tuple(ours) or (has_no_names and not {*theirs} & {*ours}):
        return weights, []
    numbers = {name: number for number, name in enumerate(theirs)}
    rows = [number for number, name in enumerate(ours) if name in numbers]
    old_rows = [numbers[ours[row]] for row in rows]
    layers, state, changed = _head_layers(model, network), model.state_dict(), {}
    for key in weights.keys() & state.keys():
        layer, old, new = key.rpartition(".")[0], weights[key], state[key].detach().cpu().clone()
        if layer not in layers or not new.dim() or old.dim() != new.dim():
            continue
        axis = 1 if new.dim() > 1 and getattr(model.get_submodule(layer), "transposed", False) else 0
        source, target = old.movedim(axis, 0), new.movedim(axis, 0)
        if source.shape[1:] != target.shape[1:]:
            continue
        if len(source) >= len(theirs) and len(target) >= len(ours):
            target[rows] = source[old_rows].to(target.dtype)
            changed[key] = new
        elif len(source) == len(target) == 1:  # one score of the second class against the first
            changed[key] = -old if old_rows == [1, 0] else new
    if not changed:
        return weights, []
    added = [name for name in ours if name not in numbers]
    notes = [f"the head keeps {len(rows)} of its {len(theirs)} classes, matched by name"]
    return weights | changed, [*notes, f"starting afresh: {listed(added)}"] if added else notes
