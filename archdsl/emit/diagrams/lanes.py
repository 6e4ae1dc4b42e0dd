"""Long edges in lanes beside a panel, where so many run abreast that Graphviz would take minutes to place them."""

from collections import Counter

from .drawing import Node, Point
from .folding import END, Box
from .panels import Edge

MOST_ABREAST = 16
SHORT = 4  # ranks; Graphviz keeps the edges that are no longer
LANE_WIDTH = 8


def lanes_of(boxes: list[Box], edges: list[Edge]) -> dict[Edge, int]:
    """The lane of each long edge, with the shortest innermost. It is empty unless they are too many."""
    places, ranks = {box: index for index, box in enumerate(boxes)}, dict.fromkeys(boxes, 0)
    for edge in sorted(edges, key=lambda edge: places[edge.target]):
        ranks[edge.target] = max(ranks[edge.target], ranks[edge.source] + 1)
    # A parameter has no rank of its own: it is drawn beside what reads it.
    placed = (edge for edge in edges if edge.source.reads or edge.source.family == END)
    spans = {edge: range(ranks[edge.source], ranks[edge.target]) for edge in placed}
    long = sorted((edge for edge in spans if len(spans[edge]) > SHORT), key=lambda edge: len(spans[edge]))
    if max(Counter(rank for edge in long for rank in spans[edge]).values(), default=0) <= MOST_ABREAST:
        return {}
    lanes, taken = {}, dict.fromkeys(ranks.values(), 0)
    for edge in long:
        lanes[edge] = max(taken[rank] for rank in spans[edge])
        taken.update(dict.fromkeys(spans[edge], lanes[edge] + 1))
    return lanes


def corners_in_lane(source: Node, target: Node, bounds: Node, offset: float, is_upright: bool) -> list[Point]:
    """Out of the source's side, along the lane that lies `offset` outside `bounds`, and back into the target."""
    if is_upright:
        start, end = (Point(node.right, node.center.imag) for node in (source, target))
        return [start, Point(bounds.right + offset, start.imag), Point(bounds.right + offset, end.imag), end]
    start, end = (Point(node.center.real, node.top) for node in (source, target))
    return [start, Point(start.real, bounds.top + offset), Point(end.real, bounds.top + offset), end]
