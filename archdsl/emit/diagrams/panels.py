"""What a static diagram holds: a panel for the network and one for each variant of a block, with their edges."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ...diagnostics import error
from ...ir import Group, Network, walk
from .folding import CLOSED, END, Box, Folder, Item, boxes_in, is_idle
from .variants import arguments_text
from .wiring import Wiring, root_of

# Laying out more would take minutes, and nobody could read the result.
MOST_BOXES = 1500
# The order of these ops' inputs doesn't change what kind of thing they compute, so it isn't shown.
UNORDERED = ("add", "mul", "maximum", "minimum", "concat", "stack")


class Edge(NamedTuple):
    source: Box
    target: Box
    tensor: int
    only_size: bool
    label: str


class Panel(NamedTuple):
    title: str
    remarks: list[str]
    items: list[Item]
    edges: list[Edge]
    makers: dict[int, Box]  # of each tensor
    wiring: Wiring

    def area(self, tensor: int) -> int:
        return prod(self.wiring.network.shapes[tensor].size)


def panels_of(network: Network, depth: int | None, block: str | None, unrolls: bool = False) -> list[Panel]:
    root = root_of(network, block)
    folder = Folder(Wiring(network, is_idle), root, depth, unrolls)
    pending, count = [(str(root.block), root)], 0
    panels: list[Panel] = []
    for name, call in pending:
        panels.append(panel := _panel(folder, name, call, folder.variants.uses[name] if panels else []))
        boxes = list(boxes_in(panel.items))
        if (count := count + len(boxes)) > MOST_BOXES:
            message = f"this diagram would have more than the limit of {MOST_BOXES:,} boxes"
            raise error("limit", message, hint="use --depth or --block, or write a .html file")
        for box in boxes:
            if box.group and not (depth or unrolls):
                variant = folder.variants.name(box.group)
                if all(variant != known for known, _ in pending[1:]):
                    pending.append((variant, box.group))
    return panels


def _panel(folder: Folder, name: str, call: Group, uses: list[Group]) -> Panel:
    wiring, is_network = folder.wiring, not call.path
    inputs = wiring.inputs(call)
    makers = {x: folder.end(x, title if len(inputs) > 1 else "", is_input=True) for x, title in inputs.items()}
    output = wiring.source(call.output)
    tapped = [] if is_network else [x for x in wiring.leaving(wiring.layers(call)) if x != output]
    exits = [*(folder.end(x, _name_within(wiring, call, x)) for x in tapped), folder.end(output)]
    items = [*makers.values(), *folder.items(call), *exits]
    _find_makers(items, makers)
    # A panel has the numbers of one call, so it gives that call's arguments.
    remarks = [f"one of {len(uses)} uses"] if len(uses) > 1 else []
    if call.arguments and not is_network:
        remarks.append(", ".join(arguments_text(call, call.arguments)))
    return Panel(name, remarks, items, list(_edges(wiring, items, makers)), makers, wiring)


def _find_makers(items: list[Item], makers: dict[int, Box]) -> None:
    for item in items:
        if isinstance(item, Box):
            makers.update((layer.output, item) for layer in item.layers)
        else:
            _find_makers(item.items, makers)
            if item.times > 1:  # the last copy's output leaves from the last box that is drawn
                makers[item.layers[-1].output] = list(boxes_in(item.items))[-1]


def _name_within(wiring: Wiring, group: Group, tensor: int) -> str:
    """Of the step inside `group` that gives `tensor`. Empty for its own output, or a folded copy's."""
    step = next((step for step in walk(group) if wiring.source(step.output) == tensor), group)
    return "" if step is group else step.name.removeprefix(f"{group.name}.")


def _edges(wiring: Wiring, items: list[Item], makers: dict[int, Box]) -> Iterator[Edge]:
    shapes, shown = wiring.network.shapes, set()
    for box in boxes_in(items):
        is_ordered = box.family == "merge" and box.layers[0].op not in UNORDERED
        for number, (tensor, only_size) in enumerate(box.reads, 1):
            source, words = makers[tensor], []
            if only_size:
                words.append("size")
            elif is_ordered:
                words.append(f"#{number}")
            if source.group and (name := _name_within(wiring, source.group, tensor)):
                words.append(name)
            is_known = END in (source.family, box.family) or (
                source.reads and shapes[source.reads[0].tensor].dims == shapes[tensor].dims
            )
            if not (only_size or is_known or tensor in shown):
                shown.add(tensor)
                words.append(wiring.shape_text(tensor))
            yield Edge(source, box, tensor, only_size, ": ".join(words))


def skips_of(panel: Panel) -> list[Edge]:
    """If the panel is a U, its skips from the outermost in: each passes over smaller maps, and over the next."""
    boxes = list(boxes_in(panel.items))
    places = {box: index for index, box in enumerate(boxes)}
    areas = [panel.area(box.layers[-1].output) if box.layers else None for box in boxes]
    skips: list[Edge] = []
    start, end = -1, len(boxes)
    for edge in sorted(panel.edges, key=lambda edge: places[edge.source] - places[edge.target]):
        first, last, area = places[edge.source], places[edge.target], panel.area(edge.tensor)
        is_nested = start < first and last < end and (not skips or area < panel.area(skips[-1].tensor))
        is_join = edge.target.family in ("merge", CLOSED) and not edge.only_size
        if is_nested and is_join and any(inner and 1 < inner < area for inner in areas[first + 1 : last]):
            skips.append(edge)
            start, end = first, last
    return skips if len(skips) > 1 else []
