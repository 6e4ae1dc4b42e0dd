"""Patterns of PyTorch code that the language writes more simply."""

from .flow import Flow


def simplify(flow: Flow) -> Flow:
    _grow_concatenations(flow)
    _fuse_layer_norms(flow)
    _join_sums(flow)
    flow.makers = {item.output: item for item in flow.items}
    return flow


def _join_sums(flow: Flow) -> None:
    """`a + b + c` is one merge."""
    reads, makers, joined = flow.reads(), {item.output: item for item in flow.items}, set()
    for item in flow.items:
        first = makers.get(item.inputs[0]) if item.op == "add" else None
        if first and first.op == "add" and reads[first.output] == 1 and first.stack == item.stack:
            item.inputs[:1] = first.inputs
            joined.add(first)
    flow.items = [item for item in flow.items if item not in joined]


def _grow_concatenations(flow: Flow) -> None:
    """A dense block joins all its pieces anew for each layer. Make each layer add its own piece instead."""
    joined: dict[tuple[object, ...], int] = {}
    same: dict[int, int] = {}
    makers = {item.output: item for item in flow.items}
    for item in list(flow.items):
        item.inputs = [same.get(x, x) for x in item.inputs]
        if item.op != "concat":
            continue
        key = (item.arguments["axis"], *item.inputs)
        joined[key] = item.output
        if len(item.inputs) == 1:
            joined[key] = same[item.output] = item.inputs[0]
            flow.items.remove(item)
        elif key[:-1] in joined and (maker := makers.get(item.inputs[-1])):
            item.inputs = [joined[key[:-1]], maker.output]
            if all(isinstance(x, int) and x <= maker.output for x in key[1:]):
                shared = sum(a == b for a, b in zip(item.stack, maker.stack, strict=False))
                item.stack = maker.stack[: shared + 1]
                flow.items.remove(item)
                flow.items.insert(flow.items.index(maker) + 1, item)
    flow.outputs = [same.get(output, output) for output in flow.outputs]


def _fuse_layer_norms(flow: Flow) -> None:
    """Moving the channels last, normalising, and moving them back, all in one module, is `layernorm(axis = 0)`."""
    reads = flow.reads()
    for before, norm, after in list(zip(flow.items, flow.items[1:], flow.items[2:], strict=False)):
        is_chain = norm.inputs == [before.output] and after.inputs == [norm.output]
        is_own = before.stack == norm.stack == after.stack and norm.stack and norm.stack[-1].path == norm.path
        if not ((before.op, norm.op, after.op) == ("permute", "layernorm", "permute") and is_chain and is_own):
            continue
        there, back = before.arguments["axes"], after.arguments["axes"]
        is_private = reads[before.output] == reads[norm.output] == 1
        if is_private and norm.arguments["axis"] == -1 and [there[axis] for axis in back] == sorted(there):
            norm.inputs, norm.output, norm.arguments["axis"] = before.inputs, after.output, there[-1]
            flow.items.remove(before)
            flow.items.remove(after)
