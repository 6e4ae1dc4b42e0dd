"""Finds the layers whose width is the number of classes."""

from dataclasses import replace
from math import prod

from .flow import Flow, Formula, Item

# What may stand between a head and maps of scores. After other ops, maps are features.
AFTER_MAPS = ("upsample", "softmax", "log_softmax", "sigmoid", "add", "scale", "slice", "pad", "permute", "param")
MOST_LAYERS = 4  # that make one output; more are a residual trunk


def _heads(flow: Flow, output: int, count: int) -> list[Item]:
    """The layers and weights from which `output` takes its `count` scores, or none if anything else gives them."""
    heads, pending, seen = [], [output], set()
    is_vector = len(flow.dims[output]) == 1
    while pending:
        item = flow.makers.get(tensor := pending.pop())
        if item is None:
            return []
        if tensor in seen or (tensor in flow.fixed and count not in flow.dims[tensor]):
            continue
        seen.add(tensor)
        if item.op in ("conv", "conv_transpose", "linear"):
            if count not in (item.arguments.get("out_channels"), item.arguments.get("out_features")):
                return []
            heads.append(item)
        elif item.op in ("conv_with", "linear_with"):
            pending += item.inputs[1:]
        elif item.op == "param":
            heads.append(item)
        elif tensor in flow.fixed or item.op in AFTER_MAPS or (is_vector and (not item.path or item.op == "batchnorm")):
            pending += item.inputs
        else:
            return []
    return heads if len(heads) <= MOST_LAYERS else []


def _taking_classes(item: Item, count: int) -> Item:
    if item.op != "param":
        name = "out_features" if item.op == "linear" else "out_channels"
        return replace(item, arguments={**item.arguments, name: Formula("classes", count)})
    shape = item.arguments["shape"]
    lengths = ("classes" if axis == shape.index(count) else str(length) for axis, length in enumerate(shape))
    return replace(item, arguments={**item.arguments, "shape": Formula(f"[{', '.join(lengths)}]", shape)})


def with_classes(flow: Flow) -> Flow:
    dims = flow.dims[flow.outputs[0]]
    if dims == (prod(flow.dims[0]),):  # an autoencoder
        return flow
    for count in dims[:1] + dims[-1:]:
        if _heads(flow, flow.outputs[0], count):
            paths = {item.path for output in flow.outputs for item in _heads(flow, output, count)}
            items = [_taking_classes(item, count) if item.path in paths else item for item in flow.items]
            return replace(flow, items=items, classes=count)
    return flow
