"""Puts a flat list of ops back into the modules that ran them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import NamedTuple

from .flow import Flow, Frame, Item
from .weights import is_inside, outwards

# Modules of these classes only hold others, so they are written in place and not as blocks.
HOLDERS = ("Sequential", "ModuleList", "ModuleDict")
# A module that isn't one tensor in and one out, and has no more layers than this, is written among its caller's steps.
FEW_LAYERS = 3
NO_TENSOR = -1  # the output of a step that only keeps a key


@dataclass(eq=False)
class Scope:
    path: str
    kind: str
    entries: "list[Entry]"

    def items(self) -> Iterator[Item]:
        for entry in self.entries:
            yield from entry.items() if isinstance(entry, Scope) else (entry,)

    def has_state(self) -> bool:
        return any(item.path for item in self.items())


Entry = Item | Scope


class Ends(NamedTuple):
    """The tensors that some items read from outside, with how often, and those that the outside reads from them."""

    inputs: Counter[int]
    outputs: list[int]

    @property
    def is_closed(self) -> bool:
        return len(self.inputs) <= 1 and len(self.outputs) <= 1


def ends_of(entries: Iterable[Entry], reads: Counter[int]) -> Ends:
    items = list(Scope("", "", list(entries)).items())
    inner, made = Counter(x for item in items for x in item.reads()), dict.fromkeys(item.output for item in items)
    return Ends(Counter({x: n for x, n in inner.items() if x not in made}), [x for x in made if reads[x] > inner[x]])


def name_in(scope_path: str, entry: Entry) -> str | None:
    """The name that an entry must have, if it has weights. It has dots if holders lie between."""
    path = entry.path if isinstance(entry, Item) or entry.has_state() else None
    return path and path.removeprefix(f"{scope_path}.")


def is_path_label(name: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d]\w*(\.\w+)+", name))


def nest(flow: Flow) -> Scope:
    leaves, reads = {item.path for item in flow.items}, flow.reads()
    items: list[Item] = []
    for item in flow.items:
        own = replace(item, stack=_frames_that_hold(item, leaves))
        # A weight that a module is handed comes before that module's steps.
        at, depth = len(items), len(own.stack)
        while (
            not item.inputs
            and item.stack[depth:]
            and at
            and items[at - 1].stack[: depth + 1] == item.stack[: depth + 1]
        ):
            at -= 1
        items.insert(at, own)
    while loose := _loose_modules(items, reads):
        for item in items:
            item.stack = tuple(frame for frame in item.stack if frame.path not in loose)
    _insert_spares(flow, items)
    return _scope("", "", items, 0, reads)


def _frames_that_hold(item: Item, leaves: set[str | None]) -> tuple[Frame, ...]:
    frames: list[Frame] = []
    for frame in item.stack:
        if frame.path in leaves:  # a module with weights of its own is one step, and whatever else it does is beside it
            break
        if (not item.path or is_inside(item.path, frame.path)) and (
            not frames or is_inside(frame.path, frames[-1].path)
        ):
            frames.append(frame)
    return tuple(frames)


def _runs(items: list[Item]) -> dict[str, list[tuple[tuple[Frame, ...], list[Item]]]]:
    """For each module, every stretch of items that it runs without a break, with the calls around it."""
    runs = defaultdict(list)
    for depth in range(max((len(item.stack) for item in items), default=0)):
        for frames, run in groupby(items, lambda item, depth=depth: item.stack[: depth + 1]):  # type: ignore[misc]
            if len(frames) > depth:
                runs[frames[-1].path].append((frames[:-1], list(run)))
    return runs


def _loose_modules(items: list[Item], reads: Counter[int]) -> set[str]:
    """The modules that can't be one step, or are better not. Their own steps take dotted labels instead."""
    uses = Counter(path for item in items if item.path for path in outwards(item.path))
    loose = set()
    for path, runs in _runs(items).items():
        layers = [item for _, run in runs for item in run if item.path]
        is_closed = all(ends_of(run, reads).is_closed for _, run in runs)
        forms = {(around, *((item.op, item.path, str(item.arguments)) for item in run)) for around, run in runs}
        if layers and (len(layers) != uses[path] or (len(runs) > 1 and not (is_closed and len(forms) == 1))):
            # A dotted label can't start with a number.
            for each in (path, *outwards(path)):
                loose.add(each)
                if not each.rpartition(".")[2][0].isdigit():
                    break
        elif not is_closed and len(layers) <= FEW_LAYERS and not (layers and path.rpartition(".")[2][0].isdigit()):
            loose.add(path)
    return loose


def _insert_spares(flow: Flow, items: list[Item]) -> None:
    """Each goes to the end of the innermost module that holds it."""
    runs, numbers = _runs(items), defaultdict(lambda: count(1))  # type: ignore[var-annotated]
    added = defaultdict(list)
    for op, arguments, path in flow.spares:
        owner = next(
            (each for each in outwards(path) if any(item.path for _, run in runs.get(each, ()) for item in run)), ""
        )
        around, run = runs[owner][0] if owner else ((), items)
        last = run[-1] if run else None
        stack = last.stack[: len(around) + 1] if owner and last else ()
        if op == "alias":
            arguments = {key: name.removeprefix(f"{owner}.") for key, name in arguments.items()}
            path = f"{owner}.alias{next(numbers[owner])}".removeprefix(".")
        added[last].append(Item(op, arguments, [], NO_TENSOR, stack, path))
    for spares in added.values():
        spares.sort(key=lambda spare: (-len(spare.stack), spare.op == "alias"))
    items[:] = [*added[None], *(each for item in items for each in (item, *added[item]))]


def _scope(path: str, kind: str, items: list[Item], depth: int, reads: Counter[int]) -> Scope:
    entries: list[Entry] = []
    for frame, run in groupby(items, lambda item: item.stack[depth] if depth < len(item.stack) else None):
        own = list(run)
        # Without weights, a module matters only to the numbers of the steps after it.
        if frame and (any(item.path for item in own) or (len(own) > 1 and frame.path.rpartition(".")[2].isdigit())):
            entries.append(_scope(frame.path, frame.kind, own, depth + 1, reads))
        else:
            entries += own
    return Scope(path, kind, _with_holders(path, entries, reads))


def _with_holders(path: str, entries: list[Entry], reads: Counter[int]) -> list[Entry]:
    """A ModuleList is never called, so no trace shows it. It becomes a group if its members run one after another."""
    names = [name_in(path, entry) or "" for entry in entries]
    holders = [name.partition(".")[0] if "." in name else None for name in names]
    # Where no dotted label will do, the group also takes in the plain ops between its members.
    forced = {holder for holder, name in zip(holders, names, strict=True) if holder and not is_path_label(name)}
    for holder in forced:
        places = [index for index, each in enumerate(holders) if each == holder]
        for index in range(places[0], places[-1]):
            holders[index] = holders[index] if names[index] else holder
    runs = [
        (holder, [entry for _, entry in run])
        for holder, run in groupby(zip(holders, entries, strict=True), lambda pair: pair[0])
    ]
    counts = Counter(holder for holder, _ in runs)
    grouped: list[Entry] = []
    for holder, run in runs:
        if holder and counts[holder] == 1 and (holder in forced or (len(run) > 1 and ends_of(run, reads).is_closed)):
            inner = f"{path}.{holder}".removeprefix(".")
            grouped.append(Scope(inner, "ModuleList", _with_holders(inner, run, reads)))
        else:
            grouped += run
    return grouped
