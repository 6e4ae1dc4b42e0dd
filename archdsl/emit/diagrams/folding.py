"""Steps as boxes and frames, with whatever repeats drawn once."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from ...ir import Group, Layer, Output, Step, steps_of
from ...support.folding import runs
from .variants import Variants
from .wiring import Read, Wiring

MOST_IN_A_BOX = 3
END, CLOSED = "end", "closed"  # the families of boxes that hold no op: an input or an output, and a closed group


@dataclass(eq=False)
class Box:
    title: str
    family: str
    reads: list[Read]
    layers: list[Layer] = field(default_factory=list)  # of all its copies
    note: str = ""
    times: int = 1
    group: Group | None = None  # if it is closed
    form: Hashable = None  # with the title, equal for boxes that may be folded
    takes_more: bool = False  # a norm or an activation may join it


@dataclass(eq=False)
class Frame:
    title: str
    items: list["Item"]  # of the first copy
    layers: list[Layer]
    times: int = 1


Item = Box | Frame


def is_idle(layer: Layer) -> bool:
    """Whether it passes its input on, in training too."""
    return layer.op in ("identity", "alias") or (layer.op in ("dropout", "droppath") and layer.arguments.get("p") == 0)


def boxes_in(items: Iterable[Item]) -> Iterator[Box]:
    for item in items:
        yield from boxes_in(item.items) if isinstance(item, Frame) else [item]


def _layers(items: Iterable[Item]) -> list[Layer]:
    return [layer for item in items for layer in item.layers]


class Folder:
    """With no `depth`, a block that is used more than once stays closed, unless it fits one box.

    If it `unrolls`, nothing is folded, and every block without branches opens.
    """

    def __init__(self, wiring: Wiring, root: Group, depth: int | None, unrolls: bool = False) -> None:
        self.wiring, self.depth, self.unrolls = wiring, depth, unrolls
        self.variants = Variants(wiring, root)

    def items(self, group: Group, level: int = 1) -> list[Item]:
        items = self._joined(item for step in group.steps for item in self._items(step, level))
        while not self.unrolls and len(folded := list(self._folded(items))) < len(items):
            items = folded
        return items

    def end(self, tensor: int, note: str = "", is_input: bool = False) -> Box:
        reads = [] if is_input else [Read(self.wiring.source(tensor))]
        return Box(self.wiring.shape_text(tensor), END, reads, note=note)

    def _items(self, step: Step, level: int) -> Iterator[Item]:
        if type(step) is Layer:
            if step.output in self.wiring.reads:
                op, reads = self.wiring.ops[step.output], self.wiring.reads[step.output]
                yield Box(op.caption(), op.family, reads, [step], _note(step), takes_more=op.family != "merge")
        elif type(step) is Group and (step.block or step.labelled):
            if layers := self.wiring.layers(step):
                yield self._group(step, layers, level)
        else:
            for inner in steps_of(step):
                yield from self._items(inner, level)
            if type(step) is Output:
                yield self.end(step.step.output, f"{step.key}, in training" if step.only_in_training else step.key)

    def _group(self, group: Group, layers: list[Layer], level: int) -> Item:
        if self.depth and level >= self.depth:
            return self._closed(group, layers)
        items, title = self.items(group, level + 1), ": ".join(filter(None, [_note(group), group.block]))
        if len(items) == 1 and isinstance(box := items[0], Box):
            note = f"{title}: {box.note}" if box.note and not group.block else title
            return replace(box, note=note, takes_more=False)
        is_shared = group.block and len(self.variants.calls[group.block]) > 1
        is_chain = all(len(self.wiring.reads[layer.output]) == 1 for layer in layers)
        if is_shared and not self.depth and not (self.unrolls and is_chain):
            return self._closed(group, layers)
        return Frame(title, items, layers)

    def _closed(self, group: Group, layers: list[Layer]) -> Box:
        title, note = (self.variants.caption(group), _note(group)) if group.block else (_note(group), "")
        return Box(
            title, CLOSED, self.wiring.entering(layers), layers, note, group=group, form=self.variants.form(group)
        )

    def _joined(self, items: Iterable[Item]) -> list[Item]:
        """A norm or an activation shares the box of the layer before it, if nothing else reads that."""
        joined: list[Item] = []
        for item in items:
            last = joined[-1] if joined else None
            if isinstance(last, Box) and isinstance(item, Box) and self._joins(last, item):
                last.title += f" → {item.title}"
                last.note = ", ".join(filter(None, [last.note, item.note]))
                last.layers += item.layers
            else:
                joined.append(item)
        return joined

    def _joins(self, last: Box, box: Box) -> bool:
        if not (last.takes_more and box.takes_more and box.family in ("norm", "activation")):
            return False
        tensor = last.layers[-1].output
        return len(last.layers) < MOST_IN_A_BOX and box.reads == [Read(tensor)] and self.wiring.readers[tensor] == 1

    def _form(self, item: Item) -> Hashable:
        if not item.layers:
            return item
        last = item.layers[-1]
        look = (item.title, item.form) if isinstance(item, Box) else tuple(map(self._form, item.items))
        return look, item.times, last.reused, self.wiring.network.shapes[last.output].size

    def _folded(self, items: list[Item]) -> Iterator[Item]:
        for start, period, times in runs([self._form(item) for item in items]):
            chains: list[list[list[Item]]] = []
            for first in range(start, start + period * times, period):
                copy = items[first : first + period]
                if chains and self._continues(_layers(chains[-1][-1]), _layers(copy)):
                    chains[-1].append(copy)
                else:
                    chains.append([copy])
            for copies in chains:
                yield from [_repeated(copies)] if len(copies) > 1 else copies[0]

    def _continues(self, before: list[Layer], after: list[Layer]) -> bool:
        """Whether one tensor goes in, from copy to copy, and out. Folding would hide any other connection."""
        wiring, link = self.wiring, before[-1].output
        return (
            wiring.entering(after) == [Read(link)]
            and wiring.pattern(before) == wiring.pattern(after)
            and wiring.leaving(before) == [link]
            and wiring.leaving(before + after) == [after[-1].output]
        )


def _note(step: Step) -> str:
    if not step.labelled:
        return ""
    return f"{step.path[-1]} (shared)" if step.reused else step.path[-1]


def _repeated(copies: list[list[Item]]) -> Item:
    first, last, layers = copies[0][0], copies[-1][0], _layers(item for copy in copies for item in copy)
    if len(copies[0]) > 1:
        return Frame("", copies[0], layers, len(copies))
    repeated = replace(first, layers=layers, times=first.times * len(copies))
    if isinstance(repeated, Box) and isinstance(last, Box) and repeated.note != last.note:
        repeated.note = f"{repeated.note}, ..." if repeated.note else ""
    elif isinstance(repeated, Frame) and repeated.title != last.title:
        repeated.title += ", ..."
    return repeated
