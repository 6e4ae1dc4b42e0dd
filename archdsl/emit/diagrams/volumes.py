"""The row of feature-map volumes by which papers draw VGG and U-Net."""

from colorsys import hls_to_rgb
from dataclasses import dataclass
from itertools import chain, count, groupby
from math import prod

from ...ir import Shape, dims_text
from ...ops.convolution import Convolution
from ...ops.pooling import Pool
from .drawing import Arrow, Drawing, Node, Point, cell, html, text_node, text_width
from .folding import CLOSED, END, Box, boxes_in
from .panels import Panel, skips_of
from .wiring import FILLS, WHITE

TALLEST, SHORTEST = 130, 7
SLANT = Point(0.3, 0.22)  # where a volume's far edge lies, for a width of 1
ARROW, LANE = 13, 7
TEXT = 8
PALETTE = (
    "#74c69d",
    "#9d8ad1",
    "#e58a78",
    "#b9c45f",
    "#b08f6e",
    "#4fb3bf",
    "#9aa0a6",
)  # apart from the families' fills
MINOR = ("norm", "activation", "noise", "shape")  # without a volume of their own if they keep the shape


@dataclass(eq=False)
class Volume:
    kind: str  # its entry in the legend
    family: str
    shape: Shape
    note: str = ""
    x: float = 0  # of the front face's left side
    y: float = 0  # of its middle
    thickness: float = 0
    height: float = 0
    slant: Point = 0

    @property
    def count(self) -> str:
        """Its channels, or all its lengths if it isn't plain maps."""
        return str(self.shape.channels) if self.size else dims_text(self.shape.dims, "×")

    @property
    def size(self) -> str:
        is_maps = self.shape.channels and self.shape.size and self.shape.rank == 1 + len(self.shape.size)
        return dims_text(self.shape.size, "×") if is_maps else ""

    @property
    def top(self) -> float:
        return self.y + self.height / 2 + self.slant.imag

    @property
    def roof(self) -> Point:
        return Point(self.x + self.thickness / 2, self.y + self.height / 2) + self.slant / 2


def volumes_drawing(panel: Panel) -> Drawing:
    """`panel` must be unrolled. A U's volumes step down with their size."""
    of_box = volumes_of(panel)
    volumes = list(dict.fromkeys(of_box.values()))
    ends = ((of_box[edge.source], of_box[edge.target]) for edge in panel.edges if not edge.only_size)
    links = [(source, target) for source, target in dict.fromkeys(ends) if source is not target]
    _measure(volumes)
    if skips_of(panel):
        _step_down(volumes)
    drawing, fills, names = Drawing(), _fills(volumes), {each: f"volume{index}" for index, each in enumerate(volumes)}
    _line_up(volumes, drawing)
    for volume in volumes:
        _paint(drawing, Point(volume.x, volume.y), volume.thickness, volume.height, volume.slant, fills[volume.kind])
        at, look = Point(volume.x + volume.thickness / 2, volume.y), {"label": "", "shape": "none"}
        drawing.nodes.append(Node(at, volume.thickness, volume.height, look, names[volume]))
    places = {volume: index for index, volume in enumerate(volumes)}
    ceilings = [volume.top for volume in volumes]
    for source, target in sorted(links, key=lambda link: places[link[1]] - places[link[0]]):
        first, last = places[source], places[target]
        if last == first + 1:
            start = Point(source.x + source.thickness, source.y) + source.slant.real / 2
            bends = (
                [Point(start.real + source.slant.real / 2 + 6, y) for y in (source.y, target.y)]
                if source.y != target.y
                else []
            )
            corners = [start, *bends, Point(target.x, target.y)]
        else:
            lane = max(*ceilings[first : last + 1], source.top + LANE, target.top + LANE) + LANE
            ceilings[first + 1 : last] = [lane] * (last - first - 1)
            start, end = source.roof + 1.5, target.roof - 1.5
            corners = [start, Point(start.real, lane), Point(end.real, lane), end]
        drawing.arrows.append(Arrow.through(names[source], names[target], corners, {"penwidth": "0.8"}))
    _explain(drawing, panel.title, fills)
    return drawing


def volumes_of(panel: Panel) -> dict[Box, Volume]:
    """The volume that shows each box's output."""
    shapes, of_box = panel.wiring.network.shapes, dict[Box, Volume]()
    inputs = {box: tensor for tensor, box in panel.makers.items() if box.family == END}
    for box in boxes_in(panel.items):
        sources = [read.tensor for read in box.reads if not read.only_size]
        if box in inputs:
            of_box[box] = Volume("input", END, shapes[inputs[box]], box.note)
        elif box.family == END:
            of_box[box] = of_box[panel.makers[sources[0]]]
            if of_box[box].family != END:
                of_box[box].note = box.note.removesuffix(", in training") or of_box[box].note
        else:
            shape = shapes[box.group.output if box.group else box.layers[-1].output]
            is_alone = len(sources) == 1 and panel.wiring.readers[sources[0]] == 1
            is_same = is_alone and shape.dims in (shapes[sources[0]].dims, (shapes[sources[0]].values,))
            if is_same and (box.family in MINOR or (box.layers[0].op == "upsample" and not box.group)):
                of_box[box] = of_box[panel.makers[sources[0]]]
            else:
                of_box[box] = Volume(_kind(box, panel), box.family, shape)
    return of_box


def _kind(box: Box, panel: Panel) -> str:
    """What made a volume, such as `conv 3×3 → relu`. Its width is written below it."""
    if box.family == CLOSED:
        return box.title.split(" (")[0]
    first, *others = box.layers
    op = panel.wiring.ops[first.output]
    name = f"{op.name} {dims_text(op.kernel, '×')}" if isinstance(op, Convolution | Pool) else op.name
    return " → ".join([name, *(layer.op for layer in others)]) if box.family in ("convolution", "linear") else name


def _measure(volumes: list[Volume]) -> None:
    """Sides grow more slowly than the lengths that they stand for, or the last maps would be specks."""
    longest = max((length for volume in volumes for length in volume.shape.size), default=1)

    def side(length: int) -> float:
        return max(SHORTEST, TALLEST * (length / longest) ** 0.6)

    for volume in volumes:
        size = volume.shape.size
        if size:
            volume.height = side(size[-2] if len(size) > 1 else size[0])
            volume.slant = SLANT * (side(size[-1]) if len(size) > 1 else SHORTEST)
            volume.thickness = min(60, 2 + 0.8 * (volume.shape.values / prod(size)) ** 0.5)
        else:  # a vector stands upright, and a table has its rows one above the other
            *rows, length = volume.shape.dims or (1,)
            volume.height = min(TALLEST, SHORTEST + 4 * (prod(rows) ** 0.5 if rows else length**0.35))
            volume.thickness, volume.slant = min(60, 2 + 0.8 * length**0.5) if rows else SHORTEST, SLANT * SHORTEST


def _step_down(volumes: list[Volume]) -> None:
    y = 0.0
    for _, same in groupby(
        sorted(volumes, key=lambda each: -prod(each.shape.size)), lambda each: prod(each.shape.size)
    ):
        level = list(same)
        height = max(volume.height for volume in level)
        for volume in level:
            volume.y = y - height / 2
        y -= height + 14


def _line_up(volumes: list[Volume], drawing: Drawing) -> None:
    """Give each its place in the row and its text. A size is written only where it changes."""
    written = 3 * [float("-inf")]  # how far each line of text has come
    for before, volume in zip([None, *volumes], volumes, strict=False):
        lines = [volume.count, "" if before and before.size == volume.size else volume.size, volume.note]
        if before:
            # On one level a volume may hide the far half of the one before, but not the arrow between them.
            room = before.slant.real / 2 + ARROW if before.y == volume.y else before.slant.real + ARROW + 8
            volume.x = before.x + before.thickness + room
            if volume.height > before.height:
                volume.x = max(volume.x, *(end + 2 for end in written))
            # Text must clear the side of a taller volume before it, or the arrow that comes up from a lower one.
            if volume.height < before.height or before.y != volume.y:
                written = [max(end, before.x + before.thickness + before.slant.real + 3) for end in written]
        for line, end in zip(lines, written, strict=True):
            if line:
                volume.x = max(volume.x, end + 7 + (text_width(line, TEXT) - volume.thickness) / 2)
        middle, bottom = volume.x + volume.thickness / 2, volume.y - volume.height / 2
        for index, (line, y) in enumerate(zip(lines, (bottom - 8, bottom - 19, bottom - 30), strict=True)):
            if line:
                drawing.nodes.append(text_node(line, Point(middle, y), TEXT, "#555555" if index == 1 else "#000000"))
                written[index] = middle + text_width(line, TEXT) / 2


def _shaded(fill: str, factor: float) -> str:
    return "#" + "".join(f"{min(255, round(factor * part)):02x}" for part in bytes.fromhex(fill[1:]))


def _paint(drawing: Drawing, left: Point, thickness: float, height: float, slant: Point, fill: str) -> None:
    low, high = left - height / 2 * 1j, left + height / 2 * 1j
    drawing.faces += [
        ([high, high + thickness, high + thickness + slant, high + slant], _shaded(fill, 1.1)),
        ([low + thickness, low + thickness + slant, high + thickness + slant, high + thickness], _shaded(fill, 0.86)),
        ([low, low + thickness, high + thickness, high], fill),
    ]


def _fills(volumes: list[Volume]) -> dict[str, str]:
    """The first kind of each family has the family's colour, and every other kind a hue of its own."""
    fills: dict[str, str] = {}
    hues = (hls_to_rgb(0.382 * number % 1, 0.45, 0.35) for number in count())
    others = chain(PALETTE, ("#" + bytes(round(255 * part) for part in hue).hex() for hue in hues))
    for volume in volumes:
        if volume.kind not in fills:
            usual = WHITE if volume.family == END else FILLS.get(volume.family)
            fills[volume.kind] = usual if usual and usual not in fills.values() else next(others)
    return fills


def _explain(drawing: Drawing, title: str, fills: dict[str, str]) -> None:
    bounds = drawing.bounds()
    drawing.nodes.append(text_node(title, Point(bounds.center.real, bounds.top + 14), 13, is_bold=True))
    at = Point(bounds.left, bounds.bottom - 20)
    for kind, fill in fills.items():
        width = text_width(kind, 9)
        if at.real > bounds.left and at.real + 20 + width > bounds.right:
            at = Point(bounds.left, at.imag - 18)
        _paint(drawing, at, 10, 9, SLANT * 10, fill)
        entry = text_node(kind, at + 18 + width / 2, 9)
        entry.look["label"] = f"<{cell(width, entry.height, html(kind, 9))}>"
        drawing.nodes.append(entry)
        at += width + 32
