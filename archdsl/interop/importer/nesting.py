"""Puts a flat list of ops back into the modules that ran them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from .flow import Flow, Frame, Item, Stored

# Modules of these classes only hold others, so they are written in place and not as blocks.
HOLDERS = ("Sequential", "ModuleList", "ModuleDict")


@dataclass(eq=False)
class Scope:
    path: str
    kind: str
    entries: "list[Item | Scope]"

    def items(self) -> Iterator[Item]:
        for entry in self.entries:
            yield from entry.items() if isinstance(entry, Scope) else (entry,)

    def has_state(self) -> bool:
        return any(item.path or stored_of(item) for item in self.items())


def stored_of(item: Item) -> list[Stored]:
    return [x for x in item.inputs if isinstance(x, Stored)]


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.")


def nest(flow: Flow) -> Scope:
    _grow_concatenations(flow)
    _fuse_layer_norms(flow)
    leaves = {item.path for item in flow.items if item.path}
    for item in flow.items:
        # A module with weights of its own is one step, so whatever else it does stands beside it.
        end = next((index for index, frame in enumerate(item.stack) if frame.path in leaves), len(item.stack))
        keys = [item.path] if item.path else [stored.key for stored in stored_of(item)]
        frames: list[Frame] = []
        for frame in item.stack[:end]:
            if all(_is_inside(key, frame.path) for key in keys) and (
                not frames or _is_inside(frame.path, frames[-1].path)
            ):
                frames.append(frame)
        item.stack = tuple(frames)
    return _scope("", "", flow.items, 0)


def _scope(path: str, kind: str, items: list[Item], depth: int) -> Scope:
    entries: list[Item | Scope] = []
    for frame, run in groupby(items, lambda item: item.stack[depth] if depth < len(item.stack) else None):
        own = list(run)
        inner = _scope(frame.path, frame.kind, own, depth + 1) if frame else Scope(path, kind, [*own])
        entries += [inner] if frame and (inner.has_state() or len(inner.entries) > 1) else inner.entries
    return Scope(path, kind, _with_holders(path, entries))


def name_in(scope_path: str, entry: Item | Scope) -> str | None:
    """The name that an entry must have, if it has weights. It has dots if holders lie between."""
    path = entry.path if isinstance(entry, Item) or entry.has_state() else None
    return path and path.removeprefix(f"{scope_path}.")


def _with_holders(path: str, entries: list[Item | Scope]) -> list[Item | Scope]:
    """A ModuleList is never called, so no trace shows it. It becomes a group if its members run one after another."""

    def holder_of(entry: Item | Scope) -> str | None:
        holder, dot, _ = (name_in(path, entry) or "").partition(".")
        return holder if dot else None

    runs = [(holder, list(run)) for holder, run in groupby(entries, holder_of)]
    counts = Counter(holder for holder, _ in runs)
    grouped: list[Item | Scope] = []
    for holder, run in runs:
        inner = f"{path}.{holder}".removeprefix(".")
        grouped += [Scope(inner, "ModuleList", _with_holders(inner, run))] if holder and counts[holder] == 1 else run
    return grouped


def _grow_concatenations(flow: Flow) -> None:
    """A dense block joins all its pieces anew for each layer. Make each layer add its own piece instead."""
    joined: dict[tuple[object, ...], int | Stored] = {}
    same: dict[int | Stored, int | Stored] = {}
    makers = {item.output: item for item in flow.items}
    for item in list(flow.items):
        item.inputs = [same.get(x, x) if isinstance(x, int) else x for x in item.inputs]
        if item.op != "concat" or stored_of(item):
            continue
        key = (item.arguments["axis"], *item.inputs)
        joined[key] = item.output
        if len(item.inputs) == 1:
            joined[key] = same[item.output] = item.inputs[0]
            flow.items.remove(item)
        elif key[:-1] in joined and (maker := makers.get(item.inputs[-1])):  # type: ignore[arg-type]
            item.inputs = [joined[key[:-1]], maker.output]
            if all(isinstance(x, int) and x <= maker.output for x in key[1:]):
                shared = sum(a == b for a, b in zip(item.stack, maker.stack, strict=False))
                item.stack = maker.stack[: shared + 1]
                flow.items.remove(item)
                flow.items.insert(flow.items.index(maker) + 1, item)
    flow.outputs = [same.get(output, output) for output in flow.outputs]  # type: ignore[misc]


def _fuse_layer_norms(flow: Flow) -> None:
    """Moving the channels last, normalising, and moving them back, all in one module, is `layernorm(axis = 0)`."""
    for before, norm, after in list(zip(flow.items, flow.items[1:], flow.items[2:], strict=False)):
        is_chain = (before.op, norm.op, after.op, norm.inputs, after.inputs) == (
            "permute",
            "layernorm",
            "permute",
            [before.output],
            [norm.output],
        )
        if not (
            is_chain and before.stack == norm.stack == after.stack and norm.stack and norm.stack[-1].path == norm.path
        ):
            continue
        there, back = before.arguments["axes"], after.arguments["axes"]
        if norm.arguments["axis"] == -1 and [there[axis] for axis in back] == sorted(there):
            norm.inputs, norm.output, norm.arguments["axis"] = before.inputs, after.output, there[-1]
            flow.items.remove(before)
            flow.items.remove(after)
