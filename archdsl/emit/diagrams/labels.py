"""Moving text to where no arrow crosses it. Graphviz keeps room for a label, and then lets arrows pass through."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, tee

from .drawing import Arrow, Drawing, Node, Point

CELL = 32
CLEARANCE = 1.5


def _cells(node: Node) -> Iterator[tuple[int, int]]:
    for x in range(int(node.left // CELL), int(node.right // CELL) + 1):
        yield from ((x, y) for y in range(int(node.bottom // CELL), int(node.top // CELL) + 1))


class Obstacles:
    """The arrows and the text of a drawing, by where they lie."""

    def __init__(self, drawing: Drawing) -> None:
        self.points: dict[tuple[int, int], list[Point]] = defaultdict(list)
        self.nodes: dict[tuple[int, int], list[Node]] = defaultdict(list)
        self.outlines: dict[tuple[int, int], list[Node]] = defaultdict(list)
        for point in (point for arrow in drawing.arrows for point in arrow.points()):
            self.points[int(point.real // CELL), int(point.imag // CELL)].append(point)
        for node in drawing.nodes:
            if node.look["label"]:
                self._add(node)

    def _add(self, node: Node) -> None:
        for cell in _cells(node):
            self.nodes[cell].append(node)

    def add_outline(self, frame: Node) -> None:
        for cell in _cells(frame):
            self.outlines[cell].append(frame)

    def _straddles(self, text: Node) -> bool:
        corners = Point(text.left, text.bottom), Point(text.right, text.top)
        frames = (frame for cell in _cells(text) for frame in self.outlines[cell])
        return any(frame.overlaps(text) and not all(map(frame.holds, corners)) for frame in frames)

    def _blocks(self, text: Node) -> bool:
        room = replace(text, width=text.width + 2 * CLEARANCE, height=text.height + CLEARANCE)
        return any(
            any(map(room.holds, self.points[cell])) or any(map(text.overlaps, self.nodes[cell]))
            for cell in _cells(room)
        )

    def place(self, text: Node, others: Iterable[Point]) -> Node:
        """`text` at the first clear place, starting with its own. It lies across a frame's outline only if it must."""
        places = chain([text], (replace(text, center=center) for center in others))
        clear, again = tee(place for place in places if not self._blocks(place))
        text = next(chain((place for place in clear if not self._straddles(place)), again), text)
        self._add(text)
        return text


def beside(arrow: Arrow, text: Node) -> Iterator[Point]:
    """Places for `text` next to the arrow, the nearest to its present one first."""
    across, up = text.width / 2 + 4, (text.height / 2 + 4) * 1j
    offsets = (across, -across, up, -up, across + up, -across + up, across - up, -across - up)
    places = (point + offset for point in arrow.points() for offset in offsets)
    yield from sorted(places, key=lambda place: abs(place - text.center))


def along(outline: Node, text: Node) -> Iterator[Point]:
    """Places for a frame's title within it: at its present height, and then along the bottom."""
    left = outline.left + 5 + text.width / 2
    xs = [left + step for step in range(0, int(outline.width - text.width - 8), 3)]
    yield from (Point(x, text.center.imag) for x in reversed(xs))
    yield from (Point(x, outline.bottom + 2 + text.height / 2) for x in xs)
