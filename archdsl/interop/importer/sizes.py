"""Arguments that follow the size of the input, found from traces at two sizes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn

from ...comparing import outputs_of
from ...ops import OPS
from .flow import Flow, Formula, Item
from .running import Shapes, borrowed, example

# Added to the first spatial axis and to the others, so that the two still differ after a stride of 32.
# The later ones are for models that need multiples of 32, or squares.
GROWTH = ((37, 75), (70, 36), (32, 64), (64, 32), (64, 128), (37, 37), (32, 32))
PROBES = 2
# TensorFlow's padding, which many ported models keep.
SAME = """let margin(length, kernel, stride) = max(0, kernel - 1 - (length - 1) % stride)
let same(length, kernel, stride) = [margin(length, kernel, stride) // 2, (margin(length, kernel, stride) + 1) // 2]"""


def other_sizes(model: nn.Module, shapes: Shapes) -> list[Shapes]:
    """A few sizes of input on which the model runs too."""

    def runnable() -> Iterator[Shapes]:
        for first, rest in GROWTH:
            other = {}
            for name, (channels, *size) in shapes.items():
                sides = (side if side < 128 else side // 64 * 32 for side in size)  # half will do, and is quicker
                other[name] = (channels, *(side + (rest if axis else first) for axis, side in enumerate(sides)))
            runs = False
            with suppress(Exception), borrowed(model, False), torch.no_grad():
                outputs = outputs_of(model(*example(model, other, 1))).values() if other != shapes else ()
                # A fixed `view(-1, 512)` runs at other sizes too, by making more samples of one.
                runs = any(y is not None and len(y) == 1 for y in outputs)
            if runs:
                yield other

    return list(islice(runnable(), PROBES)) if all(shapes.values()) else []


def _length(old: Any, new: Any, pairs: list[tuple[int, int]], place: int) -> str | None:
    """A formula that is `old` and `new` where a tensor's lengths are `pairs`. The axis at `place` is tried first."""
    if old == new:
        return repr(old).lower()
    if not (type(old) is type(new) is int and old):
        return None
    axes = sorted(range(len(pairs)), key=lambda axis: axis - len(pairs) != place)
    for form in ("", "*", "//"):
        for axis in axes:
            before, after = pairs[axis]
            factor = old // before if form == "*" else before // old
            if not form and (before, after) == (old, new):
                return f"{{}}[{axis}]"
            if (
                form
                and factor > 1
                and (old, new) == tuple(n * factor if form == "*" else n // factor for n in pairs[axis])
            ):
                return f"{{}}[{axis}] {form} {factor}"
    return None


def _formula(old: Any, new: Any, pairs: list[tuple[int, int]], may_infer: bool) -> str | None:
    if not (isinstance(old, tuple) or isinstance(new, tuple)):
        return _length(old, new, pairs, -1)
    count = len(old if isinstance(old, tuple) else new)
    values = list(zip(*(each if isinstance(each, tuple) else (each,) * count for each in (old, new)), strict=False))
    if count < len(pairs) and values == pairs[-count:]:
        return f"{{}}[{len(pairs) - count}:]"
    texts = [_length(a, b, pairs, index - count) for index, (a, b) in enumerate(values)]
    changing = [index for index, (before, after) in enumerate(values) if before != after]
    unknown = changing if len(changing) == 1 else [index for index in changing if not texts[index]]
    if may_infer and len(unknown) == 1:
        texts[unknown[0]] = "-1"
    return f"[{', '.join(map(str, texts))}]" if all(texts) else None


class _Traces:
    def __init__(self, flow: Flow, other: Flow) -> None:
        self.flow, self.other = flow, other
        pairs = zip(flow.items, other.items, strict=True)
        self.twins = {**dict(enumerate(range(len(flow.inputs)))), **{a.output: b.output for a, b in pairs}}
        self.readers = {x: item for item in flow.items for x in item.inputs}

    def lengths(self, tensor: int) -> list[tuple[int, int]]:
        return list(zip(self.flow.dims[tensor], self.other.dims[self.twins[tensor]], strict=False))

    def candidates(self, item: Item, is_local: bool) -> Iterator[int]:
        """Its input, then what that was made from, nearest first, and then the rest. `is_local` stays in its module."""
        tensors, seen = list(item.inputs), set(item.inputs)
        for tensor in tensors:
            yield tensor
            maker = self.flow.makers.get(tensor)
            if maker and not (is_local and maker.stack[: len(item.stack)] != item.stack):
                tensors += [x for x in maker.inputs if x not in seen]
                seen.update(maker.inputs)
        if not is_local:
            earlier = self.flow.items[: self.flow.items.index(item)]
            yield from [*self.flow.inputs.values(), *(each.output for each in reversed(earlier))]

    def same_padding(self, item: Item) -> Item | None:
        reader = self.readers.get(item.output, item)
        kernel, dilation = reader.arguments.get("kernel_size"), reader.arguments.get("dilation", 1)
        if reader.op == "conv_with":
            kernel = self.flow.dims[reader.inputs[1]][-1]
        stride = reader.arguments.get("stride") or kernel
        if not type(kernel) is type(stride) is type(dilation) is int:
            return None
        extent, lengths = dilation * (kernel - 1) + 1, self.lengths(item.inputs[0])[1:]
        padded = [tuple(n + max(0, extent - 1 - (n - 1) % stride) for n in pair) for pair in lengths]
        if padded != self.lengths(item.output)[1:]:
            return None
        amounts = tuple(
            ((after - n) // 2, (after - n + 1) // 2) for (n, _), (after, _) in zip(lengths, padded, strict=True)
        )
        formula = Formula(f"[same(side, {extent}, {stride}) for side in {{}}[1:]]", amounts, item.inputs[0])
        return replace(item, arguments={**item.arguments, "padding": formula, "axis": None})

    def following(self, item: Item, twin: Item) -> Item:
        arguments = dict(item.arguments)
        names = [name for name in OPS[item.op].follows_sizes if arguments.get(name) != twin.arguments.get(name)]
        if names and item.op == "pad":
            return self.same_padding(item) or item
        if "kernel_size" in names and set(self.lengths(item.output)[1:]) == {(1, 1)} and not arguments["padding"]:
            sizes = zip(*self.lengths(item.inputs[0])[1:], strict=True)
            kernels = arguments["kernel_size"], twin.arguments["kernel_size"]
            if all(size in (kernel, (kernel,) * len(size)) for size, kernel in zip(sizes, kernels, strict=True)):
                return replace(item, op=f"global_{item.op}", arguments={"keepdim": True})
        for name in names:
            # A reshape that doesn't follow is no reason to tie its block to another.
            for tensor in self.candidates(item, is_local=item.op == "reshape"):
                if text := _formula(
                    arguments[name], twin.arguments.get(name), self.lengths(tensor), item.op == "reshape"
                ):
                    arguments[name] = Formula(text, arguments[name], tensor if "{}" in text else None)
                    break
        return replace(item, arguments=arguments)


def regroups_positions(flow: Flow) -> bool:
    """Whether a reshape would take maps of another size for these, if only they had as many values."""
    return any(item.op == "reshape" and item.output not in flow.fixed for item in flow.items)


def with_one_size(flow: Flow) -> Flow:
    """`flow`, but refusing inputs of any other size."""
    guarded = Flow(flow.inputs, list(flow.dims))
    sized = [x for x in flow.inputs.values() if flow.dims[x][1:]]
    checked = {x: guarded.add("require_size", x, size=flow.dims[x][1:]) for x in sized}
    items = [*guarded.items, *(replace(item, inputs=[checked.get(x, x) for x in item.inputs]) for item in flow.items)]
    makers, outputs = {item.output: item for item in items}, [checked.get(y, y) for y in flow.outputs]
    return replace(flow, dims=guarded.dims, items=items, makers=makers, outputs=outputs)


def following_sizes(flow: Flow, other: Flow) -> Flow:
    """`flow` with formulas for the arguments that differ in `other`, where one can be found."""
    if [item.op for item in flow.items] != [item.op for item in other.items]:
        return flow
    return replace(flow, items=list(map(_Traces(flow, other).following, flow.items, other.items)))
