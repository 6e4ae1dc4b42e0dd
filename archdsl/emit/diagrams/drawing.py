"""A picture with every position fixed, which Graphviz only has to paint. Lengths are in points, and y points up."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from html import escape
from itertools import groupby
from typing import Any

from graphviz import Digraph
from rich.cells import cell_len

from ...diagnostics import error

Point = complex  # x + y * 1j, so that points add and scale
FONT = "Arial,Helvetica,sans-serif"  # Graphviz would measure plain Helvetica with a wider font than browsers show
NODE = {"fontname": FONT, "fontsize": "11", "shape": "box", "height": "0.28", "margin": "0.12,0.04"}
EDGE = {"fontname": FONT, "fontsize": "9", "fontcolor": "#555555", "arrowsize": "0.55"}
NARROW = " .,:;()Ifijlt"
ARROWHEAD = 6
INCH = 72
MARGIN = 8
DPI = 144
MOST_PIXELS, LONGEST_SIDE = 250_000_000, 32_767  # a gigabyte; and the most that Cairo paints


def html(text: str, size: float | None = None, color: str = "#000000") -> str:
    # Graphviz reads \N and the like even in HTML labels, and "]]>" or an entity as markup.
    escaped = escape(text).replace("\\", "\\\\").replace("]", "&#93;")
    return f'<font point-size="{size}" color="{color}">{escaped}</font>' if size else escaped


def cell(width: float, height: float, content: str = "") -> str:
    """Markup that takes this much room, with `content` at its left."""
    inner = f'<td width="{width:.0f}" height="{height:.0f}" align="left">{content}</td>'
    return f'<table border="0" cellspacing="0"><tr>{inner}</tr></table>'


def text_width(text: str, size: float) -> float:
    """Generous, since the font is whatever the machine has."""
    narrow = sum(letter in NARROW for letter in text)
    return size * (0.64 * (cell_len(text) - narrow) + 0.36 * narrow)


@dataclass
class Node:
    center: Point
    width: float
    height: float
    look: dict[str, str]
    name: str = ""

    @property
    def left(self) -> float:
        return self.center.real - self.width / 2

    @property
    def right(self) -> float:
        return self.center.real + self.width / 2

    @property
    def bottom(self) -> float:
        return self.center.imag - self.height / 2

    @property
    def top(self) -> float:
        return self.center.imag + self.height / 2

    def holds(self, point: Point) -> bool:
        return self.left < point.real < self.right and self.bottom < point.imag < self.top

    def overlaps(self, other: "Node") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.bottom < other.top and other.bottom < self.top
        )


def text_node(text: str, center: Point, size: float, color: str = "#000000", is_bold: bool = False) -> Node:
    label = f"<b>{html(text, size, color)}</b>" if is_bold else html(text, size, color)
    look = {"label": f"<{label}>", "shape": "plaintext", "margin": "0"}
    return Node(center, text_width(text, 1.15 * size if is_bold else size), 1.3 * size, look)


@dataclass
class Arrow:
    tail: str
    head: str
    curve: list[Point]  # cubic Bézier pieces, which share their ends
    tip: Point
    look: dict[str, str]

    @classmethod
    def through(cls, tail: str, head: str, corners: list[Point], look: dict[str, str]) -> "Arrow":
        """Straight lines with rounded corners."""
        *corners, tip = (corner for corner, _ in groupby(corners))
        corners.append(tip - ARROWHEAD * (tip - corners[-1]) / abs(tip - corners[-1]))
        curve = corners[:1]
        for before, corner, after in zip(corners, corners[1:], corners[2:], strict=False):
            start, end = (corner + (to - corner) * min(0.5, 6 / abs(to - corner)) for to in (before, after))
            curve += [curve[-1], start, start, corner, corner, end]
        return cls(tail, head, [*curve, curve[-1], corners[-1], corners[-1]], tip, look)

    def points(self) -> Iterator[Point]:
        """Points along it, a few apart."""
        for index in range(0, len(self.curve) - 1, 3):
            a, b, c, d = self.curve[index : index + 4]
            count = 1 + int((abs(b - a) + abs(c - b) + abs(d - c)) / 3)
            for t in (step / count for step in range(count + 1)):
                yield (1 - t) ** 3 * a + 3 * (1 - t) ** 2 * t * b + 3 * (1 - t) * t**2 * c + t**3 * d
        yield self.tip


@dataclass
class Drawing:
    nodes: list[Node] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)
    faces: list[tuple[list[Point], str]] = field(default_factory=list)  # filled polygons, behind all else

    def add(self, other: "Drawing", offset: Point = 0) -> None:
        other.move(lambda point: point + offset)
        self.nodes += other.nodes
        self.arrows += other.arrows
        self.faces += other.faces

    def move(self, to: Callable[[Point], Point]) -> None:
        for node in self.nodes:
            low, high = to(Point(node.left, node.bottom)), to(Point(node.right, node.top))
            node.center, node.width, node.height = (low + high) / 2, (high - low).real, (high - low).imag
        for arrow in self.arrows:
            arrow.curve, arrow.tip = list(map(to, arrow.curve)), to(arrow.tip)
        self.faces = [(list(map(to, corners)), fill) for corners, fill in self.faces]

    def bounds(self) -> Node:
        points = [point for arrow in self.arrows for point in arrow.curve]
        points += [point for corners, _ in self.faces for point in corners]
        points += [Point(x, y) for node in self.nodes for x, y in ((node.left, node.bottom), (node.right, node.top))]
        low, high = (Point(end(p.real for p in points), end(p.imag for p in points)) for end in (min, max))
        return Node((low + high) / 2, (high - low).real, (high - low).imag, {})

    def source(self) -> str:
        """As DOT that keeps these positions."""
        bounds = self.bounds()
        self.move(lambda point: point - Point(bounds.left, bounds.bottom))
        faces = (
            f"c 7 -#333333 C 7 -{fill} P {len(corners)} {' '.join(_text(point, ' ') for point in corners)}"
            for corners, fill in self.faces
        )
        graph = Digraph(node_attr=NODE | {"fixedsize": "shape"}, edge_attr=EDGE)
        graph.attr(layout="nop2", notranslate="true", pad=f"{MARGIN / INCH:.3f}", outputorder="nodesfirst")
        graph.attr(bb=f"0,0,{bounds.width:.2f},{bounds.height:.2f}")
        if self.faces:
            # DOT limits the length of a string's lines.
            graph.attr(_background=" \\\n".join(["S 17 -setlinewidth(0.6)", *faces]))
        for index, node in enumerate(self.nodes):
            size = {"width": f"{node.width / INCH:.4f}", "height": f"{node.height / INCH:.4f}"}
            graph.node(node.name or f"mark{index}", pos=_text(node.center), **node.look | size)
        for arrow in self.arrows:
            path = " ".join(map(_text, [arrow.tip, *arrow.curve]))
            graph.edge(arrow.tail, arrow.head, pos=f"e,{path}", **arrow.look)
        return graph.source

    def image(self, image_format: str, dpi: int = DPI) -> bytes:
        """As svg, png or pdf."""
        graph = graph_of(self.source())
        if image_format == "png":
            bounds = self.bounds()
            width, height = (round((side + 2 * MARGIN) * dpi / INCH) for side in (bounds.width, bounds.height))
            if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
                message = f"at {dpi} dpi this diagram would have {width:,} by {height:,} pixels, which is too many"
                raise error("limit", message, hint="lower --dpi, use --depth, or write a .svg or .pdf file")
            graph.graph_attr["dpi"] = str(dpi)
        graph.has_layout = True
        return graph.draw(format=image_format)


def _text(point: Point, between: str = ",") -> str:
    return f"{point.real:.2f}{between}{point.imag:.2f}"


def graph_of(source: str) -> Any:
    from pygraphviz import AGraph

    _load_fonts()
    return AGraph(string=source)


@cache
def _load_fonts() -> None:
    """The fontconfig in pygraphviz's wheel is old, and as it starts it complains of a newer system's sample files."""
    from pygraphviz import AGraph

    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            AGraph(string="graph { a }").draw(format="png", prog="dot")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
